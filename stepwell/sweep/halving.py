"""Successive halving: all groups train up to a rung, and the best of them continue to the next.

A member is scored on the first value of the metric at or after the rung, which is read from the store.
That value is the same whether the member paused there a moment ago, ran past it last week or has finished,
so a driver that is killed and replaced reaches the same decisions, and starts nothing for it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from analysis.ranking import GroupScore, rank
from executor.api.session import History, Member, Pause, Plan, Session, State, histories
from stepwell.sweep.members import Group, required_steps
from stepwell.sweep.spec import HalvingSpec, Rung

type Metrics = dict[str, Any]
type Execute = Callable[[Sequence[str], Mapping[str, Pause]], None]


@dataclass(frozen=True)
class RungResult:
    """The groups that were kept and pruned at a rung, best first, and those that had no score."""

    rung: Rung
    kept: list[GroupScore[Group]]
    pruned: list[GroupScore[Group]]
    unscored: list[Group]


class SuccessiveHalving:
    def __init__(self, halving: HalvingSpec, session: Session, execute: Execute) -> None:
        self._halving, self._session, self._execute = halving, session, execute
        self._metric = halving.rule.goal.metric
        self._metrics: dict[tuple[str, Rung], Metrics] = {}

    def rounds(self, groups: list[Group]) -> Iterator[RungResult]:
        # A step that groups share cannot tell them apart, and so is never paused.
        users = Counter(hash for group in groups for hash in required_steps(group.members))
        own = {hash for hash, count in users.items() if count == 1}
        for rung in self._halving.rungs:
            if len(groups) < 2:
                return
            self._run_to(rung, [member for group in groups for member in group.members], own)
            metrics = {
                group: [self._member_metrics(member, rung) for member in group.members] for group in groups
            }
            unscored = [group for group in groups if not all(metrics[group])]
            scored = [(group, each) for group in groups if all(metrics[group]) for each in metrics[group]]
            scores = rank(scored, self._halving.rule)
            num_kept = self._halving.num_kept(len(scores))
            yield RungResult(rung, scores[:num_kept], scores[num_kept:], unscored)
            kept = {score.key for score in scores[:num_kept]}
            groups = [group for group in groups if group in kept]

    def _member_metrics(self, member: Member, rung: Rung) -> Metrics:
        """Get a member's metrics at a rung: empty if it has none, and NaN if it failed before."""
        failed = any(self._session.steps[hash].state is State.FAILED for hash in member.steps)
        return self._metrics.get((member.id, rung)) or ({self._metric: math.nan} if failed else {})

    def _run_to(self, rung: Rung, members: list[Member], own: set[str]) -> None:
        """Run members up to a rung, one layer at a time: if the scored step ends, later ones must wait."""
        started: set[str] = set()
        while members := [member for member in members if (member.id, rung) not in self._metrics]:
            plan, layer = self._session.plan(required_steps(members), check_files=False), []
            for member in members:
                steps = [hash for hash in required_steps([member]) if hash in own]
                if metrics := self._read(steps, rung, plan):
                    self._metrics[member.id, rung] = metrics
                else:
                    layer += [
                        hash for hash in steps if hash not in started and self._is_next(hash, plan, own)
                    ]
            if not layer:
                return
            started.update(layer)
            self._execute(layer, dict.fromkeys(layer, rung.pause(self._metric)))

    def _is_next(self, hash: str, plan: Plan, own: set[str]) -> bool:
        step = self._session.steps[hash]
        waits = any(other in own and other not in plan.commits for other in step.node.inputs)
        return step.state is State.PLANNED and not waits

    def _read(self, steps: list[str], rung: Rung, plan: Plan) -> Metrics | None:
        """Read the metrics at a rung from the first of `steps` that logs the metric as a curve."""
        for hash in steps:
            logged = map(_Attempt, histories(self._session, plan, hash))
            attempts = [each for each in logged if each.has_curve(self._metric)]
            if attempts:
                return next(filter(None, (each.metrics_at(self._metric, rung) for each in attempts)), None)
        return None


@dataclass(frozen=True)
class _Attempt:
    history: History

    def has_curve(self, metric: str) -> bool:
        """Whether it logged `metric` over time. A lone value, such as a baseline's score, does not count."""
        is_training = self.history.progress or not self.history.finished
        return len(self._curve(metric)) >= (1 if is_training else 2)

    def metrics_at(self, metric: str, rung: Rung) -> Metrics | None:
        """Get each metric's latest value at the rung. A run that ended before it gives its final values."""
        curve, finished = self._curve(metric), self.history.finished
        if rung.fraction and not (self.history.progress or finished):
            return None  # Its total number of steps is unknown.
        total = self.history.progress[1] if self.history.progress else curve[-1]["_step"]
        if rung.iteration:
            reached = curve[rung.iteration - 1 :]
        else:
            reached = [row for row in curve if row["_step"] >= rung.pause(metric).target(total)]
        if not (reached or finished):
            return None
        scored = reached[0] if reached else curve[-1]
        earlier = (row for row in self.history.rows if row["_step"] <= scored["_step"])
        return {name: value for row in [*earlier, scored] for name, value in row.items()}

    def _curve(self, metric: str) -> list[dict[str, Any]]:
        return [row for row in self.history.rows if isinstance(row.get(metric), int | float)]
