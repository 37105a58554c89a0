"""A run: its config, its summary and its lazily read history.

Nested configs and metrics are flattened to dotted keys. A history can be large, so it is read on
demand and not kept: `rows` gives it as it was logged, `curves` as one series for each metric.
"""

import math
import operator
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

type Row = dict[str, Any]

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


class _Segment(NamedTuple):
    """A metric's raw values in the rows that share one set of keys."""

    rows: list[int]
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
        rows = list(self.rows())
        # Rows with the same keys are turned into columns together, which is several times faster.
        shapes: dict[tuple[str, ...], list[int]] = {}
        for index, row in enumerate(rows):
            shapes.setdefault(tuple(row), []).append(index)
        step_key = self.step_key or next((k for k in STEP_KEYS if any(k in keys for keys in shapes)), "_step")
        steps, times = _steps(rows, step_key, self.step_offset), _times(rows)
        segments: dict[str, list[_Segment]] = {}
        for names, indices in shapes.items():
            at, when = array("d", [steps[i] for i in indices]), array("d", [times[i] for i in indices])
            is_sorted = all(map(operator.lt, at, at[1:]))
            columns = zip(*(rows[i].values() for i in indices), strict=True)
            for name, column in zip(names, columns, strict=True):
                if not name.startswith("_") and name != step_key:
                    segments.setdefault(name, []).append(
                        _Segment(indices, Curve(at, column, when), is_sorted)
                    )
        curves = {name: curve for name in segments if (curve := _join(segments[name])).steps}
        return _system_curves(self.system_rows(), steps, times) | curves


def _steps(rows: list[Row], key: str, offset: float) -> list[float]:
    """Get each row's step. A row without one has the step of the row before."""
    if not any(key in row for row in rows):
        return [index + offset for index in range(len(rows))]
    steps, step = [], 0.0
    for row in rows:
        if (logged := as_number(row.get(key))) is not None and math.isfinite(logged):
            step = logged
        steps.append(step + offset)
    return steps


def _times(rows: list[Row]) -> list[float]:
    key = "_runtime" if any("_runtime" in row for row in rows) else "_timestamp"
    times = [math.nan if (time := as_number(row.get(key))) is None else time for row in rows]
    start = min(filter(math.isfinite, times), default=0) if key == "_timestamp" else 0
    return [time - start for time in times]


def _join(segments: list[_Segment]) -> Curve:
    if len(segments) == 1 and segments[0].is_sorted:
        with suppress(TypeError):  # some values are not numbers
            return segments[0].curve._replace(values=array("d", segments[0].curve.values))
    logged = sorted(point for segment in segments for point in zip(segment.rows, *segment.curve, strict=True))
    points = {step: (value, time) for _, step, raw, time in logged if (value := as_number(raw)) is not None}
    steps = sorted(points)
    return Curve(steps, [points[step][0] for step in steps], [points[step][1] for step in steps])


def _system_curves(samples: Iterable[Row], steps: list[float], times: list[float]) -> dict[str, Curve]:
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
        return float(value)
    return None


def parse_non_finite(row: Row) -> Row:
    """Convert a row's "NaN" and "Infinity" strings to floats."""
    return {k: float(v) if isinstance(v, str) and v.lower() in NON_FINITE else v for k, v in row.items()}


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
    flat = flatten(row)
    media = tuple(key.removesuffix("_type") for key in flat if key.endswith("._type"))
    return {key: value for key, value in flat.items() if not key.startswith((*media, "_wandb"))}


def last_values(rows: Iterable[Row]) -> Row:
    """Build a summary from the last value of each key in a history."""
    last: Row = {}
    for row in rows:
        last |= {key: value for key, value in row.items() if value is not None}
    return parse_non_finite(last)
