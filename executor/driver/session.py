"""One launch: a graph, a store and warm workers, through which one or more rounds of targets are run."""

import contextlib
import dataclasses
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

from executor.backends import Site
from executor.backends.sites import open_site
from executor.config.settings import Settings
from executor.driver import background
from executor.driver.budget.report import CostReport
from executor.driver.budget.spend import SpendTracker
from executor.driver.dispatch import Dispatch, check_secrets, secret_names
from executor.driver.display.progress import open_display
from executor.driver.display.summary import steps_as_json
from executor.driver.interrupts import Interrupted, Interrupts
from executor.driver.loop import Driver
from executor.driver.registration import Registration
from executor.driver.reruns.explainer import Explainer
from executor.driver.reruns.guard import RerunGuard
from executor.driver.reruns.prompt import RerunChoice
from executor.explain import upgrades
from executor.hardware.places import Place
from executor.identity.graph import Graph
from executor.plan.cutoff import EarlyCutoff
from executor.plan.head_start import HeadStarts
from executor.plan.planner import Plan, make_plan, matching
from executor.plan.quoter import Quoter
from executor.plan.state import State, StepTable
from executor.plan.variants import ReadsChecker, promote
from executor.schedule.capacity import Task
from executor.schedule.scheduler import Canaries, Scheduler
from executor.store.drivers import EVERYTHING
from executor.store.launches import Member
from executor.store.ledger import Commit, Head, Ledger
from executor.worker.jobs import Job, Pause
from stepwell_common.text import count

if TYPE_CHECKING:
    from executor.explain.keep import KeepPlan


class Session:
    """Plans and runs one launch. Call `plan`, then `register`, then `execute` once for each round.

    With `canary`, one step of each function and kind of hardware must advance before the rest start.
    `forecast` is what a budget is held against, where that is not simply all that is planned.
    """

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        force: Sequence[str] = (),
        canary: bool = False,
        answer: RerunChoice | None = None,
        forecast: Callable[[], CostReport] | None = None,
    ) -> None:
        self.graph, self.settings, self.ledger = graph, settings, Ledger.open(settings.store)
        self.steps = StepTable(graph, self.ledger)
        self.halted: str | None = None
        self.is_paused = False  # It was halted by its budget.
        self.watched: str | None = None  # The metric that a sweep halves on. Set it before planning.
        self.quoter = Quoter(graph, settings, self.ledger, self.steps)
        self.spend = SpendTracker(self.quoter, self.steps, self.ledger.files)
        self._registration = Registration(self.ledger, settings, self.steps)
        self.checker = ReadsChecker(self.ledger, settings.untracked)
        self._explainer = Explainer(graph, self.ledger, self.checker)
        self._head_starts = HeadStarts(graph, self.ledger, self.steps, self.checker, self._explainer.earlier)
        self._guard = RerunGuard(self._explainer, settings, answer or RerunChoice())
        self._forecast = forecast or (lambda: CostReport(self.quoter, self.steps))
        self._site: Site = open_site(settings, graph, self.ledger, self.steps, self.quoter)
        self._canaries = Canaries() if canary else None
        forced = matching(graph, force)
        heads = self.ledger.heads(forced)
        self._replacing = {hash: heads.get(hash, Head()).attempt for hash in forced}
        self._retired: set[tuple[str, int]] = set()
        self._dispatch = Dispatch(graph, settings, [])
        self._unused_plan: tuple[Sequence[str], Plan] | None = None
        self._is_registered = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._site.close()
        self.spend.close()
        self._registration.close(publish=kind in (None, Interrupted))

    def plan(self, targets: Sequence[str], check_files: bool = True) -> Plan:
        """Find out what is finished, and why and where the rest would run. Writes nothing to the store."""
        plan = make_plan(self.graph, targets, self.ledger, self._replacing, self.checker, check_files)
        self._replacing, self._unused_plan = plan.replacing, (targets, plan) if check_files else None
        self.quoter.replacing = plan.replacing
        unseen = [hash for hash in plan.why if hash not in self.steps]
        plan.why |= self._explainer.explain(plan, unseen)
        self._note_upgrades(plan)
        self.steps.apply(plan)
        self._note_head_starts(unseen)
        places = self._site.preview([self.steps[hash] for hash in unseen]) if unseen else ()
        for hash, (place, moved_bytes) in zip(unseen, places, strict=True):
            self.steps.set_place(hash, place, moved_bytes)
        return plan

    def plan_all(self) -> None:
        """Plan the whole graph, before it is known which steps will run and so which files they need."""
        self.plan(list(self.graph.nodes), check_files=False)

    def register(self, name: str, members: Iterable[Member]) -> None:
        """Check that the planned steps may run, and record the launch. A search calls it for each batch."""
        self._confirm_reruns()
        self._check()
        self._is_registered = True
        members = [member.scrubbed() for member in members]
        self._dispatch = Dispatch(self.graph, self.settings, members)
        self._registration.record(name, members)
        if self.steps.planned() and not self._registration.driver:
            self._become_driver(name)
        if not self._registration.hold(name):
            self.plan_all()
        self._registration.track()

    def execute(self, targets: Sequence[str], pauses: Mapping[str, Pause] | None = None) -> None:
        """Run whatever `targets` need. A step in `pauses` stops early, and its dependents wait."""
        self._dispatch.pauses = pauses or {}
        must_plan = True
        while must_plan and not self.halted:
            planned_for, plan = self._unused_plan or ((), None)
            plan = plan if plan and planned_for == targets else self.plan(targets)
            self._unused_plan = None
            self._promote()
            tasks = self._tasks(plan)
            must_plan = bool(tasks) and not self.spend.is_exhausted and self._drive(tasks)
            if self.spend.is_exhausted:  # That matters only if it has kept something from running.
                self.is_paused = any(self.steps[task.hash].state is State.PLANNED for task in tasks)
                self.halted = self.spend.pause_message() if self.is_paused else None

    def _note_upgrades(self, plan: Plan) -> None:
        found = {hash: commit for hash, commit in plan.commits.items() if hash not in self.steps}
        if notice := upgrades.notice(self.graph, self.ledger, found):
            print(notice, file=sys.stderr)

    def _confirm_reruns(self) -> None:
        with self._ignoring_unread_damage():
            self._guard.confirm()
            if self._guard.answer.keep and (kept := self._keep().reusable):
                print(f"Kept {count(len(kept), 'step')}.", flush=True)
        if not self._is_registered:
            self._guard.save_command(was_stopped=False)
            self._guard.print_reasons(self.steps.planned())

    def _keep(self, named: set[str] | None = None) -> "KeepPlan":
        keep_plan = self._explainer.keep(named)
        for hash in keep_plan.reusable:
            self.steps.set_reason(hash, None)
        if keep_plan.reusable or keep_plan.refused:
            self.plan_all()
        return keep_plan

    @contextlib.contextmanager
    def _ignoring_unread_damage(self) -> Iterator[None]:
        """Plan as if the damaged inputs were whole that nothing will read if earlier results are kept."""
        targets, plan = self._unused_plan or ((), Plan({}))
        needed = ignored = plan.damaged.difference(targets)
        while needed:
            self._replacing = {hash: n for hash, n in plan.replacing.items() if hash not in ignored}
            to_run = self.plan(targets, check_files=False).why
            reusable = self._explainer.keepable(for_keeping=False).reusable
            kept = {hash for hash, work in reusable.items() if work.old.state == "done"}
            read = {other for hash in to_run if hash not in kept for other in self.graph.nodes[hash].inputs}
            needed = ignored & read if kept else ignored
            ignored = ignored - needed
        try:
            yield
        finally:
            if plan.damaged:
                self.plan(targets)

    def _check(self) -> None:
        """Refuse a launch that is over its budget, lacks a secret, or cannot use its store or hardware."""
        if self.settings.budget is not None and not self._is_registered:
            self._forecast().accept()
        if planned := self.steps.planned():
            for step in planned:
                check_secrets(step.node)
            self.quoter.check(planned)
            self.ledger.prepare()
            if not self._is_registered:
                self._warn_of_retention()
            self._site.prepare()

    def _warn_of_retention(self) -> None:
        stores = {region.store for region in self.settings.regions.values()} or {self.settings.store}
        for warning in {self.ledger.home(store).retention_warning() for store in stores} - {None}:
            print(f"note: {warning}", file=sys.stderr)

    def _become_driver(self, name: str) -> None:
        """Drive the launch from here, in the background if that is wanted, or hand it to a cluster."""

        def document() -> dict[str, object]:
            return {"steps": steps_as_json(self.steps.values(), self.ledger.files)}

        if background.is_wanted() and self.settings.coordinator:
            where = self._site.start_coordinator(secret_names(self.graph))
            background.hand_over(name, self.ledger.files, where, document())
        background.launched(name, self.ledger.files, self._registration.become_driver(name), document)

    def _promote(self) -> None:
        """Have commands and reports show the variants that this launch uses."""
        commits = {hash: step.output.commit for hash, step in self.steps.items() if step.output}
        if self._is_registered and promote(self.ledger, {h: self.steps[h].head for h in commits}, commits):
            self._registration.runs_outdated = True

    def _tasks(self, plan: Plan) -> list[Task]:
        tasks: dict[str, Task] = {}
        for hash in (hash for hash in plan.why if self.steps[hash].state is State.PLANNED):
            node = self.steps[hash].node
            how, waits_for = node.step.how, tuple(other for other in node.inputs if other in plan.why)
            if all(other in tasks for other in waits_for):
                siblings = (node.program, how.resources.accelerators) if self._canaries else None
                tasks[hash] = Task(hash, waits_for, how.resources, how.retries, siblings)
            else:
                self.steps.set_state(hash, State.SKIPPED)  # An input failed in an earlier round.
        return list(tasks.values())

    def _note_head_starts(self, hashes: list[str]) -> None:
        """Say which steps will build on earlier work, and quote them for the rest."""
        hashes = [hash for hash in hashes if self.graph.nodes[hash].step.function.incidental]
        found = self.ledger.files.each(lambda hash: self._head_starts.find(hash, self._replacing), hashes)
        for hash, old in zip(hashes, found, strict=True):
            if old and self.watched and not self._head_starts.keeps_curve(hash, old, self.watched):
                why = f"it is planned to start over, since halving needs the curve of {self.watched}"
                self.steps.set_reason(hash, f"{self.steps[hash].why}; {why}")
            elif old:
                self.quoter.head_starts[hash] = self._head_starts.share(old)
                self.steps.set_reason(
                    hash, f"{self.steps[hash].why}; it takes over the work of {old.claim.hash[:12]}"
                )

    def _job(self, hash: str, attempt: int, inputs: dict[str, Commit], place: Place) -> Job:
        job = self._dispatch.job(hash, attempt, inputs, place)
        self._head_starts.note(hash)
        return dataclasses.replace(job, earlier=self._head_starts.find(hash, self._replacing))

    def _drive(self, tasks: list[Task]) -> bool:
        """Run `tasks`. Returns whether the plan was overtaken, and must be made again."""
        self._record_intent()
        self._dispatch.settings = self._site.prepare()
        scheduler = Scheduler(tasks, self.steps, self._site.capacity(), self._canaries)
        display = open_display(self.steps, list(scheduler.tasks))
        backend = self.spend.around(self._site.backend())
        self.checker.uploads = self._site.uploads()
        cutoff = EarlyCutoff(
            self.graph,
            self.ledger,
            self.steps,
            self.checker,
            self._explainer.earlier,
        )
        driver = Driver(
            self.steps,
            self._replacing,
            self.checker,
            cutoff,
            scheduler,
            self.ledger,
            backend,
            display,
            self._job,
        )
        try:
            with Interrupts() as interrupts:
                while driver.start_ready():
                    driver.poll()
                    cancelled = self._registration.refresh(driver.waiting, urgent=driver.saw_a_stop())
                    driver.cancel(cancelled)
                    if EVERYTHING in cancelled:
                        interrupts.received = interrupts.received or signal.SIGTERM
                    if interrupts.received:
                        driver.stop()
                    elif self.spend.is_exhausted:
                        driver.stop("The budget is spent. Steps that are running may checkpoint first.")
        finally:
            display.close()
            for hash in scheduler.tasks:
                if self.steps[hash].state in (State.RUNNING, State.ELSEWHERE):
                    self.steps.set_state(hash, State.PLANNED)
        self._promote()
        if interrupts.received:
            raise Interrupted(interrupts.received)
        self.halted = scheduler.halted
        return driver.must_replan

    def _record_intent(self) -> None:
        """Record why steps run, and retire what is forced out: that must hold if this launch is cut short."""
        self._guard.record_reasons(self.ledger, self.steps.planned())
        self._registration.runs_outdated = True
        fresh = [item for item in self._replacing.items() if item[1] and item not in self._retired]
        self.ledger.files.each(lambda item: self.ledger.retire(*item), fresh)
        self._retired.update(fresh)
