"""The loop that carries out a plan: it joins the scheduler's decisions to a backend and to the store.

The driver holds nothing that matters. It never claims or commits, and another can replace it at any time.
"""

import dataclasses
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from executor.backends import Backend
from executor.errors import UsageError
from executor.jobs import Died, Ended, Event, Job, Status, Taken, Update
from executor.plan import Plan
from executor.rows import Display, Row
from executor.scheduler import Scheduler, State
from executor.store.leases import LeaseWatch, is_known_dead
from executor.store.ledger import Commit, Head, Ledger
from executor.store.outputs import Output
from executor.store.records import Claim, Ending, Outcome
from executor.worker.workspace import Workspace

_TICK_SECONDS = 0.2
_SECONDS_TO_CLAIM = 120
# A step that has never asked whether a checkpoint is due has no use for a long grace.
_SHORT_GRACE_SECONDS = 5

type MakeJob = Callable[[str, int, dict[str, Commit], int], Job]  # hash, attempt, inputs, OOM retries


@dataclass
class _Flight:
    """An attempt that this driver submitted."""

    job: Job
    submitted: float
    noticed: float | None = None
    timed_out: bool = False


class Driver:
    def __init__(
        self,
        plan: Plan,
        scheduler: Scheduler,
        rows: Mapping[str, Row],
        ledger: Ledger,
        backend: Backend,
        display: Display,
        make_job: MakeJob,
    ) -> None:
        self.must_replan = False
        self._plan, self._scheduler, self._rows, self._ledger = plan, scheduler, rows, ledger
        self._backend, self._display, self._make_job = backend, display, make_job
        self._flights: dict[str, _Flight] = {}
        self._elsewhere: set[str] = set()
        self._watches: dict[str, LeaseWatch] = {}
        self._looked: dict[str, float] = {}
        self._look_seconds = _TICK_SECONDS if ledger.files.local("") else 1.0
        self._stopping = False

    def step(self) -> bool:
        """Start what can start and take in what has happened. Returns whether there is more to wait for."""
        while hash := self._scheduler.next_start():
            self._start(hash)
        self._show()
        if not self._flights and (self._scheduler.halted or not self._elsewhere):
            return False
        for event in self._backend.events(_TICK_SECONDS):
            self._handle(event)
        now = time.monotonic()
        for hash in list(self._elsewhere):
            if self._is_time_to_look(hash, now, self._look_seconds):
                self._look_elsewhere(hash)
        for hash, flight in self._flights.items():
            self._supervise(hash, flight, now)
        self._show()
        return True

    def stop(self) -> None:
        """Start nothing more, and ask the running steps to checkpoint."""
        if not self._stopping:
            self._stopping, self._scheduler.halted = True, "Interrupted."
            self._display.say(
                "Stopping: running steps may checkpoint first. Interrupt again to end them now."
            )
            for hash, flight in self._flights.items():
                self._give_notice(hash, flight)

    def _start(self, hash: str) -> None:
        row, head = self._rows[hash], self._plan.heads.get(hash, Head())
        commit = head.commit(self._input_ids(hash))
        if commit and self._counts(hash, head.attempt):
            self._finish(hash, commit, State.CACHED)
        elif not head.ended:
            self._await_other(hash, head.attempt)
        else:
            inputs = {other: self._plan.commits[other] for other in row.node.inputs}
            try:
                job = self._make_job(
                    hash, head.attempt + 1, inputs, self._scheduler.setbacks[hash][Outcome.OUT_OF_MEMORY]
                )
            except UsageError as error:
                row.error = str(error)
                self._scheduler.failed(hash, row.error)
                return
            row.begin()
            row.log = self._ledger.files.url(job.claim.log)
            self._flights[hash] = _Flight(job, row.started)
            self._backend.submit(dataclasses.replace(job, resume=self._counts(hash, head.attempt)))

    def _handle(self, event: Event) -> None:
        if isinstance(event, Update):
            self._update(event.hash, event.status)
            return
        flight = self._flights.pop(event.hash)
        self._watches.pop(event.hash, None)
        match event:
            case Ended():
                self._conclude(event.ending, flight)
            case Died():
                self._account_for_death(event, flight)
            case Taken():
                self._await_other(event.hash, flight.job.claim.attempt)

    def _update(self, hash: str, status: Status) -> None:
        self._rows[hash].update(status)
        if status.advanced:
            self._scheduler.advanced(hash)

    def _account_for_death(self, death: Died, flight: _Flight) -> None:
        wanted = flight.job.claim
        claim = self._ledger.claim(death.hash, wanted.attempt)
        if claim is None or claim.id != wanted.id:
            self._rows[death.hash].log = None
            self._conclude(
                wanted.ending(Outcome.UNSTARTED, error=f"The worker did not start. {death.reason}"), flight
            )
            return
        if flight.timed_out:
            ending = claim.ending(Outcome.FAILED, error=_timeout_error(flight))
        elif flight.noticed:
            ending = claim.ending(Outcome.STOPPED)
        else:
            ending = claim.ending(
                Outcome.OUT_OF_MEMORY if death.out_of_memory else Outcome.FAILED, error=death.reason
            )
        remains = Workspace(self._ledger.files, claim)
        remains.sync()
        remains.close(committed=False)
        self._conclude(self._ledger.end(ending), flight)

    def _conclude(self, ending: Ending, flight: _Flight | None = None) -> None:
        hash, row, outcome = ending.hash, self._rows[ending.hash], ending.outcome
        if outcome is Outcome.SUPERSEDED:
            self.must_replan = True
        elif outcome is not Outcome.UNSTARTED:
            self._plan.heads[hash], row.attempts = Head.after(ending), ending.attempt
        row.seconds += time.monotonic() - row.started
        if outcome is Outcome.DONE:
            self._finish(hash, Commit(ending.attempt, ending.id), State.DONE)
            return
        row.error = ending.error
        if flight and flight.timed_out and outcome is Outcome.STOPPED:
            outcome, row.error = Outcome.FAILED, _timeout_error(flight)
        self._scheduler.ended(hash, outcome, _signature(row.error or ""))
        if self._scheduler.states[hash] is State.FAILED and outcome is not Outcome.FAILED:
            tries = self._scheduler.setbacks[hash][outcome]
            row.error = f"{row.error or ''}\nGave up after {tries} attempts that ended {outcome}.".lstrip()
        elif self._scheduler.states[hash] is State.PLANNED:
            sequel = "" if self._scheduler.halted else "; trying again"
            self._display.say(f"{row.node.name}: attempt {ending.attempt} ended ({outcome}){sequel}.")

    def _finish(self, hash: str, commit: Commit, state: State) -> None:
        row = self._rows[hash]
        self._plan.commits[hash] = commit
        row.output, row.attempts, row.error = (
            Output(self._ledger, hash, commit, row.node.name),
            commit.attempt,
            None,
        )
        self._scheduler.finished(hash, state)

    def _await_other(self, hash: str, attempt: int) -> None:
        self._plan.heads[hash] = Head(attempt, ended=False)
        self._rows[hash].begin()
        self._elsewhere.add(hash)
        self._scheduler.held_elsewhere(hash)
        self._look_elsewhere(hash)

    def _look_elsewhere(self, hash: str) -> None:
        attempt = self._ledger.latest_attempt(hash, self._plan.heads[hash].attempt)
        self._plan.heads[hash], self._rows[hash].attempts = Head(attempt, ended=False), attempt
        ending = self._ledger.ending(hash, attempt) or self._end_if_lost(hash, attempt)
        if ending is None:
            self._update(hash, _status_in(self._ledger.files.read(self._watches[hash].claim.heartbeat)))
            return
        self._elsewhere.remove(hash)
        self._watches.pop(hash, None)
        self._plan.heads[hash] = Head.after(ending)
        same_work = ending.inputs == self._input_ids(hash) and self._counts(hash, attempt)
        if ending.outcome is Outcome.FAILED and same_work:
            # It failed while we waited. Running it again for each waiting driver would only multiply that.
            self._rows[hash].log = self._ledger.files.url(f"{ending.folder}.work/log.txt")
            self._conclude(ending)
        elif ending.outcome is Outcome.LOST:
            self._conclude(ending)
        else:
            self._scheduler.requeue(hash)

    def _end_if_lost(self, hash: str, attempt: int, ours: bool = False) -> Ending | None:
        """Watch a claim that exists. If its lease has expired, race its holder to end the attempt."""
        if hash not in self._watches or self._watches[hash].claim.attempt != attempt:
            claim = self._ledger.claim(hash, attempt)
            if claim is None:
                return self._ledger.end(Ending(hash, attempt, Outcome.LOST, error="Its claim is damaged."))
            self._watches[hash] = LeaseWatch(claim)
        watch = self._watches[hash]
        if not ours and is_known_dead(watch.claim.holder):
            verdict: str | None = "Its process is gone."
        else:
            verdict = watch.verdict(self._ledger, time.monotonic())
        return self._ledger.end(watch.claim.ending(Outcome.LOST, error=verdict)) if verdict else None

    def _supervise(self, hash: str, flight: _Flight, now: float) -> None:
        job, age = flight.job, now - flight.submitted
        if age > (job.how.timeout or math.inf) and not flight.timed_out:
            flight.timed_out = True
            self._give_notice(hash, flight)
        if flight.noticed:
            grace = job.settings.grace_seconds
            if not self._rows[hash].status.heeds_notice:
                grace = 0 if flight.timed_out else min(grace, _SHORT_GRACE_SECONDS)
            if now - flight.noticed >= grace:
                self._backend.kill(hash)
        interval = min(job.claim.lease_seconds / 4, 15)
        if age > interval and self._is_time_to_look(hash, now, interval) and self._is_silent(job.claim, age):
            self._backend.kill(hash)

    def _is_silent(self, wanted: Claim, age: float) -> bool:
        """Whether our own worker has frozen. If it has died, the backend is about to say how."""
        claim = self._ledger.claim(wanted.hash, wanted.attempt)
        if claim is None:
            return age > _SECONDS_TO_CLAIM + wanted.lease_seconds
        return claim.id == wanted.id and self._end_if_lost(wanted.hash, wanted.attempt, ours=True) is not None

    def _give_notice(self, hash: str, flight: _Flight) -> None:
        flight.noticed = flight.noticed or time.monotonic()
        self._backend.give_notice(hash)

    def _is_time_to_look(self, hash: str, now: float, interval: float) -> bool:
        if now - self._looked.get(hash, -math.inf) < interval:
            return False
        self._looked[hash] = now
        return True

    def _input_ids(self, hash: str) -> dict[str, str]:
        return {other: self._plan.commits[other].id for other in self._rows[hash].node.inputs}

    def _counts(self, hash: str, attempt: int) -> bool:
        return attempt > self._plan.replacing.get(hash, 0)

    def _show(self) -> None:
        for hash in self._scheduler.changes():
            row, state = self._rows[hash], self._scheduler.states[hash]
            if state is not row.state:
                row.state = state
                self._display.changed(row)
        self._display.tick()


def _timeout_error(flight: _Flight) -> str:
    return f"It ran past its timeout of {flight.job.how.timeout:g} s. Raise that with .options(timeout=...)."


def _status_in(heartbeat: bytes | None) -> Status:
    try:
        values = json.loads(heartbeat or b"")
        return Status(**{field.name: values[field.name] for field in dataclasses.fields(Status)})
    except (ValueError, KeyError):
        return Status()


def _signature(error: str) -> str:
    """An error less the numbers and paths that differ between two members hit by one bug."""
    return re.sub(r"(?<!File \")(?<![\w.-])/[^\s'\"]+|0x[0-9a-f]+|(?<!line )(?<!\d)\d[\d.e+-]*", "#", error)
