"""The coordinator's side of a region: it keeps enough allocations, and gives each job to the first free."""

import contextlib
import functools
import json
import math
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from executor.backends.allocations.channel import Batch, Channel
from executor.backends.allocations.kit import Kit
from executor.backends.allocations.provider import Provider, Refused, Report, Size, State
from executor.backends.remote import messages
from executor.backends.remote.messages import AgentConfig, Message, SignalJob, StartJob
from executor.backends.remote.package import Package
from executor.backends.remote.regions import ClusterStatus, Emit, Unreachable
from executor.declare.resources import to_bytes
from executor.store.ledger import Ledger
from executor.store.records import Outcome, new_id
from executor.worker.jobs import Died, Event, Queued, Update

_TICK_SECONDS = 0.02
_INVENTORY_SECONDS = 30
_RETRY_SECONDS = 10

_OUT_OF_TIME = (
    "It reached the time limit without saving a checkpoint, so another attempt would only repeat that. "
    "Raise the region's limit, or have the step checkpoint."
)


@dataclass(eq=False)
class _Job:
    start: StartJob
    since: float = field(default_factory=time.monotonic)  # When it was submitted, and later when it was sent.
    message: int = 0  # The number of the message that carried it.
    has_begun: bool = False
    has_saved: bool = False
    reason: str | None = None  # The last that was given for its wait.

    def __post_init__(self) -> None:
        job = self.start.job
        assert job.place.demand
        self.id, self.hash = job.claim.id, job.claim.hash
        self.size = Size(job.place.demand, to_bytes(job.how.resources.disk))


@dataclass(eq=False)
class _Allocation:
    id: str
    size: Size
    channel: Channel
    job: _Job | None = None  # Until it has started, the waiting job that counts on it.
    has_started: bool = False
    is_open: bool = True
    reason: str = ""
    last_needed: float = field(default_factory=time.monotonic)


class AllocationPool:
    """A `RegionBackend`. Only its own thread touches its state."""

    def __init__(
        self, provider: Provider, ledger: Ledger, package: Package, config: AgentConfig, emit: Emit
    ) -> None:
        self._provider, self._files, self._emit = provider, ledger.files, emit
        self._package, self._config, self._region = package, config, config.settings.regions[config.region]
        self._kit: Kit | None = None
        self._waiting: list[_Job] = []
        self._allocations: list[_Allocation] = []
        self._next_poll = self._next_submit = -math.inf
        self._next_inventory = time.monotonic() + _INVENTORY_SECONDS
        self._submit_problem = ""
        self._calls = queue.SimpleQueue[Callable[[], None] | None]()
        self._releases = ThreadPoolExecutor(16)  # Giving a machine back can take a minute.
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, start: StartJob) -> None:
        self._calls.put(lambda: self._waiting.append(_Job(start)))

    def stop(self, id: str, force: bool) -> None:
        self._calls.put(functools.partial(self._stop, id, force))

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()
        self._releases.shutdown()
        if self._kit:
            self._kit.remove()

    def _run(self) -> None:
        while True:
            try:
                with contextlib.suppress(queue.Empty):
                    while call := self._calls.get(timeout=_TICK_SECONDS):
                        call()
                    break
                self._poll()
                self._match()
                self._resize()
            except Exception as error:  # This thread must survive any error, to report it.
                self._report_problem(repr(error))
                time.sleep(1)
        for allocation in list(self._allocations):
            self._release(allocation)

    def _stop(self, id: str, force: bool) -> None:
        self._waiting = [job for job in self._waiting if not (force and job.id == id)]
        for allocation in [each for each in self._allocations if each.job and each.job.id == id]:
            if not force and allocation.has_started:
                self._send(allocation, SignalJob(id, "notice"))
            elif force and allocation.has_started:  # Its host may be frozen.
                self._release(allocation)
            elif force:
                allocation.job = None

    def _poll(self) -> None:
        """Ask the provider, and then the agents, whose last words come before an allocation's end."""
        reports, now = {}, time.monotonic()
        try:
            if self._allocations and now > self._next_poll:
                self._next_poll = now + self._provider.poll_seconds
                reports = self._provider.poll()
            if now > self._next_inventory:
                self._next_inventory = now + _INVENTORY_SECONDS
                self._emit(ClusterStatus(self._config.region, self._provider.hosts()))
        except Unreachable as error:
            self._report_problem(str(error))
        for allocation in list(self._allocations):
            report = reports.get(allocation.id)
            if report and allocation.has_started and report.state is State.QUEUED:
                report = Report(State.ENDED, "Its allocation was requeued.")
            while data := allocation.channel.receive(at_once=report is not None):
                self._read(allocation, json.loads(data))
            if report:
                self._apply(allocation, report)

    def _report_problem(self, problem: str) -> None:
        self._next_inventory = time.monotonic() + _RETRY_SECONDS
        self._emit(ClusterStatus(self._config.region, [], problem))

    def _read(self, allocation: _Allocation, batch: Batch) -> None:
        if not allocation.has_started:
            allocation.has_started, allocation.job = True, None
        allocation.is_open &= batch["is_open"]
        for id, event in map(messages.decode, batch["events"]):
            if (job := allocation.job) and job.id == id:
                self._emit((id, event))
                job.has_begun, allocation.last_needed = True, time.monotonic()
                job.has_saved = isinstance(event, Update) and event.status.checkpointed
                allocation.job = job if isinstance(event, Update) else None
        if (job := allocation.job) and not batch["is_open"] and batch["received"] <= job.message:
            self._waiting.insert(0, job)  # It was sent just as the agent closed.
            allocation.job = None

    def _apply(self, allocation: _Allocation, report: Report) -> None:
        allocation.reason = report.reason
        if report.state is State.UNKNOWN and allocation.has_started:
            allocation.is_open = False  # Its job's lease says whether that still runs.
        elif report.is_out_of_time and (job := allocation.job) and job.has_begun and not job.has_saved:
            self._lose(allocation, f"{report.reason}\n{_OUT_OF_TIME}", Outcome.FAILED)
        elif report.state in (State.ENDED, State.UNKNOWN):
            self._lose(allocation, report.reason, report.outcome)

    def _lose(self, allocation: _Allocation, reason: str, outcome: Outcome = Outcome.LOST) -> None:
        if job := allocation.job:
            self._end(job, Died(job.hash, reason, outcome))
        self._release(allocation)

    def _end(self, job: _Job, event: Event) -> None:
        self._waiting = [other for other in self._waiting if other is not job]
        self._emit((job.id, event))

    def _match(self) -> None:
        """Send waiting jobs to idle agents, and give each of the rest an allocation to count on."""
        for allocation in self._allocations:
            if allocation.has_started and allocation.is_open and not allocation.job:
                fitting = (job for job in self._waiting if allocation.size.holds(job.size))
                if job := next(fitting, None):
                    job.message, job.since = allocation.channel.sent, time.monotonic()
                    self._send(allocation, job.start)
                    self._waiting.remove(job)
                    allocation.job = job
        starting = [each for each in self._allocations if not each.has_started]
        for allocation in starting:
            allocation.job = None
        for job in self._waiting:
            coming = next((each for each in starting if not each.job and each.size.holds(job.size)), None)
            if coming:
                coming.job, coming.last_needed = job, time.monotonic()
            reason = coming.reason if coming else self._submit_problem
            is_late = time.monotonic() - job.since > self._config.settings.start_seconds / 2
            if reason != job.reason and (reason or is_late or job.reason):
                job.reason = reason
                self._emit((job.id, Queued(job.hash, reason)))

    def _resize(self) -> None:
        now, start_seconds = time.monotonic(), self._config.settings.start_seconds
        for allocation in list(self._allocations):
            if (job := allocation.job) is None:
                if not allocation.is_open or now - allocation.last_needed > self._region.max_idle_seconds:
                    self._release(allocation)
            elif allocation.has_started and not job.has_begun and now - job.since > start_seconds:
                self._lose(allocation, "Its allocation stopped answering.")
        served = {allocation.job for allocation in self._allocations}
        job = next((job for job in self._waiting if job not in served), None)
        if job is None or now < self._next_submit:
            return
        if len(self._allocations) < self._region.job_limit:
            self._allocate(job)
        elif spare := next((each for each in self._allocations if not each.job), None):
            self._release(spare)

    def _allocate(self, job: _Job) -> None:
        id = f"stepwell-{new_id()}"
        try:
            self._kit = self._kit or Kit.make(self._provider.staging, self._package, self._config)
            self._provider.submit(id, job.size, self._kit)
        except Unreachable as error:
            self._submit_problem, self._next_submit = str(error), time.monotonic() + _RETRY_SECONDS
        except (Refused, OSError) as error:
            self._end(job, Died(job.hash, str(error)))
        else:
            channel = Channel(self._files, id, self._kit.key, "coordinator")
            self._allocations.append(_Allocation(id, job.size, channel, job))
            self._submit_problem = ""
            channel.put("wanted", b"")

    def _send(self, allocation: _Allocation, message: Message) -> None:
        allocation.channel.send(pickle.dumps(message))
        allocation.channel.expect_a_reply()

    def _release(self, allocation: _Allocation) -> None:
        def give_back() -> None:
            allocation.channel.remove()  # First, so that an agent which writes again cleans up after itself.
            try:
                self._provider.stop(allocation.id)
            except Unreachable as error:
                print(f"note: {allocation.id} was not released: {error}", file=sys.stderr)

        self._allocations.remove(allocation)
        self._releases.submit(give_back)
