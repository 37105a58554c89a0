"""One launch: a graph, a store and warm workers, through which one or more rounds of targets are run."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import psutil

from executor import provenance, secrets
from executor.arguments import plain
from executor.backends import Backend
from executor.backends.local import LocalBackend
from executor.display import open_display
from executor.driver import Driver
from executor.errors import UsageError
from executor.graph import Graph
from executor.interrupts import Interrupted, Interrupts
from executor.jobs import Job, Pause
from executor.launches import Launch, Member, record_launch
from executor.plan import Plan, make_plan, matching
from executor.rows import Display, Row
from executor.runs import publish_runs
from executor.scheduler import Canaries, Machine, Scheduler, State, Task
from executor.settings import Settings
from executor.shipping import make_bundle, pack_call
from executor.store.ledger import Commit, Head, Ledger
from executor.store.outputs import Output
from executor.store.records import Claim, new_id
from executor.worker.devices import available_cpus

_PUBLISH_SECONDS = 60


class Session:
    """With `canary`, one step of each function and kind of hardware must advance before the rest start."""

    def __init__(
        self, graph: Graph, settings: Settings, force: Sequence[str] = (), canary: bool = False
    ) -> None:
        self.graph, self.settings = graph, settings
        self.ledger = Ledger.open(settings.store)
        self.rows: dict[str, Row] = {}
        self.halted: str | None = None
        self.members: list[Member] = []
        self._canaries = Canaries() if canary else None
        forced = matching(graph, force)
        heads = self.ledger.heads(forced)
        self._replacing = {hash: heads.get(hash, Head()).attempt for hash in forced}
        self._member_of: dict[str, Member] = {}
        self._last_plan: tuple[Sequence[str], Plan] | None = None
        self._backend: Backend | None = None
        self._published = time.monotonic()
        self._runs_outdated = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._backend:
            self._backend.close()
        if self._runs_outdated and kind in (None, Interrupted):
            publish_runs(self.ledger, self.members)

    def plan(self, targets: Sequence[str]) -> Plan:
        """Find out what is finished, and bring the rows up to date. Writes nothing."""
        plan = make_plan(self.graph, targets, self.ledger, self._replacing)
        self._replacing, self._last_plan = plan.replacing, (targets, plan)
        for hash in self.graph.upstream(targets):
            row = self.rows.setdefault(hash, Row(self.graph.nodes[hash]))
            row.attempts = plan.heads.get(hash, Head()).attempt
            if commit := plan.commits.get(hash):
                row.output = Output(self.ledger, hash, commit, row.node.name)
                row.state = State.DONE if row.state is State.DONE else State.CACHED
            elif row.state not in (State.FAILED, State.SKIPPED):
                row.state, row.output, row.why = State.PLANNED, None, row.why or plan.why[hash]
        return plan

    def announce(self, name: str, members: Iterable[Member]) -> None:
        """Tell the store about this launch, so that its steps can be found by name and its runs reported."""
        self._check_secrets()
        self.members = [member.scrubbed(self._secrets) for member in members]
        self._member_of = {hash: member for member in reversed(self.members) for hash in member.steps}
        if any(row.state is State.PLANNED for row in self.rows.values()):
            self.ledger.prepare()
        steps = {hash: [row.node.name, row.node.function] for hash, row in self.rows.items()}
        self._runs_outdated |= record_launch(self.ledger, Launch(name, steps, self.members))

    def execute(self, targets: Sequence[str], pauses: Mapping[str, Pause] | None = None) -> None:
        """Run whatever `targets` need. A step in `pauses` stops early, and its dependents wait."""
        must_plan = True
        while must_plan and not self.halted:
            is_fresh = self._last_plan and self._last_plan[0] == targets
            plan = self._last_plan[1] if self._last_plan and is_fresh else self.plan(targets)
            self._last_plan = None
            tasks = self._tasks(plan)
            must_plan = bool(tasks) and self._drive(plan, tasks, pauses or {})

    def _tasks(self, plan: Plan) -> list[Task]:
        tasks: dict[str, Task] = {}
        for hash in plan.why:
            row = self.rows[hash]
            how, waits_for = row.node.step.how, tuple(other for other in row.node.inputs if other in plan.why)
            if row.state is State.PLANNED and not all(other in tasks for other in waits_for):
                row.state = State.SKIPPED  # An input failed in an earlier round.
            if row.state is State.PLANNED:
                siblings = (row.node.function, how.resources.accelerators) if self._canaries else None
                tasks[hash] = Task(hash, waits_for, how.resources, how.retries, siblings)
        return list(tasks.values())

    def _drive(self, plan: Plan, tasks: list[Task], pauses: Mapping[str, Pause]) -> bool:
        slots = self.settings.workers or available_cpus()
        machine = Machine(slots, max(slots, available_cpus()), psutil.virtual_memory().total)
        scheduler = Scheduler(tasks, machine, self._canaries)
        self._backend = self._backend or LocalBackend(make_bundle(self.graph), most_idle=slots)
        self._runs_outdated = True

        def make_job(hash: str, attempt: int, inputs: dict[str, Commit], oom_retries: int) -> Job:
            node = self.graph.nodes[hash]
            claim, call = self._claim(hash, attempt, inputs), pack_call(self.graph, node)
            return Job(
                claim,
                call,
                inputs,
                node.sources,
                node.step.how,
                self.settings,
                True,
                oom_retries,
                pauses.get(hash),
            )

        display: Display = open_display([self.rows[task.hash] for task in tasks])
        driver = Driver(plan, scheduler, self.rows, self.ledger, self._backend, display, make_job)
        try:
            with Interrupts() as interrupts:
                while driver.step():
                    if interrupts.received:
                        driver.stop()
                    self._publish_now_and_then()
        finally:
            display.close()
            for row in self.rows.values():
                row.state = State.PLANNED if row.state in (State.RUNNING, State.ELSEWHERE) else row.state
        if interrupts.received:
            raise Interrupted(interrupts.received)
        self.halted = scheduler.halted
        return driver.must_replan

    def _claim(self, hash: str, attempt: int, inputs: dict[str, Commit]) -> Claim:
        node, member = self.graph.nodes[hash], self._member_of.get(hash)
        details = {
            "config": member.config if member else None,
            "arguments": plain(node.step.arguments),
            "resources": plain(node.step.how.resources),
            "sources": {source.location: source.pinned for source in node.sources},
        }
        return Claim(
            hash,
            attempt,
            new_id(),
            node.name,
            node.function,
            {other: commit.id for other, commit in inputs.items()},
            self.settings.lease_seconds,
            identity=secrets.scrub(node.identity, self._secrets),
            provenance=self._provenance | secrets.scrub(details, self._secrets),
        )

    @cached_property
    def _provenance(self) -> dict[str, Any]:
        return secrets.scrub(provenance.of_launch(), self._secrets)

    @cached_property
    def _secrets(self) -> list[str]:
        declared = {name for step in self.graph.hashes for name in step.how.secrets}
        return secrets.declared_values(declared) + secrets.apparent_values()

    def _check_secrets(self) -> None:
        for row in self.rows.values():
            for name in row.node.step.how.secrets if row.state is State.PLANNED else ():
                if name not in os.environ:
                    raise UsageError(
                        f"{row.node.name} needs the secret {name}. Set that environment variable."
                    )

    def _publish_now_and_then(self) -> None:
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            running = {hash for hash, row in self.rows.items() if row.state is State.RUNNING}
            publish_runs(
                self.ledger, [member for member in self.members if running.intersection(member.steps)]
            )
            self._published = time.monotonic()
