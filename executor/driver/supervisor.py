"""An attempt that a driver has submitted, and the deadlines that it is held to."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from executor.backends import Backend
from executor.hardware.places import LOCAL
from executor.schedule.scheduler import Scheduler
from executor.store import space
from executor.store.heartbeat import Status
from executor.store.leases import Observer
from executor.store.records import Outcome
from executor.worker.jobs import Died, Job


@dataclass
class Flight:
    job: Job
    submitted: float
    began: float | None = None
    queued: bool = False
    noticed: float | None = None
    looked_at: float | None = None
    seen_ended: float | None = None
    timed_out: bool = False
    withdrawn: bool = False  # It had not begun, and is wanted elsewhere.

    def is_past_timeout(self, now: float) -> bool:
        return self.began is not None and now - self.began > (self.job.how.timeout or math.inf)

    def is_past_grace(self, status: Status, now: float) -> bool:
        if self.noticed is None:
            return False
        has_nothing_to_save = self.began is None or (self.timed_out and not status.heeds_notice)
        return has_nothing_to_save or now - self.noticed >= status.grace(self.job.settings.grace_seconds)

    def is_late_to_begin(self, now: float) -> bool:
        return self.began is None and now - self.submitted > self.job.settings.start_seconds

    def cause_of(self, death: Died) -> tuple[Outcome, str | None]:
        """How the attempt ended, given that the driver may have killed it."""
        if self.timed_out:
            return Outcome.FAILED, self.timeout_error
        return (
            (Outcome.STOPPED, None)
            if self.noticed is not None or self.withdrawn
            else (death.outcome, death.reason)
        )

    @property
    def timeout_error(self) -> str:
        return (
            f"It ran past its timeout of {self.job.how.timeout:g} s. Raise that with .options(timeout=...)."
        )


@dataclass(frozen=True)
class Supervisor:
    """Ends flights that miss a deadline or fall silent. The backend then reports their deaths as usual."""

    backend: Backend
    scheduler: Scheduler
    observer: Observer
    clock: Callable[[], float]

    def supervise(self, flight: Flight, status: Status) -> None:
        hash, now = flight.job.claim.hash, self.clock()
        if flight.is_past_timeout(now) and not flight.timed_out:
            flight.timed_out = True
            self.give_notice(flight)
        if flight.is_past_grace(status, now):
            self.backend.kill(hash)
        elif flight.began is None:
            self._move_if_stuck(flight, flight.is_late_to_begin(now))
        elif self._is_frozen(flight, now - (flight.looked_at or flight.began), now):
            self.backend.kill(hash)

    def give_notice(self, flight: Flight) -> None:
        if flight.noticed is None:
            flight.noticed = self.clock()
            self.backend.give_notice(flight.job.claim.hash)

    def _move_if_stuck(self, flight: Flight, is_late: bool) -> None:
        # With nowhere better to go, a queued job stays, since that is what makes an autoscaler act.
        task = self.scheduler.tasks[flight.job.claim.hash]
        if self.scheduler.capacity.has_better(task, at_once=not is_late) if flight.queued else is_late:
            flight.withdrawn = flight.job.place.region != LOCAL
            self.backend.kill(task.hash)

    def _is_frozen(self, flight: Flight, unwatched_for: float, now: float) -> bool:
        claim, ending = flight.job.claim, None
        if unwatched_for >= min(claim.lease_seconds / 4, 15):
            flight.looked_at = now
            with space.unless_full():  # Then the holder cannot renew either, and ends itself.
                ending = self.observer.look(claim.hash, claim.attempt, now, ours=True)
        if ending is None:
            return False
        flight.seen_ended = now if flight.seen_ended is None else flight.seen_ended
        # Word of any other ending should be on its way from the worker, but not for a whole lease.
        return ending.outcome is Outcome.LOST or now - flight.seen_ended > claim.lease_seconds
