"""Where a launch learns why its steps run, and is stopped if an edit alone would redo much work."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from executor.config.settings import HANDED_OVER, Settings
from executor.driver.reruns.plan_request import LastLaunch, PlanRequest, what_to_run
from executor.driver.reruns.prompt import Answer, ask, by_reason
from executor.errors import UsageError
from executor.explain import reasons, redone
from executor.identity.graph import Graph
from executor.plan.planner import NEW, Plan, matching
from executor.plan.state import State, StepState
from executor.store.holds import Hold
from executor.store.launches import Launch, Member, record_launch
from executor.store.ledger import Ledger
from executor.tracking.runs import publish_runs
from stepwell_common import secrets
from stepwell_common.text import count

if TYPE_CHECKING:  # A launch with nothing to explain does not even import these.
    from executor.explain.differences import Difference
    from executor.explain.keep import KeepPlan
    from executor.explain.matching import VersionMatcher

type Replan = Callable[[], None]


class RerunGuard:
    """A session calls `explain` for each plan, then `admits`, `give_reasons`, `before_running`, `close`."""

    def __init__(
        self, graph: Graph, ledger: Ledger, settings: Settings, rows: Mapping[str, StepState], answer: Answer
    ) -> None:
        self._graph, self._ledger, self._settings, self._rows = graph, ledger, settings, rows
        self._answer, self._errand = answer, PlanRequest.given()
        self._plan = Plan({})
        self._differences: dict[str, Difference] = {}
        self._redone: dict[str, str] = {}
        self._facts: dict[str, dict[str, Any]] = {}  # For an errand's report.
        self._seconds: dict[str, float] = {}  # Of the work that an edit has cost, over all rounds.
        self._recorded: set[str] = set()
        self._has_spoken = False

    @property
    def is_only_keeping(self) -> bool:
        return bool(self._errand and self._errand.keep)

    def explain(self, plan: Plan, hashes: Sequence[str]) -> dict[str, str]:
        """Better reasons than "new" for those of `hashes` that have an earlier version."""
        self._plan = plan
        found = self._look_for([hash for hash in hashes if plan.why[hash] == NEW])
        return {hash: difference.reason for hash, difference in found.items()}

    def keepable(self) -> set[str]:
        """The steps that would be finished if the user chose to keep."""
        reusable = self._offer(for_keeping=False).reusable
        return {hash for hash, work in reusable.items() if work.old.state == "done"}

    def admits(self, name: str, members: list[Member], replan: Replan) -> bool:
        """Whether the launch may announce itself. It raises if the user has not agreed to redo work."""
        if self._errand:
            self._do(self._errand, name, members, replan)
            return False
        if not self._answer.keep:
            self._seek_consent()
        if self._answer.keep and (kept := self._keep(replan).reusable):
            print(f"Kept {count(len(kept), 'step')}.", flush=True)
        return True

    def give_reasons(self) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            self._remember(was_stopped=False)
            if any(row.node.hash in self._differences for row in self._planned()):
                lines = by_reason((row.node.name, row.why or NEW) for row in self._planned())
                print(f"Why steps run:\n{lines}", flush=True)

    def before_running(self) -> None:
        if self._errand:
            sys.exit(0)
        fresh = [row for row in self._planned() if row.node.hash not in self._recorded]
        self._recorded.update(row.node.hash for row in fresh)
        reasons.record(self._ledger, {row.node.hash: self._reason(row) for row in fresh}, self._redone)
        self._redone = {}

    def close(self) -> None:
        """An errand reports last of all, when a sweep has pruned what it will not run."""
        if self._errand and self._facts:
            rows = self._rows.items()
            self._errand.tell([self._described(row) | self._facts.get(hash, {}) for hash, row in rows])

    def _seek_consent(self) -> None:
        reusable = self._offer(for_keeping=False).reusable if self._differences else {}
        self._seconds |= {hash: work.seconds for hash, work in reusable.items()}
        seconds = sum(self._seconds.values())
        is_agreed = self._answer.yes or HANDED_OVER in os.environ  # Whoever handed it over was asked.
        if reusable and seconds > self._settings.ask_seconds and not is_agreed:
            self._remember(was_stopped=True)
            steps = [(work.node.name, work.difference.reason) for work in reusable.values()]
            given = ask(steps, seconds, self._answer.in_code, self._secrets)
            self._answer = Answer(given.yes, given.keep, self._answer.in_code)
            refused = self._offer(for_keeping=True).refused if given.keep else {}
            if unkept := [(work.node.name, refused[h]) for h, work in reusable.items() if h in refused]:
                raise UsageError(
                    f"Nothing was started, as `stepwell keep` would refuse:\n{by_reason(unkept)}"
                )
        if not self._answer.keep:
            for work in reusable.values():
                self._redone |= redone.marks(work.difference)

    def _offer(self, for_keeping: bool, named: set[str] | None = None) -> "KeepPlan":
        from executor.explain.keep import KeepPlan, KeepPlanner

        if for_keeping:  # A step that was started and stopped can still be kept.
            self._look_for([hash for hash in self._plan.why if hash in self._plan.heads])
        differences = {hash: each for hash, each in self._differences.items() if hash in self._plan.why}
        if not differences:
            return KeepPlan()
        barred = redone.superseded(self._ledger, differences, self._earlier.last_launched, for_keeping)
        if named:
            meant = set(self._graph.upstream(named))
            barred = {hash: reason for hash, reason in barred.items() if hash not in meant}
            unnamed = (hash for hash, each in differences.items() if each.own and hash not in meant)
            barred |= dict.fromkeys(unnamed, "its own code changed, and it was not named")
        return KeepPlanner(self._graph, self._ledger, self._plan, differences).decide(barred)

    def _keep(self, replan: Replan, named: set[str] | None = None) -> "KeepPlan":
        from executor.explain.keep import keep

        hold = Hold(self._ledger)
        offer = self._offer(for_keeping=True, named=named)
        if not offer.reusable:
            return offer
        for hash in keep(self._ledger, offer.reusable.values(), hold, self._secrets):
            del offer.reusable[hash]
            offer.refused[hash] = "another launch got to it, or to an input, first"
        for hash in offer.reusable:
            self._rows[hash].why = None
        replan()
        return offer

    def _do(self, errand: PlanRequest, name: str, members: list[Member], replan: Replan) -> None:
        named = matching(self._graph, errand.steps, flag="")
        for hash in self._rows:
            self._facts.setdefault(hash, {})["named"] = hash in named
        if errand.keep:
            offer = self._offer(True, named) if errand.dry_run else self._keep(replan, named)
            if offer.reusable and not errand.dry_run:
                self._publish(name, [each for each in members if offer.refused.keys().isdisjoint(each.steps)])
            for hash, facts in offer.as_json().items():
                self._facts[hash] |= facts

    def _publish(self, name: str, members: list[Member]) -> None:
        """Let what was kept be found by name, and reach reports, with no further launch."""
        members = [member.scrubbed(self._secrets) for member in members]
        in_a_run = {hash for member in members for hash in member.steps}
        nodes = (row.node for hash, row in self._rows.items() if row.attempts or hash in in_a_run)
        record_launch(self._ledger, Launch(name, {n.hash: [n.name, n.function] for n in nodes}, members))
        publish_runs(self._ledger, members)
        self._remember(was_stopped=False)

    def _described(self, row: StepState) -> dict[str, Any]:
        return {
            "name": row.node.name,
            "function": row.node.function,
            "hash": row.node.hash,
            "state": row.state,
            "inputs": row.node.inputs,
            "sources": [source.url for source in row.node.sources],
            "in_code": self._answer.in_code,
        } | (self._reason(row) if row.state is State.PLANNED else {"why": row.why} if row.why else {})

    def _reason(self, row: StepState) -> dict[str, Any]:
        if (difference := self._differences.get(row.node.hash)) is None:
            return {"why": row.why}
        return {"why": row.why, "earlier": difference.earlier.hash, "changes": difference.details}

    def _look_for(self, hashes: list[str]) -> "dict[str, Difference]":
        found = self._earlier.nearest(hashes) if hashes and self._has_a_past else {}
        self._differences |= found
        return found

    def _planned(self) -> list[StepState]:
        return [row for row in self._rows.values() if row.state is State.PLANNED]

    def _remember(self, was_stopped: bool) -> None:
        if not self._answer.in_code:
            LastLaunch(what_to_run(sys.orig_argv[1:]), self._settings.store, was_stopped).remember(
                self._secrets
            )
        elif was_stopped:
            LastLaunch.forget()

    @cached_property
    def _has_a_past(self) -> bool:
        return self._ledger.exists()

    @cached_property
    def _secrets(self) -> list[str]:
        declared = {name for step in self._graph.hashes for name in step.how.secrets}
        return secrets.declared_values(declared) + secrets.apparent_values()

    @cached_property
    def _earlier(self) -> "VersionMatcher":
        from executor.explain.matching import VersionMatcher

        return VersionMatcher(self._graph, self._ledger, self._secrets)
