"""Reads histories that people saved: tables, W&B's chart exports, JSON Lines and `trainer_state.json`."""

import json
import math
import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

from analysis.archive.json_lines import open_content, read_rows
from analysis.archive.locations import Local
from analysis.errors import AnalysisError
from analysis.importers.columns import NAME_COLUMNS, Columns, parquet_columns, read_csv
from analysis.importers.imported_run import ImportedRun, chart_run_id, run_from_file
from analysis.importers.runs_table import Roles, is_runs_table, read_runs_table
from analysis.runs.run import STEP_KEYS, Row, as_number, flatten_metrics, parse_non_finite

# What the x axis of a chart is called on W&B's pages, and what people call their step column.
AXES = {
    **dict.fromkeys(("_step", "step", "iteration", "iter"), "_step"),
    **dict.fromkeys(
        ("current_steps", "current_step", "train_step", "training_step", "global_steps"), "_step"
    ),
    **dict.fromkeys(("_runtime", "relative time (process)", "relative time (wall)"), "_runtime"),
    **dict.fromkeys(("_timestamp", "wall time"), "_timestamp"),
}
PROGRESS = ("total_steps", "percentage", "elapsed_time", "remaining_time")  # in LLaMA-Factory's trainer_log
METRIC_COLUMNS = ("metric", "metric_name", "key", "tag", "variable")
INDEX_COLUMN = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, roles: Roles | None = None) -> list[ImportedRun]:
    if suffix_of(path) == ".parquet":
        columns = parquet_columns(path)
    elif is_runs_table(file := read_csv(path), [*AXES, *STEP_KEYS]):
        _check_unique([name for name in file.names if name], path)
        return read_runs_table(file, roles or {})
    else:
        columns = file.columns()
    columns = [(name, cells) for name, cells in columns if not INDEX_COLUMN.fullmatch(name)]
    names = [name for name, _ in columns]
    plain = [name for name in names if " - " not in name]
    if plain and plain != names and (len(plain) == 1 or any(name.endswith("__MIN") for name in names)):
        return _read_chart_export(columns, path)
    _check_unique(names, path)
    rows = [
        dict(zip(names, cells, strict=True)) for cells in zip(*(cells for _, cells in columns), strict=True)
    ]
    return _split_into_runs(rows, path)


def _check_unique(names: list[str], path: Path) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise AnalysisError(f"{path} has two columns called {repeated[0]!r}. Rename or remove one.")


def read_json_history(path: Path) -> list[ImportedRun]:
    if suffix_of(path) != ".json":
        return _split_into_runs(list(read_rows(Local(), str(path), complete=True)), path)
    with open_content(Local(), str(path)) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            hint = " If it has one object a line, name it .jsonl." if error.msg == "Extra data" else ""
            raise AnalysisError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.{hint}") from error
    rows = content.get("log_history") if isinstance(content, dict) else content
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise AnalysisError(
            f"{path} is neither a trainer_state.json, with a log_history, nor a list of rows."
        )
    return _read_trainer_state(content, path) if isinstance(content, dict) else _split_into_runs(rows, path)


def _split_into_runs(rows: list[Row], path: Path) -> list[ImportedRun]:
    """Split rows into runs by a column such as `run_id`. Without one, they are a single run."""
    rows = [
        parse_non_finite({k: v for k, v in flatten_metrics(row).items() if v is not None}) for row in rows
    ]
    _pivot_long_format(rows)
    names = _names(rows)
    name_column = next((names[name] for name in NAME_COLUMNS if name in names), None)
    renamed: dict[str, str] = {}
    for alias, ours in AXES.items():
        if alias in names and ours not in renamed.values():
            renamed[names[alias]] = ours
    histories: dict[str | None, list[Row]] = {}
    for row in filter(None, rows):
        part = str(row.pop(name_column, "")) or None if name_column else None
        histories.setdefault(part, []).append(
            dict(zip(map(renamed.get, row, row), row.values(), strict=True))
        )
    if rows and not any(
        as_number(v) is not None and k not in renamed for row in rows for k, v in row.items()
    ):
        raise AnalysisError(f"{path} has no column of numbers. Its first line must name the columns.")
    return [_history_run(path, history, part) for part, history in histories.items()]


def _names(rows: list[Row]) -> dict[str, str]:
    """Map the rows' keys in lower case to their spelling."""
    return {name.lower(): name for name in dict.fromkeys(chain.from_iterable(rows))}


def _history_run(path: Path, rows: list[Row], part: str | None) -> ImportedRun:
    has_steps = any(key in row for row in rows for key in ("_step", *STEP_KEYS))
    run = run_from_file(path, _with_steps(rows, path), part)
    if not has_steps:
        run.note = f"{path.name} has no column called step, so its steps are row numbers."
    if planned := as_number(rows[-1].get("total_steps")) if path.name.startswith("trainer_log.") else None:
        run.rows = [{key: value for key, value in row.items() if key not in PROGRESS} for row in rows]
        run.state = "finished" if rows[-1]["_step"] >= planned else "stopped"
        run.metadata = {"planned_steps": planned}
    return run


def _pivot_long_format(rows: list[Row]) -> None:
    """Turn (metric, value) rows, as MLflow and TensorBoard export them, into a column per metric."""
    names = _names(rows)
    key = next((names[name] for name in METRIC_COLUMNS if name in names), None)
    if key is None or "value" not in names:
        return
    for row in rows:
        if key in row and names["value"] in row:
            metric, value = str(row.pop(key)), row.pop(names["value"])
            row[metric] = value
        row.pop(key, None)


def _with_steps(rows: list[Row], path: Path) -> list[Row]:
    """Give every row a `_step`: its own, else its training step, else its row number."""
    key = next((key for key in ("_step", *STEP_KEYS) if any(key in row for row in rows)), None)
    for index, row in enumerate(rows):
        step = as_number(row.get(key)) if key else index
        if step is None and key != "_step" and index:
            step = rows[index - 1]["_step"]
        if step is None or not math.isfinite(step):
            raise AnalysisError(
                f"{path}: row {index + 1} of the data has no number as its step. Fix or remove it."
            )
        row["_step"] = int(step) if step == int(step) else step
    return rows


def _read_chart_export(columns: Columns, path: Path) -> list[ImportedRun]:
    """Read a W&B chart export, whose columns are "RUN - METRIC". A group counts as a run."""
    plain = [column for column in columns if " - " not in column[0]]
    axis, xs = min(plain, key=lambda column: column[0].lower() not in AXES and column[0] not in STEP_KEYS)
    axis = AXES.get(axis.lower(), axis)
    seen: Counter[str] = Counter()
    runs: dict[tuple[str, int], dict[str, list[Any]]] = {}
    for heading, cells in columns:
        if " - " in heading:
            name, _, metric = heading.rpartition(" - ")
            runs.setdefault((name, seen[heading]), {})[metric] = cells
            seen[heading] += 1  # W&B lets runs share a name
    found = []
    for (name, occurrence), metrics in runs.items():
        # The bounds only repeat the value, unless a point stands for several runs or steps.
        kept = {
            metric: cells
            for metric, cells in metrics.items()
            if not metric.endswith(("__MIN", "__MAX"))
            or not (metric.startswith("_") or repr(cells) == repr(metrics.get(metric[:-5])))
        }
        rows = [
            {metric: cells[i] for metric, cells in kept.items() if cells[i] is not None}
            for i in range(len(xs))
        ]
        rows = [row | {axis: x} for row, x in zip(rows, xs, strict=True) if row]
        if not rows:
            continue
        if axis not in ("_runtime", "_timestamp"):
            rows = _with_steps([{"_step": row[axis]} | row for row in rows], path)
        label = name.removeprefix("Group: ") + (f" ({occurrence + 1})" if occurrence else "")
        metadata = {"state_assumed": True, "group": label if name.startswith("Group: ") else None}
        found.append(
            ImportedRun(chart_run_id(name, occurrence), label, rows, metadata=metadata, from_chart=True)
        )
    return found


def _read_trainer_state(state: dict[str, Any], path: Path) -> list[ImportedRun]:
    """Read a Hugging Face Trainer's log, naming metrics as it does in W&B. It holds no config."""
    rows = [
        {"_step": entry.get("step")}
        | {
            _wandb_metric_name(k): v
            for k, v in parse_non_finite(entry).items()
            if k != "step" and v is not None
        }
        for entry in state["log_history"]
    ]
    if not rows:
        return []
    run = run_from_file(path, _with_steps(rows, path))
    planned = as_number(state.get("max_steps"))
    reached = planned is not None and 0 < planned <= rows[-1]["_step"]
    ended = (
        reached
        or (planned and state.get("global_step") == planned)
        or any("train/train_runtime" in r for r in rows)
    )
    run.state, run.metadata = "finished" if ended else "stopped", {"planned_steps": planned}
    return [run]


def _wandb_metric_name(key: str) -> str:
    prefix, _, rest = key.partition("_")
    return f"{prefix}/{rest}" if prefix in ("eval", "test") and rest else f"train/{key}"
