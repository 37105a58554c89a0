"""An attempt that a driver has submitted, and the deadlines that it is held to."""

import math
from dataclasses import dataclass

from executor.jobs import Died, Job, Status
from executor.store.records import Outcome


@dataclass
class Flight:
    job: Job
    submitted: float
    began: float | None = None
    queued: bool = False
    noticed: float | None = None
    seen_ended: float | None = None
    timed_out: bool = False
    withdrawn: bool = False  # It had not begun, and is wanted elsewhere.

    def is_past_timeout(self, now: float) -> bool:
        return self.began is not None and now - self.began > (self.job.how.timeout or math.inf)

    def is_past_grace(self, status: Status, now: float) -> bool:
        if self.noticed is None:
            return False
        has_nothing_to_save = self.began is None or (self.timed_out and not status.heeds_notice)
        return has_nothing_to_save or now - self.noticed >= status.grace(self.job.settings)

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
