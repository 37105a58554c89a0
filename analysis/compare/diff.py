"""Finds where two runs' configs and metrics differ, step by step and bit for bit."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from analysis.compare.examples import ExampleDifferences, compare_examples
from analysis.errors import AnalysisError
from analysis.formatting import format_number
from analysis.runs.code import mixes_code
from analysis.runs.config import differing_keys, format_value, versions
from analysis.runs.metric_names import is_timing_or_system
from analysis.runs.run import Curve, Run, last_step
from stepwell_common.text import count, listed, suggest


@dataclass(frozen=True)
class Divergence:
    """The first step at which a metric differs, the two values there, and its largest difference."""

    step: float
    a: float
    b: float
    largest: float

    def cells(self) -> list[str]:
        """Format the four numbers, with enough digits to tell the two values apart."""
        digits = next((n for n in (5, 9) if format_number(self.a, n) != format_number(self.b, n)), 17)
        values = (format_number(value, digits) for value in (self.a, self.b))
        return [f"{self.step:,.0f}", *values, format_number(self.largest, 2)]


@dataclass
class Comparison:
    """The differences between two runs. A metric is in `diverged` (earliest first) or in one list."""

    a: Run
    b: Run
    curves: tuple[dict[str, Curve], dict[str, Curve]]
    config: dict[str, tuple[Any, Any]]
    diverged: dict[str, Divergence] = field(default_factory=dict)
    identical: list[str] = field(default_factory=list)
    identical_where_shared: list[str] = field(default_factory=list)
    no_shared_step: list[str] = field(default_factory=list)
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    examples: ExampleDifferences | None = None
    examples_error: str | None = None

    @property
    def unknown_configs(self) -> list[str]:
        """The sides whose files hold no config. A run from a store has one, even if it is empty."""
        return [side for side, run in (("A", self.a), ("B", self.b)) if not (run.config or run.pipeline)]

    @property
    def config_note(self) -> str | None:
        """What to say in place of a table of differences."""
        if unknown := self.unknown_configs:
            whose = "neither run has one" if unknown[1:] else f"{unknown[0]} has none"
            return f"Whether the configs differ is unknown: {whose}."
        return None if self.config else "The configs are the same."

    @property
    def config_rows(self) -> list[list[str]]:
        return [[key, *map(format_value, values)] for key, values in self.config.items()]

    @property
    def divergence_rows(self) -> list[list[str]]:
        return [[name, *divergence.cells()] for name, divergence in self.diverged.items()]

    @property
    def other_metrics(self) -> dict[str, list[str]]:
        titled = {
            "Identical": self.identical,
            "Identical at the steps that both logged": self.identical_where_shared,
            "Never logged at the same step": self.no_shared_step,
            "Only in A": self.only_a,
            "Only in B": self.only_b,
        }
        return {title: names for title, names in titled.items() if names}

    @property
    def headline(self) -> str:
        if diverged := [name for name in self.diverged if not is_timing_or_system(name)]:
            step = self.diverged[diverged[0]].step
            first = [name for name in diverged if self.diverged[name].step == step]
            return f"The runs first diverge at step {step:,.0f}, in {listed(first, 3)}"
        same = [
            name for name in self.identical + self.identical_where_shared if not is_timing_or_system(name)
        ]
        if not same:
            return "The runs share no metric at any step" + (
                ", timing and memory aside" if self.diverged else ""
            )
        words = f"Identical in {count(len(same), 'shared metric')}"
        if not all(map(is_timing_or_system, self.identical_where_shared + self.no_shared_step)):
            words += ", at the steps that both logged"
        return words + ("; only timing and memory differ" if self.diverged else "")

    def as_dict(self) -> dict[str, Any]:
        lists = ("identical", "identical_where_shared", "no_shared_step", "only_a", "only_b")
        return {
            "a": {"id": self.a.id, "name": self.a.name, "state": self.a.known_state},
            "b": {"id": self.b.id, "name": self.b.name, "state": self.b.known_state},
            "config": {key: {"a": a, "b": b} for key, (a, b) in self.config.items()},
            "unknown_configs": [side.lower() for side in self.unknown_configs],
            "examples": self.examples and asdict(self.examples),
            "parted": {name: vars(divergence) for name, divergence in self.diverged.items()},
        } | {name: getattr(self, name) for name in lists}


def compare(a: Run, b: Run, examples_metric: str | None = None) -> Comparison:
    ours, theirs = _curves_and_results(a), _curves_and_results(b)
    found = Comparison(a, b, (ours, theirs), {})
    if not found.unknown_configs:
        found.config = _config_differences(a, b)
    try:
        found.examples = compare_examples(a, b, examples_metric)
    except AnalysisError as error:
        if examples_metric:
            raise
        found.examples_error = str(error)
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs:
            (found.only_a if name in ours else found.only_b).append(name)
            continue
        shared = pair_by_step(ours[name], theirs[name])
        if unequal := [
            (step, x, y) for step, x, y in shared if x != y and not (math.isnan(x) and math.isnan(y))
        ]:
            gaps = [abs(x - y) for _, x, y in unequal]
            found.diverged[name] = Divergence(
                *unequal[0], math.nan if any(map(math.isnan, gaps)) else max(gaps)
            )
        elif not shared:
            found.no_shared_step.append(name)
        elif set(ours[name].steps) == set(theirs[name].steps):
            found.identical.append(name)
        else:
            found.identical_where_shared.append(name)
    found.diverged = dict(
        sorted(found.diverged.items(), key=lambda item: (is_timing_or_system(item[0]), item[1].step))
    )
    return found


def _config_differences(a: Run, b: Run) -> dict[str, tuple[Any, Any]]:
    ours, theirs = ({step.get("function") for step in run.pipeline} for run in (a, b))
    same_code = ours and theirs and (ours <= theirs or theirs <= ours) and not mixes_code([a, b])
    configs = [run.config | versions(run, ["code"] if same_code else []) for run in (a, b)]
    return {key: (configs[0].get(key), configs[1].get(key)) for key in differing_keys(configs)}


def _curves_and_results(run: Run) -> dict[str, Curve]:
    """Get a run's curves. A value that is only in the summary counts as logged at the last step."""
    curves = run.curves()
    end = last_step(curves) or 0
    results = {name: Curve([end], [value], [math.nan]) for name, value in run.final.items()}
    return {name: curve for name, curve in results.items() if not name.endswith("global_step")} | curves


def pair_by_step(a: Curve, b: Curve) -> list[tuple[float, float, float]]:
    """List (step, a's value, b's value) for the steps that both curves have."""
    ours, theirs = (dict(zip(curve.steps, curve.values, strict=True)) for curve in (a, b))
    return [(step, value, theirs[step]) for step, value in ours.items() if step in theirs]


def pick_run(runs: Sequence[Run], name: str | None, source: str) -> Run:
    """Find the run with this name or id, or the only run if `name` is None."""

    def having(key: str) -> list[Run]:
        named = [run for run in runs if getattr(run, key) == name]
        return named or [
            run for run in runs if any(it[key] == name for it in run.metadata.get("also_evaluated_as", []))
        ]

    matching = list(runs) if name is None else having("id") or having("name")
    matching = [run for run in matching if run.state != "stale"] or matching
    if name and len({run.training for run in matching}) == 1 and matching[0].training:
        # These evaluate one training in different ways. As for a step, a name means the latest.
        return max(matching, key=lambda run: (run.finished, str(run.metadata.get("created_at"))))
    if len(matching) == 1:
        return matching[0]
    if name is None:
        example = f"{source}:{runs[0].name}"
        raise AnalysisError(
            f"{source} holds {len(runs)} runs. Name one, as in {example}, or give its folder."
        )
    if matching:
        ids = listed(run.id for run in matching)
        raise AnalysisError(
            f"{len(matching)} runs of {source} are called {name!r}. Give one's id instead: {ids}."
        )
    raise AnalysisError(f"{source} has no run called {name!r}. {suggest(name, (run.name for run in runs))}")
