"""Expands `matrix`, `zip` and `exclude` into the points of a grid."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from executor import UsageError
from executor.api.config import plain, untyped
from stepwell.sweep.names import value_at
from stepwell.sweep.spec import Experiment, Point
from stepwell_common.text import suggest
from stepwell_common.yaml_file import Entry

type Axis = list[Point]  # Zipped keys share one axis.


def read_axes(matrix: Entry | None, zipped: Entry | None) -> list[Axis]:
    alone = list(_columns(matrix)) if matrix else []
    items = zipped.items() if zipped else []
    if zipped and items and all(isinstance(item.raw, str) for item in items):
        items = [zipped]
    together = [list(_columns(item)) if item.is_mapping else _pop_zipped(item, alone) for item in items]
    together = [[column] for column in alone] + together
    seen: dict[str, Entry] = {}
    for key, entry in itertools.chain.from_iterable(together):
        if (earlier := seen.setdefault(key, entry)) is not entry:
            raise entry.error(f"{key} is already an axis on line {earlier.line}. Remove one.")
    return [_axis(dict(columns)) for columns in together if columns]


def _pop_zipped(names: Entry, columns: list[tuple[str, Entry]]) -> list[tuple[str, Entry]]:
    """Remove and return the columns that a zip such as `[lr, beta]` names."""
    taken = []
    for name in names.items():
        keys = [key for key, _ in columns]
        if name.text() not in keys:
            raise name.error(f"matrix has no axis {name.text()!r} left to zip. {suggest(name.text(), keys)}")
        taken.append(columns.pop(keys.index(name.text())))
    return taken


def _columns(mapping: Entry, prefix: str = "") -> Iterator[tuple[str, Entry]]:
    for key, entry in mapping.fields().items():
        if entry.is_mapping and entry.raw:
            yield from _columns(entry, f"{prefix}{key}.")
        else:
            yield prefix + key, entry


def _axis(columns: dict[str, Entry]) -> Axis:
    values = {key: entry.items() for key, entry in columns.items()}
    first = next(iter(values))
    for key, entry in columns.items():
        if not values[key]:
            raise entry.error(f"the axis {key} is empty. Give it values, as in [1, 2], or remove it.")
        if len(values[key]) != len(values[first]):
            lengths = f"{first} has {len(values[first])} values and {key} has {len(values[key])}"
            raise entry.error(f"zipped axes must be of equal length, but {lengths}.")
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def with_axis(axes: list[Axis], key: str, entry: Entry) -> list[Axis]:
    """Give an axis other values, or add it. One that is zipped stays so."""
    new = _axis({key: entry})
    for n, axis in enumerate(axes):
        if key not in axis[0]:
            continue
        if partners := [other for other in axis[0] if other != key]:
            if len(axis) != len(new):
                raise entry.error(f"{key} is zipped with {partners[0]}, so give it {len(axis)} values.")
            new = [old | point for old, point in zip(axis, new, strict=True)]
        return [*axes[:n], new, *axes[n + 1 :]]
    return [*axes, new]


def size(axes: list[Axis]) -> int:
    return math.prod(map(len, axes))


def product(axes: list[Axis], limit: int | None = None) -> list[Point]:
    rows = itertools.islice(itertools.product(*axes), limit)
    return [{key: entry for part in row for key, entry in part.items()} for row in rows]


def apply_excludes(
    points: list[Point], exclusions: list[Entry], base: Point, experiment: Experiment, strict: bool = True
) -> list[Point]:
    """Drop excluded points before they become configs, since they need not make valid ones."""
    matcher = _Matcher(points[0], experiment)
    excluded: set[int] = set()
    for exclusion in exclusions:
        if not (wanted := dict(_columns(exclusion))):
            raise exclusion.error("this exclude is empty. Name the values to leave out, as in {lr: 1e-5}.")
        matches = list(range(len(points)))
        for key, entry in wanted.items():
            matches = [n for n in matches if matcher.matches(key, entry, points[n], base)]
            if strict and not matches:
                raise entry.error(f"this exclude matches no member. {_alternatives(key, points)}")
        excluded.update(matches)
    return [point for n, point in enumerate(points) if n not in excluded]


def _alternatives(key: str, points: list[Point]) -> str:
    if key not in points[0]:
        return f"{key} is not an axis. {suggest(key, points[0])}"
    values = list(dict.fromkeys(str(point[key].raw) for point in points))
    return f"Correct or remove it: {key} takes {', '.join(values[:12])}{', ...' if values[12:] else ''}."


class _Matcher:
    """Compares values as their field reads them: `1e-5` is `0.00001`, but as text `1.10` is not `1.1`."""

    def __init__(self, sample: Point, experiment: Experiment) -> None:
        self._sample, self._experiment = sample, experiment
        self._parsed: dict[tuple[str, str, type], Any] = {}

    def matches(self, key: str, wanted: Entry, point: Point, base: Point) -> bool:
        if (own := _lookup(point, key) or _lookup(base, key)) is None:
            return False
        value = self._parse(key, own)
        choices = [wanted] if isinstance(value, list) else wanted.items() or [wanted]
        return any(self._parse(key, choice) == value for choice in choices)

    def _parse(self, key: str, entry: Entry) -> Any:
        if (index := (key, repr(entry.raw), type(entry.raw))) not in self._parsed:
            try:
                value = value_at(plain(self._experiment.configure(self._sample | {key: entry})), key)
            except UsageError:
                value = None
            self._parsed[index] = untyped(entry.raw) if value is None else value
        return self._parsed[index]


def _lookup(point: Point, key: str) -> Entry | None:
    """Find the entry for a dotted key, which may lie inside a mapping."""
    if key in point:
        return point[key]
    for name, entry in point.items():
        if key.startswith(f"{name}.") and entry.is_mapping:
            return _lookup(entry.fields(), key.removeprefix(f"{name}."))
    return None
