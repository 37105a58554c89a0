"""Imports other tools' log files and folders into an archive.

Every file is read before anything is written, so one bad file changes nothing. Importing a file again
updates its run, but never with a shorter history.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from analysis.archive.files import read_json
from analysis.archive.reader import CONFIG, METADATA, SUMMARY
from analysis.archive.redact import redact_text, secret_values
from analysis.archive.writer import ArchiveWriter, open_archive
from analysis.errors import AnalysisError
from analysis.importers.histories import read_json_history, read_table, suffix_of
from analysis.importers.imported_run import ImportedRun, output_folder
from analysis.importers.log_folders import read_log_folder, run_folder
from analysis.importers.mlflow_log import is_run_file, read_mlflow_database, read_mlflow_run
from analysis.importers.runs_table import Roles
from analysis.importers.wandb_log import read_wandb_log
from analysis.runs.run import last_values
from stepwell_common.text import suggest

type Paths = Iterable[str | os.PathLike[str]]

TRAINER_STATE, TRAINER_LOG = "trainer_state.json", "trainer_log.jsonl"


def import_files(paths: Paths, out: str | os.PathLike[str], roles: Roles | None = None) -> list[ImportedRun]:
    runs = read_files(paths, roles)
    with open_archive(out) as archive:
        runs = [_with_archived(run, archive) for run in runs]
        entries = []
        for run in runs:
            metadata = run.metadata | {"id": run.id, "name": run.name, "state": run.state}
            metadata |= {"from_table": True} if run.from_table else {}
            summary = last_values(run.rows) | run.summary
            folder = archive.save(
                metadata, run.config, summary, run.rows, run.system or None, [*secret_values(run.config)]
            )
            saved = {"name": redact_text(run.name), "folder": str(folder.relative_to(archive.root))}
            entries.append(run.as_dict() | saved)
        archive.update_manifest(entries)
    return runs


def _with_archived(run: ImportedRun, archive: ArchiveWriter) -> ImportedRun:
    """Add what other exports gave of this run. Refuse to shorten one that came whole."""
    folder, rows = archive.folder(run.id), archive.rows(run.id)
    if run.from_chart or run.from_table:
        old = ImportedRun(run.id, run.name, rows)
        if (metadata := read_json(folder / METADATA) or {}).get("from_table"):
            config, summary = (read_json(folder / name) or {} for name in (CONFIG, SUMMARY))
            old = ImportedRun(run.id, run.name, rows, metadata["state"], config, summary, [], metadata)
            old.from_table = True
        return old.merged_with(run)
    if len(run.rows) < len(rows):
        raise AnalysisError(
            f"The archive has {len(rows):,} rows of {run.name!r}, and these files only {len(run.rows):,}. "
            f"Give all of its files, or delete {folder} first. Nothing was changed."
        )
    return run


def read_files(paths: Paths, roles: Roles | None = None) -> list[ImportedRun]:
    """Read the runs in these files, and in the logs that are found under these folders."""
    parts, folders = [], dict[Path, list[Path]]()
    for file in dict.fromkeys(file.resolve() for path in paths for file in _files(Path(path))):
        with _reading(file):
            folder = run_folder(file)
        if folder:
            folders.setdefault(folder, []).append(file)
        else:
            parts += _read(file, roles)
    for place, name in _distinct_names(folders).items():
        with _reading(place):
            run = read_log_folder(place, folders[place])
        run.name, run.metadata["imported_from"] = name, place.name
        parts += [run] if run.rows or run.summary else []  # A writer that was only opened leaves a file too.
    if not parts:
        raise AnalysisError("These logs hold no logged values.")
    runs: dict[str, ImportedRun] = {}
    for part in sorted(parts, key=lambda part: part.metadata.get("created_at") or ""):
        runs[part.id] = runs[part.id].merged_with(part) if part.id in runs else part
    columns = {key for run in runs.values() if run.from_table for key in (*run.config, *run.summary)}
    for column in sorted(set(roles or ()) - columns):
        raise AnalysisError(f"No table of runs has values in a column {column!r}. {suggest(column, columns)}")
    return list(runs.values())


def _distinct_names(folders: Iterable[Path]) -> dict[Path, str]:
    """Name each folder by as much of its path as tells it from the others."""
    depths = dict.fromkeys(folders, 1)
    while True:
        names = {folder: "/".join(folder.parts[-depth:]) for folder, depth in depths.items()}
        counts = Counter(names.values())
        if len(counts) == len(names):
            return names
        depths = {folder: depth + (counts[names[folder]] > 1) for folder, depth in depths.items()}


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise AnalysisError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if not any(part == ".trash" or part.startswith("._") for part in file.relative_to(path).parts)
    ]
    whole = [
        f for f in files if f.suffix == ".wandb" or f.name in (TRAINER_STATE, "mlflow.db") or is_run_file(f)
    ]
    # A trainer often logs in several ways at once, and the run must not count twice.
    owners = {output_folder(file) for file in whole if file.name != "mlflow.db"}
    others = [f for f in files if (f.name == TRAINER_LOG or run_folder(f)) and owners.isdisjoint(f.parents)]
    if not whole + others:
        raise AnalysisError(
            f"{path} holds no runs, nor logs of W&B, TensorBoard, Lightning, MLflow or a trainer. "
            "Name the files to import."
        )
    return whole + others


def _read(path: Path, roles: Roles | None) -> list[ImportedRun]:
    readers: dict[str, Callable[[Path], list[ImportedRun]]] = {
        ".wandb": read_wandb_log,
        **dict.fromkeys((".csv", ".tsv", ".parquet"), partial(read_table, roles=roles)),
        **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json_history),
        ".db": read_mlflow_database,
    }
    reader = read_mlflow_run if is_run_file(path) else readers.get(suffix_of(path))
    if reader is None:
        raise AnalysisError(
            f"Cannot tell what {path} is. Folders and these endings can be imported: {', '.join(readers)}."
        )
    with _reading(path):
        runs = reader(path)
    if not runs and reader not in (read_mlflow_run, read_mlflow_database):  # Those skip deleted runs.
        raise AnalysisError(f"{path} holds no logged values.")
    for run in runs:
        run.metadata["imported_from"] = path.name
    return runs


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise AnalysisError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, RecursionError) as error:
        raise AnalysisError(f"Cannot read {path}: {error}") from error
