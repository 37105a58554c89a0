"""A launch started by `stepwell why`, `keep` or `gc --keep`: it reports its plan, and runs nothing."""

import pkgutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from executor.driver.reruns.plan_request import PlanRequest
from executor.driver.session import Session
from executor.gc.versions import arguments_digest
from executor.plan.estimate_arguments import Arguments
from executor.plan.planner import Plan, matching
from executor.plan.state import State, StepState
from executor.schedule.capacity import Task
from executor.store.launches import Launch, Member, record_launch
from executor.tracking.publish import publish_runs
from stepwell_common import secrets


class InspectionSession(Session):
    """Goes as far as finished work takes it, and exits where it would first run a step."""

    def __init__(self, request: PlanRequest, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._request = request
        self._facts: dict[str, dict[str, Any]] = {}

    def __exit__(self, kind: object, *_: object) -> None:
        if self._facts:  # Last of all, when a sweep has pruned what it will not run.
            self._request.reply([self._describe(s) | self._facts.get(h, {}) for h, s in self.steps.items()])
        super().__exit__(kind)

    def plan(self, targets: Sequence[str], check_files: bool = True) -> Plan:
        return super().plan(targets, check_files and not self._request.keep)

    def register(self, name: str, members: Iterable[Member]) -> None:
        named = matching(self.graph, self._request.steps, flag="")
        for hash in self.steps:
            self._facts.setdefault(hash, {})["named"] = hash in named
        if self._request.inspector:
            self._inspect(named if self._request.steps else set(self.steps))
        if self._request.keep:
            dry_run = self._request.dry_run
            keep_plan = self._explainer.keepable(True, named) if dry_run else self._keep(named)
            if keep_plan.reusable and not dry_run:
                self._publish(
                    name, [each for each in members if keep_plan.refused.keys().isdisjoint(each.steps)]
                )
            for hash, facts in keep_plan.as_json().items():
                self._facts[hash] |= facts

    def _inspect(self, hashes: set[str]) -> None:
        assert self._request.inspector
        target, step_function, keywords = self._request.inspector
        for node in (self.graph.nodes[hash] for hash in self.steps if hash in hashes):
            if node.function == step_function and "details" not in self._facts[node.hash]:
                step = replace(node.step, arguments=Arguments(node.step, self.graph, self.steps))
                self._facts[node.hash]["details"] = pkgutil.resolve_name(target)(step, **keywords)

    def _drive(self, tasks: list[Task]) -> bool:
        sys.exit(0)

    def _publish(self, name: str, members: list[Member]) -> None:
        """Let what was kept be found by name, and reach reports, with no further launch."""
        members = [member.scrubbed() for member in members]
        in_a_run = {hash for member in members for hash in member.steps}
        nodes = (step.node for hash, step in self.steps.items() if step.attempts or hash in in_a_run)
        record_launch(self.ledger, Launch(name, {n.hash: [n.name, n.function] for n in nodes}, members))
        publish_runs(self.ledger, members)
        self._guard.save_command(was_stopped=False)

    def _describe(self, step: StepState) -> dict[str, Any]:
        is_planned = step.state is State.PLANNED
        return {
            "name": step.node.name,
            "function": step.node.function,
            "hash": step.node.hash,
            "state": step.state,
            "arguments": arguments_digest(secrets.scrub(step.node.identity)),
            "inputs": step.node.inputs,
            "sources": [source.url for source in step.node.sources],
            "in_code": self._guard.answer.in_code,
        } | (self._explainer.reason(step) if is_planned else {"why": step.why} if step.why else {})


def open_session(*args: Any, **kwargs: Any) -> Session:
    """Open the session for a launch: an ordinary one, unless a `stepwell` command has asked for its plan."""
    request = PlanRequest.from_environment()
    return InspectionSession(request, *args, **kwargs) if request else Session(*args, **kwargs)
