"""Ranks groups of runs by the mean of a final metric, for sweeps, `rank` and reports.

    rule = Rule.of(maximize="eval/val/dpo_accuracy", then_minimize="eval/val/loss")
    best = rank([(1e-5, final_of_seed_0), (1e-5, final_of_seed_2), (2e-5, ...)], rule)[0].key

A metric's mean is over the group's runs that have it. One non-finite value makes the mean
non-finite, since a setting that diverges on one seed in two has not won. Such groups come after all
others, and groups with no value at all come last. Groups that the rule cannot separate keep their order.
Likewise a setting that failed on one seed has not won, however well the others did: it comes after the
complete groups that have a finite mean.
"""

import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from analysis.errors import AnalysisError
from stepwell_common.numbers import to_float
from stepwell_common.text import suggest
from stepwell_common.yaml_file import Entry

# Metrics are often float32, where 25/30 and the mean of 24/30 and 26/30 differ in the eighth digit.
TIE_TOLERANCE = 1e-6
# The arguments of `Rule.of`, the keys in sweep and report files, and the flags of `rank` and `report`.
RULE_OPTIONS = ("maximize", "minimize", "then_maximize", "then_minimize")


@dataclass(frozen=True)
class Goal:
    metric: str
    maximize: bool

    def __str__(self) -> str:
        return f"{'highest' if self.maximize else 'lowest'} {self.metric}"


@dataclass(frozen=True)
class Rule:
    goal: Goal
    tie_break: Goal | None = None

    @classmethod
    def of(
        cls,
        maximize: str | None = None,
        minimize: str | None = None,
        then_maximize: str | None = None,
        then_minimize: str | None = None,
    ) -> "Rule":
        if (goal := _goal(maximize, minimize, "maximize or minimize")) is None:
            raise AnalysisError("Name the metric to rank by, with maximize or minimize.")
        return cls(goal, _goal(then_maximize, then_minimize, "then_maximize or then_minimize"))

    @classmethod
    def from_yaml(cls, entry: Entry, other_keys: Iterable[str] = ()) -> "Rule":
        """Read the rule from a mapping, which may also have `other_keys`."""
        fields = entry.fields([*RULE_OPTIONS, *other_keys])
        options = {key: fields[key].text() for key in RULE_OPTIONS if key in fields}
        try:
            return cls.of(**options)
        except AnalysisError as error:
            raise entry.error(f"{entry.key}: {error}") from None

    @property
    def goals(self) -> list[Goal]:
        return [self.goal, self.tie_break] if self.tie_break else [self.goal]

    def as_dict(self) -> dict[str, str]:
        """Return the arguments of `Rule.of` that give this rule."""
        return {
            prefix + ("maximize" if goal.maximize else "minimize"): goal.metric
            for prefix, goal in zip(("", "then_"), self.goals, strict=False)
        }

    def check(self, known: Iterable[str]) -> None:
        """Refuse a metric that is not among `known`, and suggest the nearest."""
        names = set(known)
        for goal in self.goals:
            if goal.metric not in names:
                raise AnalysisError(f"No run has the metric {goal.metric!r}. {suggest(goal.metric, names)}")

    def __str__(self) -> str:
        return ", then ".join(map(str, self.goals))


def _goal(maximize: str | None, minimize: str | None, choice: str) -> Goal | None:
    if maximize and minimize:
        raise AnalysisError(f"Give {choice}, not both.")
    metric = maximize or minimize
    return Goal(metric, maximize=bool(maximize)) if metric else None


@dataclass(frozen=True)
class GroupScore[Key]:
    """A group's number of runs, and each metric's final `values` and their mean (`metrics`)."""

    key: Key
    runs: int
    values: dict[str, list[float]]
    metrics: dict[str, float]

    def signed_mean(self, goal: Goal) -> float | None:
        """Return the mean, signed so that higher is better. None if it is missing or not finite."""
        value = self.metrics.get(goal.metric, math.nan)
        return (value if goal.maximize else -value) if math.isfinite(value) else None

    def stdev(self, metric: str) -> float | None:
        values = self.values.get(metric, [])
        if len(values) < 2 or not all(map(math.isfinite, values)):
            return None
        # From the lowest, so that equal values give exactly 0, and the order of the runs cannot matter.
        lowest = min(values)
        offsets = [value - lowest for value in sorted(values)]
        centre = mean(offsets)
        return math.hypot(*(offset - centre for offset in offsets)) / math.sqrt(len(values) - 1)


def rank[Key: Hashable](
    runs: Iterable[tuple[Key, Mapping[str, Any]]], rule: Rule, incomplete: Container[Key] = ()
) -> list[GroupScore[Key]]:
    """Rank groups, best first, given each run's group key and final metrics. Non-numbers are ignored.

    The groups in `incomplete` have a seed that did not finish.
    """
    groups: dict[Key, list[Mapping[str, Any]]] = {}
    for key, final in runs:
        groups.setdefault(key, []).append(final)
    ordered = _order([score_group(key, finals) for key, finals in groups.items()], rule.goals)
    return sorted(
        ordered, key=lambda each: 2 if each.signed_mean(rule.goal) is None else each.key in incomplete
    )


def score_group[Key](key: Key, finals: Sequence[Mapping[str, Any]]) -> GroupScore[Key]:
    values: dict[str, list[float]] = {}
    for final in finals:
        for name, value in final.items():
            if isinstance(value, int | float):
                values.setdefault(name, []).append(to_float(value))
    return GroupScore(key, len(finals), values, {name: mean(column) for name, column in values.items()})


def mean(values: Sequence[float]) -> float:
    try:
        return math.fsum(values) / len(values)  # exact, so the order of the runs cannot matter
    except (OverflowError, ValueError):
        return sum(values) / len(values)


def nearly_equal(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=TIE_TOLERANCE, abs_tol=1e-15)


def _order[Key](groups: list[GroupScore[Key]], goals: list[Goal]) -> list[GroupScore[Key]]:
    if not goals:
        return groups
    goal, *tie_breaks = goals
    scores = {i: score for i, group in enumerate(groups) if (score := group.signed_mean(goal)) is not None}
    ties: list[list[int]] = []
    for i in sorted(scores, key=lambda i: -scores[i]):
        # Compared with the tie's best member, so that a chain of near-equal means cannot grow without end.
        if ties and nearly_equal(scores[ties[-1][0]], scores[i]):
            ties[-1].append(i)
        else:
            ties.append([i])
    ordered = [group for tie in ties for group in _order([groups[i] for i in sorted(tie)], tie_breaks)]
    unscored = [group for i, group in enumerate(groups) if i not in scores]
    return ordered + sorted(unscored, key=lambda group: goal.metric not in group.metrics)
