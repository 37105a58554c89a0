"""Comparing a launch's steps with their earlier versions, and keeping the work of those."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from executor.explain import redone
from executor.identity.graph import Graph
from executor.plan.planner import NEW, Plan
from executor.plan.state import StepState
from executor.plan.variants import ReadsChecker
from executor.store.holds import Hold
from executor.store.ledger import Ledger

if TYPE_CHECKING:  # A launch with nothing to explain does not even import these.
    from executor.explain.differences import Difference
    from executor.explain.keep import KeepPlan
    from executor.explain.matching import VersionMatcher


class Explainer:
    """Knows how each step that has to run differs from its nearest earlier version."""

    def __init__(self, graph: Graph, ledger: Ledger, checker: ReadsChecker) -> None:
        self.differences: dict[str, Difference] = {}
        self._graph, self._ledger, self._checker, self._plan = graph, ledger, checker, Plan({})

    def explain(self, plan: Plan, hashes: Sequence[str]) -> dict[str, str]:
        """Take in a new plan. Returns better reasons than "new" for those of `hashes` that have one."""
        self._plan = plan
        found = self._compare([hash for hash in hashes if plan.why[hash] == NEW])
        return {hash: difference.reason for hash, difference in found.items()}

    def earlier(self, hash: str) -> str | None:
        """The hash of a step's nearest earlier version, if it has one."""
        return self.differences[hash].earlier.hash if hash in self.differences else None

    def reason(self, step: StepState) -> dict[str, Any]:
        """Why a step runs, as the store and `--json` give it."""
        if (difference := self.differences.get(step.node.hash)) is None:
            return {"why": step.why}
        return {"why": step.why, "earlier": difference.earlier.hash, "changes": difference.details}

    def keepable(self, for_keeping: bool, named: set[str] | None = None) -> "KeepPlan":
        """Decide which earlier work can be kept. With `named`, only those steps' own edits are accepted."""
        from executor.explain.keep import KeepPlan, KeepPlanner

        if for_keeping:  # A step that was started and stopped can still be kept.
            self._compare([hash for hash in self._plan.why if hash in self._plan.heads])
        differences = {hash: each for hash, each in self.differences.items() if hash in self._plan.why}
        if not differences:
            return KeepPlan()
        barred = redone.superseded(self._ledger, differences, self._earlier.last_launched, for_keeping)
        if named:
            meant = set(self._graph.upstream(named))
            barred = {hash: reason for hash, reason in barred.items() if hash not in meant}
            unnamed = (hash for hash, each in differences.items() if each.own and hash not in meant)
            barred |= dict.fromkeys(unnamed, "its own code changed, and it was not named")
        return KeepPlanner(self._graph, self._ledger, self._plan, self._checker, differences).decide(barred)

    def keep(self, named: set[str] | None = None) -> "KeepPlan":
        """Commit the keepable work under its new hashes. Returns what was kept, and what was refused."""
        from executor.explain.keep import keep

        hold = Hold(self._ledger)
        keep_plan = self.keepable(for_keeping=True, named=named)
        if keep_plan.reusable:
            for hash in keep(self._ledger, keep_plan.reusable.values(), hold):
                del keep_plan.reusable[hash]
                keep_plan.refused[hash] = "another launch got to it, or to an input, first"
        return keep_plan

    def _compare(self, hashes: list[str]) -> "dict[str, Difference]":
        found = self._earlier.nearest(hashes) if hashes and self._has_a_past else {}
        self.differences |= found
        return found

    @cached_property
    def _has_a_past(self) -> bool:
        return self._ledger.exists()

    @cached_property
    def _earlier(self) -> "VersionMatcher":
        from executor.explain.matching import VersionMatcher

        return VersionMatcher(self._graph, self._ledger)
