"""Reads archives: one folder for each run, on any fsspec file system.

A run's folder holds `run_metadata.json`, `config.json`, `summary.json` and `history.jsonl.gz`. Any of
them may be missing, and no manifest is needed, so archives that other scripts made open too. A source
with a `runs/` folder, as a store has, is read there alone.
"""

import json
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from posixpath import basename
from typing import Any

import fsspec

from analysis.errors import AnalysisError
from analysis.run import Row, Run, flatten, last_values, number

METADATA, CONFIG, SUMMARY, HISTORY = "run_metadata.json", "config.json", "summary.json", "history.jsonl.gz"
HISTORIES = (HISTORY, "history.jsonl")
MAX_DEPTH = 4


def read_archive(source: str | os.PathLike[str]) -> list[Run]:
    """The runs of an archive, a store or one run's folder, in order of folder name."""
    source = os.fspath(source)
    fs, root = _open(source)
    if not fs.isdir(root):
        problem = (
            "is a file; `stepwell import` makes an archive of it" if fs.exists(root) else "does not exist"
        )
        raise AnalysisError(f"{source} {problem}. A source is an archive, a store or a report file.")
    if fs.isdir(f"{root}/runs") and not fs.exists(f"{root}/{METADATA}"):
        root = f"{root}/runs"
    with ThreadPoolExecutor(16) as pool:  # on a bucket, each small file is a round trip
        folders = _run_folders(fs, root, pool)
        return list(pool.map(lambda folder: _read_run(fs, folder, folders[folder], source), sorted(folders)))


def read_samples(run: Run) -> list[dict[str, str]]:
    """The answers that the base and the tuned model gave, if the run has any."""
    if not run.folder:
        return []
    fs, folder = _open(run.folder)
    path = f"{folder}/samples.json"
    samples = _read_json(fs, path) if fs.exists(path) else []
    if not isinstance(samples, list) or not all(isinstance(sample, dict) for sample in samples):
        raise AnalysisError(f"{path} must be a list of objects with prompt, base and tuned.")
    return [{key: str(sample.get(key, "")) for key in ("prompt", "base", "tuned")} for sample in samples]


def _open(url: str) -> tuple[Any, str]:
    try:
        fs, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise AnalysisError(f"Cannot open {url}: {error}") from error
    fs.invalidate_cache()  # a listing from before would hide what a live run has written since
    return fs, path.rstrip("/") or "/"


def _run_folders(fs: Any, root: str, pool: ThreadPoolExecutor) -> dict[str, set[str]]:
    """Each run's folder and the names in it. The search does not go into a run, or a hidden folder."""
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
    metadata, config, summary = (
        _read_object(fs, f"{folder}/{name}") if name in names else {} for name in (METADATA, CONFIG, SUMMARY)
    )
    state = str(metadata.get("state") or "finished").lower()
    history = next((f"{folder}/{name}" for name in HISTORIES if name in names), None)
    rows = partial(_read_rows, fs, history, whole=state == "finished") if history else tuple
    summary = flatten({key: value for key, value in summary.items() if key != "_wandb"}) or last_values(
        rows()
    )
    run_id = str(metadata.get("id") or basename(folder))
    return Run(
        id=run_id,
        name=str(metadata.get("name") or metadata.get("display_name") or run_id),
        state=state,
        config=flatten(plain_config(config)),
        summary={key: _revived(value) for key, value in summary.items()},
        metadata=metadata,
        source=source,
        folder=fs.unstrip_protocol(folder),
        rows=rows,
    )


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    """Undo W&B's own form of a config, where each value is wrapped as {"value": ...}."""
    config = {key: value for key, value in config.items() if key not in ("_wandb", "wandb_version")}
    if all(isinstance(v, dict) and set(v) - {"desc"} == {"value"} for v in config.values()):
        return {key: wrapped["value"] for key, wrapped in config.items()}
    return config


def _revived(value: Any) -> Any:
    return revived if isinstance(value, str) and (revived := number(value)) is not None else value


def _read_json(fs: Any, path: str) -> Any:
    try:
        return json.loads(fs.cat_file(path))
    except (ValueError, RecursionError, OSError) as error:
        raise AnalysisError(f"Cannot read {path} as JSON: {error}. Mend it, or fetch it again.") from error


def _read_object(fs: Any, path: str) -> dict[str, Any]:
    value = _read_json(fs, path)
    if not isinstance(value, dict | None):
        raise AnalysisError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value or {}


def _read_rows(fs: Any, path: str, whole: bool) -> Iterator[Row]:
    """A history's rows. Only that of an unfinished run may end in the middle of one."""
    line_number = 0
    try:
        with fs.open(path, "rt", compression="infer", encoding="utf-8-sig") as lines:
            for line_number, line in enumerate(lines, 1):  # noqa: B007
                if not line.strip():
                    continue
                try:
                    row = json.loads(line)
                except ValueError:
                    if whole or line.endswith("\n"):
                        raise
                    return
                if not isinstance(row, dict):
                    raise ValueError("each line must be a JSON object")
                yield flatten(row) if line.count("{") > 1 else row
    except (EOFError, ValueError, RecursionError, OSError, zlib.error) as error:
        if whole or not isinstance(error, EOFError):
            reason = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise AnalysisError(
                f"{path} is damaged at line {max(line_number, 1)}: {reason}. Mend it, or fetch it again."
            ) from error
