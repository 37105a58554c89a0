"""Finds the axes among a sweep's overrides, as in `seed=[0,1,2]`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from executor import UsageError
from executor.api.config import parse_value, plain
from stepwell.sweep.names import value_at
from stepwell.sweep.readers import grid
from stepwell.sweep.readers.experiment import PythonExperiment
from stepwell.sweep.readers.wandb_file import WandbProgram
from stepwell.sweep.spec import Point, Sweep, check_size
from stepwell_common.raw_yaml import Quoted
from stepwell_common.yaml_file import Entry


class _Typed(Entry):
    def locate(self, message: str) -> str:
        return f"on the command line: {message}"


def axes_in(overrides: Mapping[str, Any], experiment: PythonExperiment, sample: Point) -> dict[str, Entry]:
    """The overrides that are lists, unless their field takes that list as its value."""
    lists = _lists(overrides)
    others = {key: raw for key, raw in overrides.items() if key not in lists}

    def holds_a_list(key: str, extra: Mapping[str, Any]) -> bool:
        try:
            config = replace(experiment, overrides=others | dict(extra)).configure(sample)
        except UsageError:
            return False
        return isinstance(value_at(plain(config), key), list)

    def is_value(key: str, items: list[Any]) -> bool:
        is_flat = not any(isinstance(item, list) for item in items)
        return holds_a_list(key, {key: overrides[key]}) or (is_flat and holds_a_list(key, {}))

    return {key: entry for key, entry in lists.items() if not is_value(key, entry.raw)}


def read_wandb_with_axes(read: Callable[[Mapping[str, Any]], Sweep], overrides: Mapping[str, Any]) -> Sweep:
    """Read a W&B file. It has no types, so a list is an axis for a parameter whose values are no lists."""
    if not (lists := _lists(overrides)):
        return read(overrides)
    written, sweep = read({key: raw for key, raw in overrides.items() if key not in lists}), read(overrides)
    program, ranges = sweep.experiment, written.search.ranges if written.search else {}
    assert isinstance(program, WandbProgram)

    def is_axis(key: str) -> bool:
        values = [point[key] for point in [program.constants, *written.points] if key in point]
        values += ranges[key].choices if key in ranges else ()
        return key in program.paths and not any(isinstance(value.raw, list) for value in values)

    axes = [sweep.points]
    for key in filter(is_axis, lists):
        axes += grid.with_axis([], key, lists[key])
        check_size(grid.size(axes) * (sweep.search.trials if sweep.search else 1), lists[key])
    others = {key: raw for key, raw in overrides.items() if not (key in lists and is_axis(key))}
    return replace(sweep, experiment=replace(program, overrides=others), points=grid.product(axes))


def _lists(overrides: Mapping[str, Any]) -> dict[str, Entry]:
    parsed = {key: _as_list(key, raw) for key, raw in overrides.items()}
    return {key: _Typed(Path(), 1, key, raw, UsageError) for key, raw in parsed.items() if raw is not None}


def _as_list(key: str, raw: Any) -> list[Any] | None:
    if not isinstance(raw, str) or isinstance(raw, Quoted) or not raw.startswith("["):
        return None
    try:
        parsed = parse_value(raw, key)
    except UsageError:
        return None  # Text such as "[INST] {}".
    return parsed if isinstance(parsed, list) else None
