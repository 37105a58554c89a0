"""Runs a sweep: successive halving, the survivors, further search trials, and the winner's steps.

A dry run follows the same path, as far as the store already has results.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from analysis.errors import AnalysisError
from analysis.ranking import GroupScore, rank
from executor.api.session import Member, Pause, Session, State, summaries
from stepwell.sweep.halving import RungResult, SuccessiveHalving
from stepwell.sweep.members import Group, Members, required_steps
from stepwell.sweep.search import Sampler
from stepwell.sweep.spec import Point, Sweep

_FINISHED = (State.CACHED, State.DONE)


class _Stop(Exception):
    """The canaries have failed, or a dry run has reached work that is not done."""


class _Restart(Exception):
    """A needed output was damaged, so the steps and decisions that depend on it must be redone."""


class SweepDriver:
    """Runs a sweep. Its first members are built on construction, so that a session can open on them."""

    def __init__(self, sweep: Sweep, only: Sequence[str] = ()) -> None:
        self.sweep, self.members = sweep, Members(sweep)
        self.rounds: list[RungResult] = []
        self.ranking: list[GroupScore[Group]] = []
        self.winner: Group | None = None
        self.selection_error: Exception | None = None  # Such as a mistyped metric, found after steps ran.
        self._sampler = Sampler(sweep.search) if sweep.search else None
        self._trials = self._sampler.ask() if self._sampler else [{}]
        self._finals: dict[str, dict[str, Any]] = {}
        self.members.add([point for trial in self._trials for point in self._points(trial)], only)

    @property
    def pruned(self) -> dict[Group, tuple[RungResult, GroupScore[Group]]]:
        return {score.key: (each, score) for each in self.rounds for score in each.pruned}

    def run(
        self,
        session: Session,
        dry_run: bool,
        on_round: Callable[[RungResult], None] = lambda _: None,
        on_registered: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_registered = on_registered
        self._session, self._dry_run, self._on_round = session, dry_run, on_round
        try:
            with contextlib.suppress(_Stop):
                self._run_all()
        finally:
            self._mark_what_will_not_run()

    def is_finished(self, member: Member) -> bool:
        return all(self._session.steps[hash].state in _FINISHED for hash in required_steps([member]))

    def _points(self, trial: Point) -> list[Point]:
        return [trial | point for point in self.sweep.points]

    def _run_all(self) -> None:
        self._halving = self.sweep.halving and SuccessiveHalving(
            self.sweep.halving, self._session, self._execute
        )
        self._finals.clear()
        self.ranking = []
        try:
            self._run_members()
            while self._trials and self._add_next_trials():
                self._run_members()
            if self.winner:
                self._execute([hash for member in self.winner.members for hash in member.optional], {})
        except _Restart:
            self._run_all()

    def _run_members(self) -> None:
        self.rounds, self.winner = [], None
        if self.sweep.halving and len(self.members.groups) > 1:
            self._session.watched = self.sweep.halving.rule.goal.metric
        self._session.plan_all()
        if not self._dry_run:
            self._session.register(self.sweep.name, self.members.unique)
            self._on_registered()
        for each in self._halving.rounds(self.members.groups) if self._halving else ():
            self.rounds.append(each)
            self._on_round(each)
        self._execute(required_steps(self._survivors()), {})
        if self.sweep.selection:
            self._rank()

    def _survivors(self) -> list[Member]:
        pruned = self.pruned
        ids = {member.id for group in self.members.groups if group not in pruned for member in group.members}
        return [member for member in self.members.unique if member.id in ids]

    def _execute(self, targets: Sequence[str], pauses: Mapping[str, Pause]) -> None:
        # The files of other steps matter only if a step that runs will read them.
        targets = self.members.graph.sinks(targets)
        if targets and self._session.plan(targets).damaged:
            raise _Restart
        if self._dry_run and any(self._session.steps[hash].state not in _FINISHED for hash in targets):
            raise _Stop
        if targets and not self._dry_run:
            self._session.execute(targets, pauses)
        if self._session.halted:
            raise _Stop

    def _rank(self) -> None:
        assert self.sweep.selection
        rule = self.sweep.selection.rule
        # `winner_only` steps must not affect the ranking.
        unread = {
            member.id: Member(member.name, member.config, required_steps([member]))
            for member in self.members.unique
            if member.id not in self._finals and self.is_finished(member)
        }
        self._finals |= zip(unread, summaries(self._session, unread.values()), strict=True)
        finals = [
            (g, self._finals[m.id]) for g in self.members.groups for m in g.members if m.id in self._finals
        ]
        incomplete = {g for g in self.members.groups if any(m.id not in self._finals for m in g.members)}
        self.ranking = rank(finals, rule, incomplete)
        self.winner = next(
            (each.key for each in self.ranking if each.signed_mean(rule.goal) is not None), None
        )
        try:
            if finals:
                rule.check(name for _, final in finals for name in final if not name.startswith("_"))
        except AnalysisError as error:
            self.selection_error = self.sweep.selection.where.error(
                f"{error} Finished steps will not run again."
            )
            self.ranking, self.winner = [], None
            raise _Stop from None

    def _add_next_trials(self) -> bool:
        search, selection = self.sweep.search, self.sweep.selection
        if not (self._sampler and search and search.is_adaptive and selection):
            return False
        goal, pruned = selection.rule.goal, self.pruned
        # Leave out pruned groups even if someone else finished them, so that the search is reproducible.
        scores = {
            frozenset(member.id for member in each.key.members): score
            for each in self.ranking
            if each.key not in pruned and each.runs == len(each.key.members)
            if (score := each.signed_mean(goal)) is not None
        }
        if search.target is not None:
            target = search.target if goal.maximize else -search.target
            if any(score >= target for score in scores.values()):
                return False

        def best(trial: Point) -> float | None:
            groups = (
                frozenset(m.id for m in self.members.group_of(point).members) for point in self._points(trial)
            )
            return max((scores[group] for group in groups if group in scores), default=None)

        self._sampler.tell(list(map(best, self._trials)))
        self._trials = self._sampler.ask()
        self.members.add([point for trial in self._trials for point in self._points(trial)])
        return bool(self._trials)

    def _mark_what_will_not_run(self) -> None:
        survivors, steps = self._survivors(), self._session.steps
        wanted = set(required_steps(survivors))
        wanted.update(
            hash for m in (self.winner.members if self.winner else survivors) for hash in m.optional
        )
        why = {
            hash: f"pruned at {result.rung}"
            for group, (result, _) in self.pruned.items()
            for member in group.members
            for hash in member.steps
        }
        for hash, node in self.members.graph.nodes.items():
            if hash not in steps or steps[hash].state not in (State.PLANNED, State.PAUSED):
                continue
            if any(steps[other].state in (State.FAILED, State.SKIPPED) for other in node.inputs):
                steps.set_state(hash, State.SKIPPED)
            elif hash not in wanted:
                steps.set_state(hash, State.PRUNED)
                steps.set_reason(hash, why.get(hash, "only the winner runs it"))
