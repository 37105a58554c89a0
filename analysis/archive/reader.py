"""Reads archives: one folder for each run, on any fsspec file system.

A run's folder holds `run_metadata.json`, `config.json`, `summary.json` and `history.jsonl.gz`. Any of
them may be missing, and no manifest is needed, so archives that other scripts made open too. A source
with a `runs/` folder, as a store has, is read there alone.
"""

import csv
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from posixpath import basename
from typing import Any

import fsspec

from analysis.archive.evaluations import join_evaluations
from analysis.archive.redact import redact
from analysis.errors import AnalysisError
from analysis.runs.run import Row, Run, flatten, flatten_metrics, last_values, parse_non_finite

METADATA, CONFIG, SUMMARY, HISTORY = "run_metadata.json", "config.json", "summary.json", "history.jsonl.gz"
HISTORIES = (HISTORY, "history.jsonl")
PER_EXAMPLE = ("per_example.jsonl.gz", "per_example.jsonl")
SYSTEM = "system_history_sampled.csv"
MAX_DEPTH = 4
FINISHED = ("finished", "completed", "complete", "done", "succeeded", "success")


def read_archive(source: str | os.PathLike[str]) -> list[Run]:
    """Read the runs of an archive, a store or one run's folder, in order of folder name."""
    return join_evaluations(read_folders(source))


def read_folders(source: str | os.PathLike[str]) -> list[Run]:
    """Read each folder as a run of its own, even one that only evaluates another run again."""
    source = os.fspath(source)
    fs, root = _open(source)
    if not fs.isdir(root):
        problem = (
            "is a file; `stepwell import` makes an archive of it" if fs.exists(root) else "does not exist"
        )
        raise AnalysisError(f"{source} {problem}. A source is an archive, a store or a report file.")
    with ThreadPoolExecutor(16) as pool:  # on a bucket, each small file is a round trip
        folders = _search(fs, root, pool)
        return list(pool.map(lambda folder: _read_run(fs, folder, folders[folder], source), sorted(folders)))


def run_folders(source: str | os.PathLike[str]) -> list[str]:
    with ThreadPoolExecutor(16) as pool:
        return sorted(_search(*_open(os.fspath(source)), pool))


def read_samples(run: Run) -> list[dict[str, str]]:
    """Read the base and the tuned model's sampled answers, with their scores, if the run has any."""
    if not run.folder:
        return []
    folders = [run.folder, *(other["folder"] for other in run.metadata.get("also_evaluated_as", []))]
    fs, paths = _open(run.folder)[0], [f"{_open(folder)[1]}/samples.json" for folder in folders]
    path = next(filter(fs.exists, paths), None)
    samples = _read_json(fs, path) if path else []
    if not isinstance(samples, list) or not all(isinstance(sample, dict) for sample in samples):
        raise AnalysisError(f"{path} must be a list of objects with prompt, base and tuned.")

    def cell(sample: dict, key: str) -> str:
        score = sample.get(f"{key}_score")
        return f"{sample.get(key, '')}\n\n[{score}]" if score else str(sample.get(key, ""))

    return [{key: cell(sample, key) for key in ("prompt", "base", "tuned")} for sample in samples]


def _open(url: str) -> tuple[Any, str]:
    try:
        fs, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise AnalysisError(f"Cannot open {url}: {error}") from error
    fs.invalidate_cache()  # a listing from before would hide what a live run has written since
    return fs, path.rstrip("/") or "/"


def _search(fs: Any, root: str, pool: ThreadPoolExecutor) -> dict[str, set[str]]:
    """Find each run's folder and the names in it, without entering runs or hidden folders."""
    if fs.isdir(f"{root}/runs") and not fs.exists(f"{root}/{METADATA}"):
        root = f"{root}/runs"
    found, level = {}, [root]
    for _ in range(MAX_DEPTH + 1):
        below = []
        for folder, entries in zip(level, pool.map(partial(fs.ls, detail=True), level), strict=True):
            names = {basename(entry["name"]) for entry in entries}
            if names & {METADATA, *HISTORIES} or names >= {CONFIG, SUMMARY}:
                found[folder] = names
                continue
            below += [
                path
                for entry in entries
                if (path := entry["name"].rstrip("/")) != folder
                and not basename(path).startswith((".", "__MACOSX"))
                and (entry["type"] == "directory" or (entry.get("islink") and fs.isdir(path)))
            ]
        level = below
    return found


def _read_run(fs: Any, folder: str, names: set[str], source: str) -> Run:
    def read(name: str) -> dict[str, Any]:
        return _read_object(fs, f"{folder}/{name}") if name in names else {}

    metadata, config, summary = map(
        redact, (read(METADATA), unwrap_wandb_config(read(CONFIG)), read(SUMMARY))
    )
    if not metadata.get("state"):
        metadata["state_assumed"] = True
    state = str(metadata.get("state") or "finished").strip().lower()
    state = "finished" if state in FINISHED else state
    history = next((f"{folder}/{name}" for name in HISTORIES if name in names), None)
    rows = partial(read_rows, fs, history, complete=state == "finished") if history else tuple
    examples = next((f"{folder}/{name}" for name in PER_EXAMPLE if name in names), None)
    run_id = str(metadata.get("id") or basename(folder))
    return Run(
        id=run_id,
        name=str(metadata.get("name") or metadata.get("display_name") or run_id),
        state=state,
        config=flatten(config),
        summary=parse_non_finite(flatten_metrics(summary)) or last_values(rows()),
        metadata=metadata,
        source=source,
        folder=fs.unstrip_protocol(folder),
        rows=rows,
        system_rows=partial(_read_system, fs, f"{folder}/{SYSTEM}") if SYSTEM in names else tuple,
        examples=partial(read_rows, fs, examples, complete=True) if examples else tuple,
    )


def unwrap_wandb_config(config: dict[str, Any]) -> dict[str, Any]:
    """Unwrap a config in W&B's format, where each value is {"value": ...}."""
    config = {key: value for key, value in config.items() if key not in ("_wandb", "wandb_version")}
    if all(isinstance(v, dict) and set(v) - {"desc"} == {"value"} for v in config.values()):
        return {key: wrapped["value"] for key, wrapped in config.items()}
    return config


def _read_system(fs: Any, path: str) -> Iterator[Row]:
    with fs.open(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
        for cells in csv.DictReader(file):
            row = {}
            for name, cell in cells.items():
                with suppress(TypeError, ValueError):  # an empty cell, or text
                    if name:
                        row[name] = float(cell)
            yield row


def _read_json(fs: Any, path: str) -> Any:
    try:
        return json.loads(fs.cat_file(path))
    except (ValueError, RecursionError, OSError) as error:
        raise AnalysisError(f"Cannot read {path} as JSON: {error}. Fix it, or fetch it again.") from error


def _read_object(fs: Any, path: str) -> dict[str, Any]:
    value = _read_json(fs, path)
    if not isinstance(value, dict | None):
        raise AnalysisError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value or {}


@cache
def _row_parser() -> Callable[[str], Any]:
    """Pick the JSON parser. Parsing is most of a report's time, and pydantic's is four times as fast."""
    if find_spec("pydantic_core") is None:
        return json.loads
    from pydantic_core import from_json

    return partial(from_json, allow_inf_nan=True)


def read_rows(fs: Any, path: str, complete: bool) -> Iterator[Row]:
    """Read a JSON Lines history. Unless it must be `complete`, its last line may be cut off."""
    line_number, parse = 0, _row_parser()
    try:
        with fs.open(path, "rt", compression="infer", encoding="utf-8-sig") as lines:
            for line_number, line in enumerate(lines, 1):  # noqa: B007
                if line.isspace():
                    continue
                try:
                    row = parse(line)
                except ValueError:
                    if complete or line.endswith("\n"):
                        raise
                    return
                if not isinstance(row, dict):
                    raise ValueError("each line must be a JSON object")
                yield flatten_metrics(row) if line.find("{", 1) > 0 else row
    except (EOFError, ValueError, RecursionError, OSError, zlib.error) as error:
        if complete or not isinstance(error, EOFError):
            reason = re.sub(r"(:| at) line \d+ column.*", "", str(error))  # the parser saw only one line
            raise AnalysisError(
                f"{path} is damaged at line {max(line_number, 1)}: {reason}. Fix it, or fetch it again."
            ) from error
