"""Reads a matrix file. docs/sweeps.md describes the format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from analysis.ranking import RULE_OPTIONS, Rule
from executor.api.config import plain
from stepwell.sweep.names import value_at
from stepwell.sweep.readers import distributions, grid
from stepwell.sweep.readers.command_line import axes_in
from stepwell.sweep.readers.experiment import load_experiment
from stepwell.sweep.spec import (
    Experiment,
    HalvingSpec,
    Point,
    Range,
    Rung,
    SearchSpec,
    Selection,
    Sweep,
    check_size,
)
from stepwell_common.yaml_file import Entry, required

_KEYS = (
    *("experiment", "name", "description", "base", "matrix", "zip", "exclude", "include"),
    *("select", "halving", "search", "canary"),
)
_RANGE_KEYS = ("min", "max", "log", "step")


def read_matrix(top: Entry, overrides: Mapping[str, Any]) -> Sweep:
    fields = top.fields(_KEYS)

    def items(key: str) -> list[Entry]:
        return fields[key].items() if key in fields else []

    source = required(fields, "experiment", top, "path/to/experiment.py:build")
    base = fields["base"].fields() if "base" in fields else {}
    axes = grid.read_axes(fields.get("matrix"), fields.get("zip"))
    included = [entry.fields() for entry in items("include")]
    check_size(grid.size(axes) * bool(axes) + len(included), fields.get("matrix") or fields.get("zip") or top)
    selection = _selection(fields["select"]) if "select" in fields else None
    halving = _halving(fields["halving"], selection) if "halving" in fields else None

    experiment = load_experiment(source, base, overrides)
    # Overrides must not change what is excluded, nor make an exclude an error.
    as_written = replace(experiment, overrides={})
    points = grid.apply_excludes(grid.product(axes), items("exclude"), base, as_written)
    points = (points if axes or not included else []) + included
    if points and (typed := axes_in(overrides, experiment, points[0])):
        experiment = replace(experiment, overrides={k: raw for k, raw in overrides.items() if k not in typed})
        has_grid, own = bool(axes or not included), list[grid.Axis]()
        for key, entry in typed.items():
            axes, own = grid.with_axis(axes, key, entry), grid.with_axis(own, key, entry)
            check_size(grid.size(axes) * has_grid + grid.size(own) * len(included), entry)
        points = grid.apply_excludes(grid.product(axes), items("exclude"), base, as_written, strict=False)
        points = points * has_grid + [point | values for point in included for values in grid.product(own)]
    if not points:
        raise fields["exclude"].error("every member is excluded. Remove an exclude.")
    return Sweep(
        top.file,
        experiment,
        points,
        template=fields.get("name"),
        selection=selection,
        halving=halving,
        search=_search(fields["search"], points, experiment, selection) if "search" in fields else None,
        canary="canary" not in fields or fields["canary"].boolean(),
    )


def _selection(entry: Entry) -> Selection:
    own_keys = ("mean_over", "winner_only")
    fields, rule = entry.fields([*RULE_OPTIONS, *own_keys]), Rule.from_yaml(entry, own_keys)
    mean_over = fields["mean_over"].texts() if "mean_over" in fields else None
    winner_only = tuple(fields["winner_only"].items()) if "winner_only" in fields else ()
    return Selection(fields.get("mean_over", entry), rule, mean_over, winner_only)


def _halving(entry: Entry, selection: Selection | None) -> HalvingSpec | None:
    if not entry.is_mapping and not entry.boolean():
        return None
    if selection is None:
        raise entry.error("halving needs a metric to rank by. Add `select: {maximize: METRIC}`.")
    fields = entry.fields(["at", "keep", *RULE_OPTIONS]) if entry.is_mapping else {}
    halving = HalvingSpec(
        Rule.from_yaml(entry, ["at", "keep"]) if fields.keys() & RULE_OPTIONS else selection.rule
    )
    if "keep" in fields:
        if not 0 < (keep := fields["keep"].number()) < 1:
            raise fields["keep"].error("keep is the share of the groups to keep. Write it like 1/3 or 0.5.")
        halving = replace(halving, keep=keep)
    return replace(halving, rungs=_rungs(fields["at"])) if "at" in fields else halving


def _rungs(entry: Entry) -> tuple[Rung, ...]:
    points = sorted({item.number() for item in entry.items()})
    if points and all(0 < point < 1 for point in points):
        return tuple(Rung(fraction=point) for point in points)
    if points and all(item.text().isdigit() for item in entry.items()) and points[0] >= 1:
        return tuple(Rung(step=int(point)) for point in points)
    raise entry.error("at takes either shares of the work, as in [25%, 50%], or steps, as in [100, 300].")


def _search(
    entry: Entry, points: list[Point], experiment: Experiment, selection: Selection | None
) -> SearchSpec:
    fields = entry.fields(["method", "trials", "ranges", "seed", "batch", "target"])
    bayesian = required(fields, "method", entry, "random").choice("random", "bayes") == "bayes"
    trials = required(fields, "trials", entry, "20")
    check_size(trials.integer() * len(points), trials)
    ranges = required(fields, "ranges", entry, "{lr: {min: 1e-6, max: 1e-4, log: true}}").fields()
    if not ranges:
        raise fields["ranges"].error("ranges is empty. Name a key to search over.")
    for key, where in ranges.items():
        if any(key in point for point in points):
            raise where.error(f"{key} is both searched and set by the matrix. Remove one.")
    lowest = {key: _lowest(where) for key, where in ranges.items()}
    config = plain(experiment.configure(points[0] | lowest))
    search = SearchSpec(
        {key: _range(where, isinstance(value_at(config, key), int)) for key, where in ranges.items()},
        bayesian,
        trials.integer(),
        seed=fields["seed"].integer(minimum=0) if "seed" in fields else SearchSpec.seed,
        batch=fields["batch"].integer() if "batch" in fields else SearchSpec.batch,
        target=fields["target"].number() if "target" in fields else None,
    )
    if search.is_adaptive and selection is None:
        raise entry.error("this search needs a metric to rank by. Add `select: {maximize: METRIC}`.")
    return search


def _lowest(entry: Entry) -> Entry:
    if entry.is_mapping:
        return required(entry.fields(_RANGE_KEYS), "min", entry, "0")
    if not entry.items():
        raise entry.error(f"{entry.key} has no range. Give a list of choices, or {{min: ..., max: ...}}.")
    return entry.items()[0]


def _range(entry: Entry, integer: bool) -> Range:
    """Read a search range. `integer` comes from the field's type, so `{min: 0, max: 1}` can be floats."""
    if not entry.is_mapping:
        return Range(entry, choices=tuple(entry.items()))
    fields = entry.fields(_RANGE_KEYS)
    log = "log" in fields and fields["log"].boolean()
    low, high = distributions.bounds(entry, fields, positive=log)
    step = distributions.positive(fields["step"]) if "step" in fields else 1 if integer else None
    if log or step is None:
        quantile = distributions.log_uniform(low, high) if log else distributions.uniform(low, high)
        return Range(entry, quantile=distributions.quantize(quantile, step, low, high))
    return Range(entry, quantile=distributions.discrete_uniform(low, high, step))
