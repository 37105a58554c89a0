"""A run: its config, its final values and the way to its history.

Nested configs and metrics are flattened to dotted keys. A history can be large, so it is read on
demand and not kept: `rows` gives it as it was logged, `curves` as one series for each metric.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

type Row = dict[str, Any]

# W&B's `_step` counts calls to `log`. Where a trainer logs one of these, that is the training step.
STEP_KEYS = ("train/global_step", "trainer/global_step", "global_step")

NON_FINITE = {
    "nan": math.nan,
    "infinity": math.inf,
    "inf": math.inf,
    "-infinity": -math.inf,
    "-inf": -math.inf,
}


@dataclass(frozen=True)
class Curve:
    """One metric in order of step, with one value a step. `times` are seconds into the run, or NaN."""

    steps: list[float]
    values: list[float]
    times: list[float]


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
    step_key: str | None = None

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def final(self) -> dict[str, float]:
        """The summary's metrics."""
        return {
            name: float(value)
            for name, value in self.summary.items()
            if isinstance(value, int | float) and not name.startswith("_")
        }

    def get(self, key: str) -> Any:
        """A config value, a section of the config, or else a field such as `name`, `tags` or `source`."""
        if key in self.config:
            return self.config[key]
        prefix = f"{key}."
        if section := {k.removeprefix(prefix): v for k, v in self.config.items() if k.startswith(prefix)}:
            return section
        if key in ("id", "name", "state", "source"):
            return getattr(self, key)
        return self.metadata.get(key)

    def curves(self) -> dict[str, Curve]:
        """Every numeric metric of the history. Of values logged at the same step, the last counts."""
        rows = list(self.rows())
        step_key = self.step_key or next((k for k in STEP_KEYS if any(k in row for row in rows)), "_step")
        # Rows with the same keys are turned into columns together, which is several times faster.
        shapes: dict[tuple[str, ...], list[tuple[Any, ...]]] = {}
        step = 0.0
        for index, row in enumerate(rows):
            if (logged := number(row.get(step_key))) is not None and math.isfinite(logged):
                step = logged
            elif step_key == "_step":
                step = index
            time = number(row.get("_runtime"))
            entry = (index, step, math.nan if time is None else time, *row.values())
            shapes.setdefault(tuple(row), []).append(entry)
        parts: dict[str, list[tuple[Any, ...]]] = {}
        for names, entries in shapes.items():
            order, steps, times, *columns = zip(*entries, strict=True)
            rising = all(map(float.__lt__, map(float, steps), map(float, steps[1:])))
            for name, column in zip(names, columns, strict=True):
                if not name.startswith("_") and name != step_key:
                    parts.setdefault(name, []).append((rising, order, steps, column, times))
        return {name: curve for name in parts if (curve := _join(parts[name])).steps}


def _join(parts: list[tuple[Any, ...]]) -> Curve:
    rising, _, steps, column, times = parts[0]
    if len(parts) == 1 and rising and set(map(type, column)) <= {int, float}:
        return Curve(list(steps), list(column), list(times))
    logged = sorted(point for _, *part in parts for point in zip(*part, strict=True))
    points = {step: (value, time) for _, step, raw, time in logged if (value := number(raw)) is not None}
    ordered = sorted(points)
    return Curve(ordered, [points[step][0] for step in ordered], [points[step][1] for step in ordered])


def number(value: Any) -> float | None:
    """A logged value as a number, or None. W&B spells NaN and infinity as strings on some paths."""
    if isinstance(value, int | float):
        return float(value)
    return NON_FINITE.get(value.lower()) if isinstance(value, str) else None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys for nested ones. W&B's media and histograms, marked by `_type`, stay whole."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value and not ("_type" in value and _is_media(value)):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _is_media(value: Mapping[str, Any]) -> bool:
    kind = str(value["_type"])
    return kind in ("histogram", "table", "videos", "audio") or "-" in kind or "/" in kind


def last_values(rows: Iterable[Row]) -> Row:
    """The summary that a history implies."""
    last: Row = {}
    for row in rows:
        last |= {key: value for key, value in row.items() if value is not None}
    return last
