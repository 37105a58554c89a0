"""Reads the runs of an `mlruns` folder or an `mlflow.db`, through MLflow's own client.

The client writes to whatever store it opens, so it is given a scratch one. Tags are left out: they hold the
author's name and paths.
"""

import ast
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from analysis.errors import AnalysisError, environment, require
from analysis.importers.imported_run import ImportedRun, merged_by_step
from analysis.runs.run import NUMBER

RUN_FILE = "meta.yaml"
_RUN_ID = re.compile(rb"^run_(uu)?id:", re.MULTILINE)  # Experiments and models have such a file too.
_SETTINGS = dict.fromkeys(
    ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_DISABLE_AGENT_HINT", "MLFLOW_ALLOW_FILE_STORE"), "true"
) | {"MLFLOW_LOGGING_LEVEL": "ERROR"}


def is_run_file(path: Path) -> bool:
    return (
        path.name == RUN_FILE
        and (path.parent / "metrics").is_dir()
        and bool(_RUN_ID.search(path.read_bytes()))
    )


def read_mlflow_run(path: Path) -> list[ImportedRun]:
    """Read the run whose `meta.yaml` this is, wherever its folder has been copied to."""
    with _client_and_scratch(path) as (client, scratch):
        about = yaml.safe_load(path.read_bytes())
        run_id, experiment = str(about.get("run_id") or about["run_uuid"]), str(about["experiment_id"])
        folder = scratch / Path(experiment).name / Path(run_id).name
        (folder / "artifacts").mkdir(parents=True)
        shutil.copy(path, folder)
        for name in ("metrics", "params", "tags"):  # MLflow needs them all, and git and zip drop empty ones.
            (folder / name).mkdir()
            if (path.parent / name).is_dir():
                shutil.copytree(path.parent / name, folder / name, dirs_exist_ok=True)
        store = client(scratch.as_uri())
        run = store.get_run(run_id)
        return [_convert(store, run)] if run.info.lifecycle_stage == "active" else []


def read_mlflow_database(path: Path) -> list[ImportedRun]:
    with _client_and_scratch(path) as (client, scratch):
        for file in (path, path.with_name(f"{path.name}-wal")):
            with suppress(FileNotFoundError):
                shutil.copyfile(file, scratch / file.name.replace(path.name, "copy.db"))
        store = client(f"sqlite:///{scratch}/copy.db")
        experiments = [each.experiment_id for each in _pages(store.search_experiments)]
        return [_convert(store, run) for run in _pages(store.search_runs, experiments)]


@contextmanager
def _client_and_scratch(path: Path) -> Iterator[tuple[Any, Path]]:
    with environment(_SETTINGS), tempfile.TemporaryDirectory() as scratch:
        mlflow = require("mlflow", "logs", "mlflow-skinny")
        try:
            yield (lambda uri: mlflow.MlflowClient(uri, registry_uri=uri)), Path(scratch)
        except Exception as error:  # The client raises a dozen unrelated types.
            reason = " ".join(str(error).replace(scratch, "").split()).rstrip(".")
            raise AnalysisError(f"MLflow cannot read {path}: {reason}.") from error


def _pages(search: Any, *arguments: Any) -> Iterator[Any]:
    yield from (page := search(*arguments))
    while page.token:
        yield from (page := search(*arguments, page_token=page.token))


def _convert(store: Any, run: Any) -> ImportedRun:
    info, rows, system = run.info, [], []
    logged = [point for name in run.data.metrics for point in store.get_metric_history(info.run_id, name)]
    for point in sorted(logged, key=lambda point: point.timestamp):
        row = {"_runtime": (point.timestamp - (info.start_time or 0)) / 1000, point.key: point.value}
        if point.key.startswith("system/"):  # Their step counts samples.
            system.append(row)
        else:
            rows.append({"_step": point.step} | row)
    started = datetime.fromtimestamp((info.start_time or 0) / 1000, UTC).isoformat()
    config = {name: _parameter(text) for name, text in sorted(run.data.params.items())}
    name, state = info.run_name or info.run_id, info.status.lower()
    return ImportedRun(
        info.run_id,
        name,
        merged_by_step(rows),
        state,
        config,
        system=system,
        metadata={"created_at": started},
    )


def _parameter(text: str) -> Any:
    """Undo the `str` that MLflow applies to a parameter. `007` stays text, and so does an id like `12e34`."""
    if NUMBER.fullmatch(text) or text in ("True", "False", "None") or text.startswith(("[", "{", "(")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if repr(value := ast.literal_eval(text)) == text or "e-" in text or "." in text:
                return list(value) if isinstance(value, tuple) else value
    return text
