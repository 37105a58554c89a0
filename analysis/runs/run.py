"""A run: its config, its summary and its lazily read history.

Nested configs and metrics are flattened to dotted keys. A history can be large, so it is read on
demand and not kept: `rows` gives it as it was logged, `curves` as one series for each metric.
"""

import math
import operator
import re
import struct
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, repeat
from typing import Any, NamedTuple

from stepwell_common.numbers import to_float

type Row = dict[str, Any]
type Numbers = tuple[tuple[str, ...], tuple[float, ...]]  # A row's keys, and its values.

# W&B's `_step` counts calls to `log`. Where a trainer logs one of these, that is the training step.
STEP_KEYS = ("train/global_step", "trainer/global_step", "global_step")

FIELDS = ("id", "name", "state", "source", "group", "tags", "job_type", "sweep", "commit", "code", "inputs")
NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
NON_FINITE = {"nan", "inf", "-inf", "infinity", "-infinity"}


class Curve(NamedTuple):
    """One metric in order of step. `times` are seconds into the run, or NaN."""

    steps: Sequence[float]
    values: Sequence[float]
    times: Sequence[float]


class History(ABC):
    """A run's `rows` that can also be read in a form that is quicker to turn into curves."""

    @abstractmethod
    def numbers(self) -> Iterable[Row | Numbers]: ...


class _Table(NamedTuple):
    """The rows of a history that have numbers under the same keys: their indices, and those numbers."""

    rows: Sequence[int]
    columns: dict[str, Sequence[float]]


class _Segment(NamedTuple):
    """A metric's values in one table."""

    rows: Sequence[int]
    curve: Curve
    is_sorted: bool


@dataclass(frozen=True, eq=False)
class Run:
    id: str
    name: str
    state: str = "finished"
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    source: str = ""
    folder: str = ""
    rows: Callable[[], Iterable[Row]] = field(default=tuple, repr=False)
    system_rows: Callable[[], Iterable[Row]] = field(default=tuple, repr=False)
    step_key: str | None = None
    step_offset: float = 0
    examples: Callable[[], Iterable[Row]] = field(default=tuple, repr=False)

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def known_state(self) -> str:
        """The state to show. A run whose files do not say is ranked as finished, but may not have."""
        return "unknown" if self.metadata.get("state_assumed") else self.state

    @property
    def has_examples(self) -> bool:
        return self.examples is not tuple

    @property
    def training(self) -> str:
        """For a run from a store, a digest of the steps that logged its curves. Otherwise empty."""
        return str(self.metadata.get("training") or "")

    @cached_property
    def final(self) -> dict[str, float]:
        """The summary's metrics."""
        return {
            name: value
            for name, raw in self.summary.items()
            if not name.startswith(("_", "fingerprints/")) and (value := as_number(raw)) is not None
        }

    @property
    def last_step(self) -> float | None:
        """The step at which the summary was made, if it says."""
        steps = (as_number(self.summary.get(key)) for key in (self.step_key or "", *STEP_KEYS, "_step"))
        return next((step + self.step_offset for step in steps if step is not None), None)

    @property
    def pipeline(self) -> list[dict[str, Any]]:
        """The executor's steps behind a run from a store: each one's name, function and hash."""
        steps = self.metadata.get("steps")
        return [step for step in steps if isinstance(step, dict)] if isinstance(steps, list) else []

    def get(self, key: str) -> Any:
        """Look up a config value or section, else one of `FIELDS`. `run.name` always means the field."""
        if key in self.config:
            return self.config[key]
        prefix = f"{key}."
        if section := {k.removeprefix(prefix): v for k, v in self.config.items() if k.startswith(prefix)}:
            return section
        name = key.removeprefix("run.")
        return getattr(self, name, self.metadata.get(name)) if name in FIELDS else None

    def curves(self) -> dict[str, Curve]:
        """Read every numeric metric of the history. Of values logged at one step, the last counts."""
        tables = _tables(self.rows.numbers() if isinstance(self.rows, History) else self.rows())
        logged = {name for table in tables for name in table.columns}
        step_key = self.step_key or next((key for key in STEP_KEYS if key in logged), "_step")
        steps, times = _steps(tables, step_key, self.step_offset), _times(tables)
        segments: dict[str, list[_Segment]] = {}
        for rows, columns in tables:
            at, when = (array("d", map(axis.__getitem__, rows)) for axis in (steps, times))
            is_sorted = all(map(operator.lt, at, at[1:]))
            for name, column in columns.items():
                if not name.startswith("_") and name != step_key:
                    segments.setdefault(name, []).append(_Segment(rows, Curve(at, column, when), is_sorted))
        curves = {name: _join(parts) for name, parts in segments.items()}
        return _system_curves(self.system_rows(), steps, times) | curves


def _tables(rows: Iterable[Row | Numbers]) -> list[_Table]:
    """Turn the numbers of rows that have the same keys into columns. No row is kept, which saves time too."""
    shapes: dict[tuple[str, ...], tuple[array[int], array[float]]] = {}
    for index, row in enumerate(rows):
        names, values = row if isinstance(row, tuple) else (tuple(row), row.values())
        try:
            packed = _packer(len(names))(*values)
        except struct.error:
            found = {
                name: n for name, raw in zip(names, values, strict=True) if (n := as_number(raw)) is not None
            }
            names, packed = tuple(found), _packer(len(found))(*found.values())
        indices, cells = shapes.get(names) or shapes.setdefault(names, (array("q"), array("d")))
        indices.append(index)
        cells.frombytes(packed)
    return [
        _Table(indices, {name: cells[column :: len(names)] for column, name in enumerate(names)})
        for names, (indices, cells) in shapes.items()
    ]


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}d").pack


def _column(tables: list[_Table], key: str) -> "array[float]":
    """Get each row's value under `key`, or NaN."""
    values = array("d", [math.nan]) * sum(len(table.rows) for table in tables)
    for rows, columns in tables:
        for index, value in zip(rows, columns.get(key, ()), strict=False):
            values[index] = value
    return values


def _steps(tables: list[_Table], key: str, offset: float) -> Sequence[float]:
    """Get each row's step. A row without one has the step of the row before."""
    steps, step = _column(tables, key), 0.0
    is_logged = any(key in table.columns for table in tables)
    for index, logged in enumerate(steps):
        step = index if not is_logged else logged if math.isfinite(logged) else step
        steps[index] = step + offset
    return steps


def _times(tables: list[_Table]) -> Sequence[float]:
    if any("_runtime" in table.columns for table in tables):
        return _column(tables, "_runtime")
    times = _column(tables, "_timestamp")
    start = min(filter(math.isfinite, times), default=0)
    return array("d", (time - start for time in times))


def _join(segments: list[_Segment]) -> Curve:
    if len(segments) == 1 and segments[0].is_sorted:
        return segments[0].curve
    rows = array("q", chain.from_iterable(segment.rows for segment in segments))
    parts = zip(*(segment.curve for segment in segments), strict=True)
    columns = [array("d", chain.from_iterable(column)) for column in parts]
    as_logged = sorted(range(len(rows)), key=rows.__getitem__)
    last = dict(zip(map(columns[0].__getitem__, as_logged), as_logged, strict=True))
    order = list(map(last.__getitem__, sorted(last)))
    return Curve(*(array("d", map(column.__getitem__, order)) for column in columns))


def _system_curves(
    samples: Iterable[Row], steps: Sequence[float], times: Sequence[float]
) -> dict[str, Curve]:
    """Interpolate a step for each system sample, since W&B logs those by the clock."""
    if not (samples := list(samples)):
        return {}
    clock = sorted((time, step) for time, step in zip(times, steps, strict=True) if math.isfinite(time))
    points: dict[str, list[tuple[float, float, float]]] = {}
    for sample in samples if clock else ():
        if (time := as_number(sample.get("_runtime"))) is None:
            continue
        after = bisect_left(clock, (time,))
        (t0, s0), (t1, s1) = clock[max(after - 1, 0)], clock[min(after, len(clock) - 1)]
        step = s0 + (s1 - s0) * (time - t0) / (t1 - t0) if t1 > t0 else s1
        for name, raw in sample.items():
            if not name.startswith("_") and (value := as_number(raw)) is not None:
                name = "system/" + name.removeprefix("system.").removeprefix("system/")
                points.setdefault(name, []).append((step, time, value))
    columns = {name: list(zip(*sorted(found), strict=True)) for name, found in points.items()}
    return {name: Curve(at, values, when) for name, (at, when, values) in columns.items()}


def last_step(curves: Mapping[str, Curve]) -> float | None:
    return max((curve.steps[-1] for curve in curves.values()), default=None)


def as_number(value: Any) -> float | None:
    """Convert a logged value to a float, or None. W&B sends NaN as text, and so does `default=str`."""
    if isinstance(value, (int, float)) or (isinstance(value, str) and NUMBER.fullmatch(value)):
        return to_float(value)
    return None


def parse_non_finite(row: Row) -> Row:
    """Convert a row's "NaN" and "Infinity" strings to floats."""
    return row | {k: float(v) for k, v in row.items() if isinstance(v, str) and v.lower() in NON_FINITE}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def flatten_metrics(row: Row) -> Row:
    """Flatten a row or a summary, dropping W&B's images and tables, which `_type` marks."""
    is_flat = {str}.issuperset(map(type, row)) and not any(map(isinstance, row.values(), repeat(dict)))
    flat = dict(row) if is_flat else flatten(row)
    if "._type" not in (keys := "\n".join(flat)) and "_wandb" not in keys:
        return flat
    media = tuple(key.removesuffix("_type") for key in flat if key.endswith("._type"))
    return {key: value for key, value in flat.items() if not key.startswith((*media, "_wandb"))}


def last_values(rows: Iterable[Row]) -> Row:
    """Build a summary from the last value of each key in a history."""
    last: Row = {}
    for row in rows:
        last |= {key: value for key, value in row.items() if value is not None}
    return parse_non_finite(last)
