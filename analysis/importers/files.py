"""Imports `.wandb` logs, W&B's chart exports, history tables and `trainer_state.json` into an archive.

Every file is read before anything is written, so one bad file changes nothing. Importing a file again
updates its run, but never with a shorter history.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from analysis.archive.redact import redact_text, secret_values
from analysis.archive.writer import open_archive
from analysis.errors import AnalysisError
from analysis.importers.histories import read_json_history, read_table
from analysis.importers.imported_run import ImportedRun, merged_by_step
from analysis.importers.wandb_log import read_wandb_log
from analysis.runs.run import last_values

READERS = {
    ".wandb": read_wandb_log,
    **dict.fromkeys((".csv", ".tsv", ".parquet"), read_table),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json_history),
}


def import_files(paths: Iterable[str | os.PathLike[str]], out: str | os.PathLike[str]) -> list[ImportedRun]:
    runs = read_files(paths)
    with open_archive(out) as archive:
        for run in runs:
            old = archive.rows(run.id)
            if run.from_chart:
                run.rows = merged_by_step(old, run.rows)
            elif len(run.rows) < len(old):
                raise AnalysisError(
                    f"{out} has {len(old):,} rows of {run.name!r}, and these files only {len(run.rows):,}. "
                    f"Give all of its files, or delete {archive.folder(run.id)} first. Nothing was changed."
                )
        entries = []
        for run in runs:
            metadata = {"id": run.id, "name": run.name, "state": run.state} | run.metadata
            summary = last_values(run.rows) | run.summary
            folder = archive.save(
                metadata, run.config, summary, run.rows, run.system or None, [*secret_values(run.config)]
            )
            saved = {"name": redact_text(run.name), "folder": str(folder.relative_to(archive.root))}
            entries.append(run.as_dict() | saved)
        archive.update_manifest(entries)
    return runs


def read_files(paths: Iterable[str | os.PathLike[str]]) -> list[ImportedRun]:
    """Read the runs in these files. A folder is searched for `.wandb` and `trainer_state.json` files."""
    files = dict.fromkeys(file.resolve() for path in paths for file in _files(Path(path)))
    parts = [run for file in files for run in _read(file)]
    runs: dict[str, ImportedRun] = {}
    for part in sorted(parts, key=lambda part: part.metadata.get("created_at") or ""):
        runs[part.id] = runs[part.id].merged_with(part) if part.id in runs else part
    return list(runs.values())


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise AnalysisError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    if found := sorted([*path.rglob("*.wandb"), *path.rglob("trainer_state.json")]):
        return found
    raise AnalysisError(f"{path} holds no .wandb or trainer_state.json file. Name the files to import.")


def _read(path: Path) -> list[ImportedRun]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in READERS:
        raise AnalysisError(
            f"Cannot tell what {path} is. These endings can be imported: {', '.join(READERS)}."
        )
    try:
        runs = READERS[suffix](path, suffix)
    except UnicodeError as error:
        raise AnalysisError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, RecursionError) as error:
        raise AnalysisError(f"Cannot read {path}: {error}") from error
    if not runs:
        raise AnalysisError(f"{path} holds no logged values.")
    for run in runs:
        run.metadata["imported_from"] = path.name
    return runs
