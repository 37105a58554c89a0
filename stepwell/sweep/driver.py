"""Runs a sweep: halve, finish those that are left, ask the search for more, rank, and reward the winner.

A dry run goes the same way, as far as the store already has the answers.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from analysis.errors import AnalysisError
from analysis.ranking import Standing, rank
from executor.driver.session import Session
from executor.plan.state import State
from executor.store.launches import Member
from executor.tracking.runs import RunReader
from executor.worker.jobs import Pause
from stepwell.sweep.halving import Halver, Round
from stepwell.sweep.roster import Group, Roster, needed
from stepwell.sweep.search import Searcher
from stepwell.sweep.spec import Cell, Sweep

_FINISHED = (State.CACHED, State.DONE)


class _CannotGoOn(Exception):
    """The canaries have failed, or a dry run has come to work that is not done."""


class _StartOver(Exception):
    """An output that is needed was damaged, so what was built on it, and judged by it, no longer counts."""


class Driver:
    """The roster has its first members as soon as this is made, so that a session can be opened on them."""

    def __init__(self, sweep: Sweep, only: Sequence[str] = ()) -> None:
        self.sweep, self.roster = sweep, Roster(sweep)
        self.rounds: list[Round] = []
        self.ranking: list[Standing[Group]] = []
        self.winner: Group | None = None
        self.problem: Exception | None = None  # Found only once steps have run, which are not lost for it.
        self._searcher = Searcher(sweep.search) if sweep.search else None
        self._points = self._searcher.ask() if self._searcher else [{}]
        self._finals: dict[str, dict[str, Any]] = {}
        self.roster.admit([cell for point in self._points for cell in self._cells(point)], only)

    @property
    def pruned(self) -> dict[Group, tuple[Round, Standing[Group]]]:
        return {standing.key: (each, standing) for each in self.rounds for standing in each.pruned}

    def run(
        self, session: Session, dry_run: bool, on_round: Callable[[Round], None] = lambda _: None
    ) -> None:
        self._session, self._dry_run, self._on_round = session, dry_run, on_round
        try:
            with contextlib.suppress(_CannotGoOn):
                self._run_all()
        finally:
            self._mark_what_will_not_run()

    def is_finished(self, member: Member) -> bool:
        return all(self._session.rows[hash].state in _FINISHED for hash in needed([member]))

    def _cells(self, point: Cell) -> list[Cell]:
        return [point | cell for cell in self.sweep.cells]

    def _run_all(self) -> None:
        self._halver = self.sweep.halving and Halver(self.sweep.halving, self._session, self._execute)
        self._finals.clear()
        self.ranking = []
        try:
            self._run_members()
            while self._points and self._admit_more():
                self._run_members()
            if self.winner:
                self._execute([hash for member in self.winner.members for hash in member.optional], {})
        except _StartOver:
            self._run_all()

    def _run_members(self) -> None:
        self.rounds, self.winner = [], None
        self._session.plan_all()
        if not self._dry_run:
            self._session.register(self.sweep.name, self.roster.distinct)
        for each in self._halver.rounds(self.roster.groups) if self._halver else ():
            self.rounds.append(each)
            self._on_round(each)
        self._execute(needed(self._living()), {})
        if self.sweep.selection:
            self._rank()

    def _living(self) -> list[Member]:
        pruned = self.pruned
        ids = {member.id for group in self.roster.groups if group not in pruned for member in group.members}
        return [member for member in self.roster.distinct if member.id in ids]

    def _execute(self, targets: Sequence[str], pauses: Mapping[str, Pause]) -> None:
        # The files of other steps matter only if a step that runs will read them.
        targets = self.roster.graph.sinks(targets)
        if targets and self._session.plan(targets).damaged:
            raise _StartOver
        if self._dry_run and any(self._session.rows[hash].state not in _FINISHED for hash in targets):
            raise _CannotGoOn
        if targets and not self._dry_run:
            self._session.execute(targets, pauses)
        if self._session.halted:
            raise _CannotGoOn

    def _rank(self) -> None:
        assert self.sweep.selection
        rule = self.sweep.selection.rule
        # What only a winner runs cannot count towards winning.
        unread = {
            member.id: Member(member.name, member.config, needed([member]))
            for member in self.roster.distinct
            if member.id not in self._finals and self.is_finished(member)
        }
        reader = RunReader(self._session.ledger, unread.values())
        self._finals |= {id: reader.summary(member, reader.history(member)) for id, member in unread.items()}
        finals = [
            (g, self._finals[m.id]) for g in self.roster.groups for m in g.members if m.id in self._finals
        ]
        incomplete = {g for g in self.roster.groups if any(m.id not in self._finals for m in g.members)}
        self.ranking = rank(finals, rule, incomplete)
        self.winner = next((each.key for each in self.ranking if each.score(rule.goal) is not None), None)
        try:
            if finals:
                rule.check(name for _, final in finals for name in final if not name.startswith("_"))
        except AnalysisError as error:
            self.problem = self.sweep.selection.where.error(f"{error} Finished steps will not run again.")
            self.ranking, self.winner = [], None
            raise _CannotGoOn from None

    def _admit_more(self) -> bool:
        search, selection = self.sweep.search, self.sweep.selection
        if not (self._searcher and search and search.adapts and selection):
            return False
        goal, pruned = selection.rule.goal, self.pruned
        # Not those that were pruned here and finished by someone else: that would depend on the day.
        scores = {
            frozenset(member.id for member in each.key.members): score
            for each in self.ranking
            if each.key not in pruned and each.runs == len(each.key.members)
            if (score := each.score(goal)) is not None
        }
        if search.target is not None:
            target = search.target if goal.maximize else -search.target
            if any(score >= target for score in scores.values()):
                return False

        def best(point: Cell) -> float | None:
            groups = (
                frozenset(m.id for m in self.roster.group_of(cell).members) for cell in self._cells(point)
            )
            return max((scores[group] for group in groups if group in scores), default=None)

        self._searcher.tell(list(map(best, self._points)))
        self._points = self._searcher.ask()
        self.roster.admit([cell for point in self._points for cell in self._cells(point)])
        return bool(self._points)

    def _mark_what_will_not_run(self) -> None:
        living, rows = self._living(), self._session.rows
        wanted = set(needed(living))
        wanted.update(hash for m in (self.winner.members if self.winner else living) for hash in m.optional)
        why = {
            hash: f"pruned at {verdict.rung}"
            for group, (verdict, _) in self.pruned.items()
            for member in group.members
            for hash in member.steps
        }
        for hash, node in self.roster.graph.nodes.items():
            if hash not in rows or rows[hash].state not in (State.PLANNED, State.PAUSED):
                continue
            if any(rows[other].state in (State.FAILED, State.SKIPPED) for other in node.inputs):
                rows.set_state(hash, State.SKIPPED)
            elif hash not in wanted:
                rows.set_state(hash, State.PRUNED)
                rows.set_reason(hash, why.get(hash, "only the winner runs it"))
