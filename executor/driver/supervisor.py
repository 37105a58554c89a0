"""Enforcing timeouts, grace periods and leases on the attempts that a driver has submitted."""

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
class Submission:
    job: Job
    submitted: float
    began: float | None = None
    queued: bool = False
    queue_reason: str = ""
    is_starting: bool = False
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
        # To leave a machine that is being set up would only order a second one.
        limit = self.job.settings.start_seconds * (3 if self.is_starting else 1)
        return self.began is None and now - self.submitted > limit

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
    """Kills attempts that miss a deadline or fall silent. The backend then reports their deaths as usual."""

    backend: Backend
    scheduler: Scheduler
    observer: Observer
    clock: Callable[[], float]

    def supervise(self, submission: Submission, status: Status) -> None:
        hash, now = submission.job.claim.hash, self.clock()
        if submission.is_past_timeout(now) and not submission.timed_out:
            submission.timed_out = True
            self.give_notice(submission)
        if submission.is_past_grace(status, now):
            self.backend.stop(hash, force=True)
        elif submission.began is None:
            self._move_if_stuck(submission, submission.is_late_to_begin(now))
        elif self._is_frozen(submission, now - (submission.looked_at or submission.began), now):
            self.backend.stop(hash, force=True)

    def give_notice(self, submission: Submission) -> None:
        if submission.noticed is None:
            submission.noticed = self.clock()
            self.backend.stop(submission.job.claim.hash)

    def _move_if_stuck(self, submission: Submission, is_late: bool) -> None:
        # With nowhere better to go, a queued job stays, since that is what makes an autoscaler act.
        task = self.scheduler.tasks[submission.job.claim.hash]
        if (
            self.scheduler.capacity.has_better(task, immediately=not is_late)
            if submission.queued
            else is_late
        ):
            submission.withdrawn = submission.job.place.region != LOCAL
            self.backend.stop(task.hash, force=True)

    def _is_frozen(self, submission: Submission, unwatched_for: float, now: float) -> bool:
        claim, ending = submission.job.claim, None
        if unwatched_for >= min(claim.lease_seconds / 4, 15):
            submission.looked_at = now
            with space.unless_full():  # Then the holder cannot renew either, and ends itself.
                ending = self.observer.look(claim.hash, claim.attempt, now, ours=True)
        if ending is None:
            return False
        submission.seen_ended = now if submission.seen_ended is None else submission.seen_ended
        # Word of any other ending should be on its way from the worker, but not for a whole lease.
        return ending.outcome is Outcome.LOST or now - submission.seen_ended > claim.lease_seconds
