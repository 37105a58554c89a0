"""Reads W&B's table of runs, which has a row for each run with its config and its final values.

Nothing in the file says which column is which. Text is a setting. A number is told by its name, or else
by having as many digits as only a measurement has.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from analysis.archive.reader import FINISHED
from analysis.archive.writer import digest
from analysis.errors import AnalysisError
from analysis.importers.columns import MISSING, CsvFile
from analysis.importers.imported_run import ImportedRun, chart_run_id
from analysis.runs.run import NON_FINITE, NUMBER

type Roles = Mapping[str, str]  # "metric" or "setting", by column, where the user has said

_KEPT = {
    "Group": "group",
    "Job Type": "job_type",
    "Sweep": "sweep",
    "Commit": "commit",
    "Created": "created_at",
}
_OWN_COLUMNS = {*_KEPT, "Name", "State", "Tags", "ID", "Notes", "User", "Runtime", "Hostname", "Description"}
_OWN_COLUMNS |= {"Updated", "End Time", "GitHub", "GPU Count", "GPU Type", "Agent", "Entity", "Project"}
_METRIC = re.compile(
    r".*/.*|(best_)?(epoch|step)|(.*[._])?global_step|(.*[._ -])?"
    r"(loss|acc|accuracy|f1|auc|auroc|score|reward|error|precision|recall|bleu|rouge\w?|ppl|perplexity"
    r"|bpb|mse|mae|rmse|r2|iou|miou|dice|wer|map|runtime|per_second|flos)([@_]?(top)?\d+|_(mean|std|epoch|step))?"
    r"([._](best|min|max|last|train|val|valid|test))?",
    re.IGNORECASE,
)
_SETTING = re.compile(
    r"(^|[._ -])(lr|rate|dropout|decay|momentum|alpha|beta\d?|gamma|lambda|eps|epsilon|temperature"
    r"|warmup|weight|coef|ratio|smoothing|clip|scale|seed|batch|epochs|steps)($|[._ -])",
    re.IGNORECASE,
)
_NOT_TEXT = MISSING | NON_FINITE
_TOTALS = ("total", "sum", "average", "mean")
_MANY_DIGITS = re.compile(r"-?\d*[.,]\d{6,}")


def is_runs_table(file: CsvFile, step_columns: Sequence[str]) -> bool:
    if "Name" in file.names and {"State", "Created"} & set(file.names):
        return True
    lower = [name.lower() for name in file.names]
    if "name" not in lower or any(name in step_columns for name in lower):
        return False
    runs = file.texts[lower.index("name")]
    if len(set(runs)) < len(runs):
        return False
    # Under another spelling it is W&B's only if it has text, which a history would lose.
    others = (cell for cells in file.texts if cells is not runs for cell in cells)
    return "Name" in file.names or any(cell.isalpha() and cell.lower() not in _NOT_TEXT for cell in others)


def read_runs_table(file: CsvFile, roles: Roles) -> list[ImportedRun]:
    spelled = {name: name.title() for name in file.names if name.title() in {"Name", "State"} - {*file.names}}
    file = replace(file, names=[spelled.get(name, name) for name in file.names])
    settings: dict[str, list[Any]] = {}
    metrics: dict[str, list[Any]] = {}
    for name in (name for name in file.names if name and name not in _OWN_COLUMNS):
        role = roles.get(name) or ("metric" if _looks_measured(name, file.cells(name)) else "setting")
        if role == "metric":
            metrics[name] = file.parsed(name, file.cells(name))
        else:
            settings[name] = [_setting(cell, file) for cell in file.cells(name)]
    # Nothing says that these are not results, in which runs of one setting would differ.
    guessed = [
        name
        for name, values in settings.items()
        if name not in roles and not _SETTING.search(name)
        if all(type(value) in (int, float) for value in values if value is not None)
    ]
    own = {name: file.cells(name) for name in file.names if name in _OWN_COLUMNS}
    namesakes = Counter(own["Name"])
    runs = []
    for index, name in enumerate(own["Name"]):
        about = {key: cells[index] for key, cells in own.items() if cells[index] not in ("", "-")}
        config, summary = (
            {key: cells[index] for key, cells in columns.items() if cells[index] is not None}
            for columns in (settings, metrics)
        )
        if not (config or summary or "State" in about):
            continue
        where = f"{file.path}, line {file.lines[index]}"
        if not name:
            raise AnalysisError(f"{where}: this run has no name. Give it one, or remove the line.")
        if name.lower() in _TOTALS and index == len(file.lines) - 1 and "State" not in about:
            raise AnalysisError(f"{where}: {name!r} looks like a summary of the runs. Remove or rename it.")
        metadata: dict[str, Any] = {ours: about[key] for key, ours in _KEPT.items() if key in about}
        metadata |= {"tags": [tag.strip() for tag in about["Tags"].split(",")]} if "Tags" in about else {}
        metadata |= {"state_assumed": "State" not in about, "guessed_settings": guessed}
        state = about.get("State", "finished").lower()
        # A chart gives only names, so it can be joined only to a run whose name is its own.
        twin = about.get("ID") or about.get("Created") or f"{file.path}/{index}"
        id = chart_run_id(name) + (f"-{digest(twin)}" if namesakes[name] > 1 else "")
        state = "finished" if state in FINISHED else state
        runs.append(ImportedRun(id, name, [], state, config, summary, metadata=metadata, from_table=True))
    for run in runs:
        run.note = (
            f"In {file.path.name}, the settings are {', '.join(settings) or 'none'}; the metrics are "
            f"{', '.join(metrics) or 'none'}. If that is wrong, import it again with --setting or --metric."
        )
    return runs


def _looks_measured(name: str, cells: Sequence[str]) -> bool:
    if not any(re.match(r"[+-]?[.,]?\d|nan$|-?inf", cell, re.IGNORECASE) for cell in cells):
        return False
    if name.startswith("_") or (_METRIC.fullmatch(name) and not name.lower().endswith("mixed_precision")):
        return name.lower() != "precision" or any(not cell.isdigit() for cell in cells if cell)
    return not _SETTING.search(name) and any(map(_MANY_DIGITS.fullmatch, cells))


def _setting(cell: str, file: CsvFile) -> Any:
    if cell in ("", "-"):
        return None
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if NUMBER.fullmatch(plain := file.with_decimal_point(cell)) and not re.match(r"0\d", plain):
        return int(plain) if plain.lstrip("+-").isdigit() else float(plain)
    if cell.startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(cell)
    return cell
