"""Reads archives: one folder for each run, on any fsspec file system.

A run's folder holds `run_metadata.json`, `config.json`, `summary.json` and `history.jsonl.gz`. Any of
them may be missing, and no manifest is needed, so archives that other scripts made open too. A source
with a `runs/` folder, as a store has, is read there alone.
"""

import csv
import os
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import partial
from posixpath import basename, join
from typing import Any

from analysis.archive.evaluations import join_evaluations
from analysis.archive.json_lines import HistoryFile, open_text, parse_json, read_rows
from analysis.archive.locations import Location, locate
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


def read_folders(source: str | os.PathLike[str], names: Container[str] | None = None) -> list[Run]:
    """Read each folder, or each with one of these `names`, as a run of its own.

    That includes one that only evaluates another run again.
    """
    source = os.fspath(source)
    fs, root = locate(source)
    if not fs.is_folder(root):
        problem = (
            "is a file; `stepwell import` makes an archive of it" if fs.exists(root) else "does not exist"
        )
        raise AnalysisError(f"{source} {problem}. A source is an archive, a store or a report file.")
    folders = _search(fs, root, names)
    return fs.each(lambda folder: _read_run(fs, folder, folders[folder], source), sorted(folders))


def run_folders(source: str | os.PathLike[str]) -> list[str]:
    return sorted(_search(*locate(os.fspath(source))))


def read_samples(run: Run) -> list[dict[str, str]]:
    """Read the base and the tuned model's sampled answers, with their scores, if the run has any."""
    if not run.folder:
        return []
    folders = [run.folder, *(other["folder"] for other in run.metadata.get("also_evaluated_as", []))]
    fs, paths = locate(run.folder)[0], [f"{locate(folder)[1]}/samples.json" for folder in folders]
    path = next(filter(fs.exists, paths), None)
    samples = _read_json(fs, path) if path else []
    if not isinstance(samples, list) or not all(isinstance(sample, dict) for sample in samples):
        raise AnalysisError(f"{path} must be a list of objects with prompt, base and tuned.")

    def cell(sample: dict, key: str) -> str:
        score = sample.get(f"{key}_score")
        return f"{sample.get(key, '')}\n\n[{score}]" if score else str(sample.get(key, ""))

    return [{key: cell(sample, key) for key in ("prompt", "base", "tuned")} for sample in samples]


def _search(fs: Location, root: str, wanted: Container[str] | None = None) -> dict[str, Container[str]]:
    """Find each run's folder and the names in it, without entering runs or hidden folders."""
    if fs.is_folder(f"{root}/runs") and not fs.exists(f"{root}/{METADATA}"):
        root = f"{root}/runs"
    found: dict[str, Container[str]] = {}
    level = [root]
    for _ in range(MAX_DEPTH + 1):
        below = []
        for folder, entries in zip(level, fs.each(fs.entries, level), strict=True):
            if entries.keys() & {METADATA, *HISTORIES} or entries.keys() >= {CONFIG, SUMMARY}:
                found[folder] = entries
                continue
            below += [
                join(folder, name)
                for name, is_folder in entries.items()
                if is_folder and not name.startswith((".", "__MACOSX")) and (wanted is None or name in wanted)
            ]
        level = below
    return found


def _read_run(fs: Location, folder: str, names: Container[str], source: str) -> Run:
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
    rows = HistoryFile(fs, history, complete=state == "finished") if history else tuple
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
        folder=fs.url(folder),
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


def _read_system(fs: Location, path: str) -> Iterator[Row]:
    with open_text(fs, path, errors="replace", newline="") as file:
        for cells in csv.DictReader(file):
            row = {}
            for name, cell in cells.items():
                with suppress(TypeError, ValueError):  # an empty cell, or text
                    if name:
                        row[name] = float(cell)
            yield row


def _read_json(fs: Location, path: str) -> Any:
    try:
        return parse_json(fs.read(path))
    except (ValueError, RecursionError, OSError) as error:
        raise AnalysisError(f"Cannot read {path} as JSON: {error}. Fix it, or fetch it again.") from error


def _read_object(fs: Location, path: str) -> dict[str, Any]:
    value = _read_json(fs, path)
    if not isinstance(value, dict | None):
        raise AnalysisError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value or {}
