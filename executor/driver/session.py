"""One launch: a graph, a store and warm workers, through which one or more rounds of targets are run."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

from executor.backends import Site, open_site
from executor.config.settings import Settings
from executor.driver import background
from executor.driver.budget.report import CostReport
from executor.driver.budget.spend import SpendTracker
from executor.driver.dispatch import Dispatch, check_secrets
from executor.driver.display.progress import open_display
from executor.driver.display.summary import steps_as_json
from executor.driver.interrupts import Interrupted, Interrupts
from executor.driver.loop import Driver
from executor.driver.reruns.guard import RerunGuard
from executor.driver.reruns.prompt import Answer
from executor.identity.graph import Graph
from executor.plan.planner import Plan, make_plan, matching
from executor.plan.quoter import Quoter
from executor.plan.state import State, StepState
from executor.schedule.capacity import Task
from executor.schedule.scheduler import Canaries, Scheduler
from executor.store import space
from executor.store.drivers import EVERYTHING, DriverRegistration
from executor.store.holds import Hold
from executor.store.launches import Launch, Member, record_launch
from executor.store.ledger import Head, Ledger
from executor.store.outputs import Output
from executor.tracking.runs import publish_runs
from executor.tracking.tracker import Tracker
from executor.worker.jobs import Pause

_PUBLISH_SECONDS = 60


class Session:
    """Call `plan`, then `announce`, then `execute` once for each round.

    With `canary`, one step of each function and kind of hardware must advance before the rest start.
    `forecast` is what a budget is held against, where that is not simply all that is planned.
    """

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        force: Sequence[str] = (),
        canary: bool = False,
        answer: Answer | None = None,
        forecast: Callable[[], CostReport] | None = None,
    ) -> None:
        self.graph, self.settings = graph, settings
        self.ledger = Ledger.open(settings.store)
        self._hold = Hold(self.ledger)
        self.rows: dict[str, StepState] = {}
        self.halted: str | None = None
        self._guard = RerunGuard(graph, self.ledger, settings, self.rows, answer or Answer())
        self.is_paused = False  # It was halted by its budget.
        self.quoter = Quoter(graph, settings, self.ledger, self.rows)
        self.meter = SpendTracker(self.quoter, self.rows)
        self._forecast = forecast or (lambda: CostReport(self.quoter, self.rows))
        self._must_quote = settings.budget is not None
        self._site: Site = open_site(settings, graph, self.ledger, self.rows, self.quoter)
        self._canaries = Canaries() if canary else None
        forced = matching(graph, force)
        heads = self.ledger.heads(forced)
        self._replacing = {hash: heads.get(hash, Head()).attempt for hash in forced}
        self._dispatch = Dispatch(graph, settings, [])
        self._retired: set[tuple[str, int]] = set()
        self._tracker: Tracker | None = None
        self._presence: DriverRegistration | None = None
        self._unused_plan: tuple[Sequence[str], Plan] | None = None
        self._published = time.monotonic()
        self._runs_outdated = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._guard.close()
        self._site.close()
        self.meter.close()
        if self._presence:
            self._presence.leave()
        self._hold.release()
        if self._runs_outdated and kind in (None, Interrupted):
            self._publish(self.members)
        if self._tracker:
            self._tracker.close()

    @property
    def members(self) -> list[Member]:
        return self._dispatch.members

    def plan(self, targets: Sequence[str], check_files: bool = True) -> Plan:
        """Find out what is finished and where the rest would run, and update the rows. Writes nothing."""
        check_files &= not self._guard.is_only_keeping
        plan = make_plan(self.graph, targets, self.ledger, self._replacing, check_files)
        self._replacing, self._unused_plan = plan.replacing, (targets, plan) if check_files else None
        self.quoter.replacing = plan.replacing
        unseen = [hash for hash in plan.why if hash not in self.rows]
        plan.why |= self._guard.explain(plan, unseen)
        for hash in (hash for hash in self.graph.nodes if hash in plan.commits or hash in plan.why):
            row = self.rows.setdefault(hash, StepState(self.graph.nodes[hash]))
            row.attempts = plan.heads.get(hash, Head()).attempt
            if commit := plan.commits.get(hash):
                row.output = Output(self.ledger, hash, commit, row.node.name)
                row.state = State.DONE if row.state is State.DONE else State.CACHED
            elif row.state not in (State.FAILED, State.SKIPPED):
                row.state, row.output, row.why = State.PLANNED, None, row.why or plan.why[hash]
        if unseen:
            self._site.preview([self.rows[hash] for hash in unseen])
        return plan

    def survey(self) -> None:
        """Plan the whole graph, before it is known which steps will run and so which files they need."""
        self.plan(list(self.graph.nodes), check_files=False)

    def announce(self, name: str, members: Iterable[Member]) -> None:
        """Tell the store about this launch, so that its steps can be found by name and its runs reported."""
        members = list(members)
        with self._damage_set_aside():
            if not self._guard.admits(name, members, self.survey):
                return
        self._guard.give_reasons()
        if self._must_quote:  # Only now, since whatever has just been kept is free.
            self._must_quote = False
            self._forecast().accept()
        planned = [row.node for row in self.rows.values() if row.state is State.PLANNED]
        for node in planned:
            check_secrets(node)
        self.quoter.check(self.rows[node.hash] for node in planned)
        if planned:
            self.ledger.prepare()
            self._site.prepare()
        self._dispatch = Dispatch(self.graph, self.settings, members)
        steps = {hash: [row.node.name, row.node.function] for hash, row in self.rows.items()}
        self._runs_outdated |= record_launch(self.ledger, Launch(name, steps, self.members))
        if planned and not self._presence:
            self._take_up(name)
        if self._presence:
            sources = (source.url for row in self.rows.values() for source in row.node.sources)
            if not self._hold.take(self._presence.id, name, self.rows, sources):
                self.survey()  # gc has been at work since the plan was made.
        self._tracker = self._tracker or Tracker.if_wanted(self.settings)
        if self._tracker:
            groups = {hash: member.group for member in self.members for hash in member.steps}
            self._tracker.follow((hash, row.node.name, groups.get(hash)) for hash, row in self.rows.items())

    def execute(self, targets: Sequence[str], pauses: Mapping[str, Pause] | None = None) -> None:
        """Run whatever `targets` need. A step in `pauses` stops early, and its dependents wait."""
        self._dispatch.pauses = pauses or {}
        must_plan = True
        while must_plan and not self.halted:
            planned_for, plan = self._unused_plan or ((), None)
            plan = plan if plan and planned_for == targets else self.plan(targets)
            self._unused_plan = None
            tasks = self._tasks(plan)
            must_plan = bool(tasks) and not self.meter.is_exhausted and self._drive(plan, tasks)
            if self.meter.is_exhausted:  # That matters only if it has kept something from running.
                self.is_paused = any(self.rows[task.hash].state is State.PLANNED for task in tasks)
                self.halted = self.meter.pause_message() if self.is_paused else None

    @contextlib.contextmanager
    def _damage_set_aside(self) -> Iterator[None]:
        """Plan as if the damaged inputs were whole that nothing will read if earlier results are kept."""
        targets, plan = self._unused_plan or ((), Plan({}))
        needed = aside = plan.damaged.difference(targets)
        while needed:
            self._replacing = {hash: n for hash, n in plan.replacing.items() if hash not in aside}
            to_run, kept = self.plan(targets, check_files=False).why, self._guard.keepable()
            read = {other for hash in to_run if hash not in kept for other in self.graph.nodes[hash].inputs}
            needed = aside & read if kept else aside
            aside = aside - needed
        try:
            yield
        finally:
            if plan.damaged:
                self.plan(targets)

    def _take_up(self, name: str) -> None:
        """Become this launch's driver, in the background if that is wanted, unless a cluster is to be."""
        if background.is_wanted() and self.settings.coordinator:
            where = self._site.hand_over(self._dispatch.secret_names)
            background.hand_over(name, self.ledger.files, where, self._as_json())
        self._presence = DriverRegistration(self.ledger, name)
        self._presence.refresh(dict)
        background.launched(name, self.ledger.files, self._presence.id, self._as_json)

    def _tasks(self, plan: Plan) -> list[Task]:
        tasks: dict[str, Task] = {}
        for hash in plan.why:
            row = self.rows[hash]
            how, waits_for = row.node.step.how, tuple(other for other in row.node.inputs if other in plan.why)
            if row.state is State.PLANNED and not all(other in tasks for other in waits_for):
                row.state = State.SKIPPED  # An input failed in an earlier round.
            if row.state is State.PLANNED:
                siblings = (row.node.program, how.resources.accelerators) if self._canaries else None
                tasks[hash] = Task(hash, waits_for, how.resources, how.retries, siblings)
        return list(tasks.values())

    def _drive(self, plan: Plan, tasks: list[Task]) -> bool:
        """Returns whether the plan was overtaken, and must be made again."""
        self._guard.before_running()
        self._runs_outdated = True
        self._retire_replaced()
        self._dispatch.settings = self._site.prepare()
        scheduler = Scheduler(tasks, self._site.capacity(), self._canaries)
        display = open_display([self.rows[task.hash] for task in tasks])
        backend = self.meter.around(self._site.backend())
        driver = Driver(plan, scheduler, self.rows, self.ledger, backend, display, self._dispatch.job)
        try:
            with Interrupts() as interrupts:
                while driver.start_ready():
                    driver.listen()
                    self._keep_in_touch(driver, interrupts)
                    if interrupts.received:
                        driver.stop()
                    elif self.meter.is_exhausted:
                        driver.stop("The budget is spent. Steps that are running may checkpoint first.")
        finally:
            display.close()
            for row in self.rows.values():
                row.state = State.PLANNED if row.state in (State.RUNNING, State.ELSEWHERE) else row.state
        if interrupts.received:
            raise Interrupted(interrupts.received)
        self.halted = scheduler.halted
        return driver.must_replan

    def _retire_replaced(self) -> None:
        """Put what is forced out on record at once, so that it stays out if this launch is cut short."""
        fresh = [item for item in self._replacing.items() if item[1] and item not in self._retired]
        self.ledger.files.each(lambda item: self.ledger.retire(*item), fresh)
        self._retired.update(fresh)

    def _keep_in_touch(self, driver: Driver, interrupts: Interrupts) -> None:
        if self._presence and (driver.heard_of_a_stop() or self._presence.refresh(driver.waiting)):
            cancelled = self._presence.cancelled()
            driver.cancel(cancelled)
            if EVERYTHING in cancelled:
                interrupts.received = interrupts.received or signal.SIGTERM
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            running = {hash for hash, row in self.rows.items() if row.state is State.RUNNING}
            self._publish([member for member in self.members if running.intersection(member.steps)])

    def _publish(self, members: list[Member]) -> None:
        with space.unless_full():  # Runs are derived: the next report writes them.
            publish_runs(self.ledger, members)
        self._published = time.monotonic()

    def _as_json(self) -> dict[str, object]:
        return {"steps": steps_as_json(self.rows.values(), self.ledger.files)}
