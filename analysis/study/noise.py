"""Measures one group's lead over another, and how large a lead chance alone could give.

Noise has two parts, each half of a 95% interval, which add in quadrature. Seeds: Student's t on the spread of
the runs' final values. Sampling: how much the lead would move on another validation set of the same size.
With per-example values the groups are compared example by example, so what both find hard cancels. Without
them their sampling errors are treated as independent, which errs towards "undecided".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

from analysis.errors import AnalysisError
from analysis.ranking import Goal, Rule, nearly_equal
from analysis.runs.examples import read_examples
from analysis.runs.metric_names import is_accuracy
from analysis.study.groups import Group
from analysis.study.students_t import ALPHA, t_critical

if TYPE_CHECKING:
    from analysis.study.pairing import GroupExamples

# The second test of a lead, for a rival that diverged, may add this share to the first's false winners.
_DIVERGED_SHARE_OF_ALPHA = 0.02


@dataclass(frozen=True)
class Lead:
    """A lead on the metric that put one group before another, and its noise, where that is known."""

    metric: str
    size: float
    runs: tuple[int, int]
    alpha: float = ALPHA
    by_tie_break: bool = False
    seeds: float | None = None
    seed_dof: int = 0
    sampling: float | None = None
    examples: float | None = None
    paired: bool = False
    # Seeds differ partly in which examples they get right. That share of `seeds`² shrinks with more data too.
    seed_share_from_examples: float = 0

    @property
    def noise(self) -> float | None:
        known = [part for part in (self.seeds, self.sampling) if part is not None]
        return math.hypot(*known) if known else None

    @property
    def within_noise(self) -> bool | None:
        """Whether the lead is insignificant. None if the noise is unknown."""
        return None if self.noise is None else self.size <= self.noise

    def noise_with(self, runs: int = 0, data: float = 1) -> float:
        """Predict the noise with at least this many runs in each group, and `data` times the examples."""
        seeds, share = self.seeds or 0, self.seed_share_from_examples
        if seeds and runs > min(self.runs):
            more = [max(runs, now) for now in self.runs]
            dof = self.seed_dof + sum(more) - sum(self.runs)
            seeds *= t_critical(dof, self.alpha) / t_critical(self.seed_dof, self.alpha)
            seeds *= math.sqrt(sum(1 / n for n in more) / sum(1 / n for n in self.runs))
        return math.hypot(seeds * math.sqrt(1 - share + share / data), (self.sampling or 0) / math.sqrt(data))


class _Spread(NamedTuple):
    """The spread between seeds within some groups: the sum of squares, and its degrees of freedom."""

    squares: float = 0
    dof: int = 0

    def plus(self, groups: Sequence[Group], metric: str) -> "_Spread":
        squares, total = self
        for group in groups:
            if (stdev := group.score.stdev(metric)) is not None:
                dof = len(group.score.values[metric]) - 1
                # A product overflows to infinity, where a power would raise.
                squares, total = squares + dof * stdev * stdev, total + dof
        return _Spread(squares, total)

    @property
    def pooled(self) -> tuple[float, int]:
        """The pooled variance, and its degrees of freedom."""
        return self.squares / self.dof if self.dof else 0, self.dof


class Leads:
    """Measures the leads of `first`, in rank order. A group of one run borrows the spread of `groups`."""

    def __init__(self, first: Group, groups: Sequence[Group], rule: Rule) -> None:
        self.why_unpaired = ""  # Said only where some run has per-example values.
        self._first, self._rule = first, rule
        self._pooled = {goal.metric: _Spread().plus(groups, goal.metric).pooled for goal in rule.goals}
        self._own: dict[str, GroupExamples | None] = {}
        self._ids: dict[str, set[frozenset[frozenset[str]]]] = {}  # By metric: each group's sets of examples.
        # Of the groups measured so far, less those that diverged.
        self._steady = {goal.metric: _Spread().plus([first], goal.metric) for goal in rule.goals}

    @property
    def different_examples(self) -> bool:
        return any(len(found) > 1 for found in self._ids.values())

    def over(self, rival: Group) -> Lead:
        pair = self._first, rival
        goal = next((goal for goal in self._rule.goals if _gap(*pair, goal)), self._rule.goal)
        metric, alpha = goal.metric, ALPHA / self._first.picked_from
        runs = len(self._first.score.values[metric]), len(rival.score.values[metric])
        variance, dof = _Spread().plus(pair, metric).pooled if min(runs) > 1 else self._pooled[metric]
        lead = Lead(metric, _gap(*pair, goal), runs, alpha, goal != self._rule.goal, seed_dof=dof)
        if dof:
            lead = replace(
                lead, seeds=t_critical(dof, alpha) * math.sqrt(variance * sum(1 / n for n in runs))
            )
        if diverged := self._over_diverged(lead, rival, goal):
            lead = diverged
        else:
            self._steady = {name: spread.plus([rival], name) for name, spread in self._steady.items()}
        return self._paired(lead, rival) or _unpaired(lead, pair)

    def _over_diverged(self, lead: Lead, rival: Group, goal: Goal) -> Lead | None:
        """Go by the better groups' spread if even the rival's best run is far behind by that.

        Otherwise losses of 7 and 90 would spread so widely as to be within noise of 0.2.
        """
        variance, dof = self._steady[goal.metric].pooled
        if not (lead.size and lead.within_noise and variance):
            return None
        error = math.sqrt(variance * sum(1 / n for n in lead.runs))
        ours, theirs = self._first.score.metrics[goal.metric], rival.score.values[goal.metric]
        gap = ours - max(theirs) if goal.maximize else min(theirs) - ours
        if gap <= t_critical(dof, lead.alpha * _DIVERGED_SHARE_OF_ALPHA) * error:
            return None
        return replace(lead, seeds=t_critical(dof, lead.alpha) * error, seed_dof=dof)

    def _paired(self, lead: Lead, rival: Group) -> Lead | None:
        if lead.metric not in self._own:
            self._own[lead.metric] = self._examples(self._first, lead.metric)
        ours, theirs = self._own[lead.metric], self._examples(rival, lead.metric)
        if ours is None or theirs is None:
            if (ours or theirs) and not self.why_unpaired:
                lacking = rival if ours else self._first
                self.why_unpaired = f"{lacking.label} has no per-example values."
            return None
        if ours.ids != theirs.ids or len(ours.ids) < 2:
            return None
        variance, from_runs = ours.variance_of_difference(theirs)
        t = t_critical(len(ours.ids) - 1, lead.alpha)
        # The seeds' spread has `from_runs` in it already. The total is never less than the paired error.
        seeds = (lead.seeds or 0) * (lead.seeds or 0)
        counted = min(t**2 * min(from_runs, variance), seeds)
        share = min(1, t_critical(lead.seed_dof, lead.alpha) ** 2 * from_runs / seeds) if seeds else 0
        sampling = math.sqrt(t**2 * variance - counted)
        return replace(
            lead, sampling=sampling, examples=len(ours.ids), paired=True, seed_share_from_examples=share
        )

    def _examples(self, group: Group, metric: str) -> "GroupExamples | None":
        runs = [run for run in group.finished if metric in run.final]
        try:
            found = [examples for run in runs if (examples := read_examples(run, metric))]
        except AnalysisError as error:
            self.why_unpaired = str(error)
            return None
        if not found:
            return None
        if len(found) < len(runs):
            self.why_unpaired = f"Some runs of {group.label} have no per-example values."
            return None
        sets = frozenset(frozenset(examples.values) for examples in found)
        self._ids.setdefault(metric, set()).add(sets)
        if len(sets) > 1:  # As in cross-validation. Groups that have the same folds can still be ranked.
            self.why_unpaired = f"The runs of {group.label} were not all scored on the same examples."
            return None
        from analysis.study.pairing import GroupExamples  # Here, so that other rankings need no NumPy.

        return GroupExamples.of(found)


def _gap(first: Group, rival: Group, goal: Goal) -> float:
    a, b = first.score.signed_mean(goal), rival.score.signed_mean(goal)
    return 0 if a is None or b is None or nearly_equal(a, b) else abs(a - b)


def _unpaired(lead: Lead, pair: tuple[Group, Group]) -> Lead:
    errors = [error for group in pair if (error := standard_error(group, lead.metric)) is not None]
    if not errors:
        return lead
    sampling = NormalDist().inv_cdf(1 - lead.alpha / 2) * math.hypot(errors[0], errors[-1])
    return replace(lead, sampling=sampling, examples=_sample_size(pair[0], lead.metric))


def _sample_size(group: Group, metric: str) -> float | None:
    size = group.score.metrics.get(f"{metric.rpartition('/')[0]}/pairs", 0)
    return size if 0 < size < math.inf else None


def standard_error(group: Group, metric: str) -> float | None:
    means = group.score.metrics
    if is_accuracy(metric) and (size := _sample_size(group, metric)) and 0 <= means.get(metric, -1) <= 1:
        # Agresti and Coull's form: the plain one calls 30 right out of 30 exact.
        share = (means[metric] * size + 2) / (size + 4)
        return math.sqrt(share * (1 - share) / (size + 4))
    error = means.get(f"{metric}_stderr", math.nan)
    return error if math.isfinite(error) else None
