"""Tracks a launch's spending as its steps run, by wrapping the backend and watching its events."""

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from executor.backends import Backend
from executor.cost.offers import Offer
from executor.cost.prices import Cost, dollars, transfer_charges
from executor.declare.estimates import Estimate
from executor.errors import StoreError
from executor.hardware.places import LOCAL
from executor.plan.quoter import Quoter
from executor.plan.state import State, StepState
from executor.store.files import Files
from executor.store.records import Claim, Ending, Outcome, new_id
from executor.worker.jobs import ContactLost, Ended, Event, Job, Queued, Update

_TIMED_OUTCOMES = (Outcome.DONE, Outcome.PAUSED, Outcome.STOPPED)
_SAVE_EAGERLY_SECONDS = 5


@dataclass
class _Billing:
    claim: Claim
    offer: Offer
    estimate: Estimate | None
    started: float | None = None  # Waiting for a machine is free.
    services: list[float | None] = field(default_factory=list)  # What the step says that it has paid.

    def cost(self, now: float) -> Cost:
        rate = self.claim.usd_an_hour
        machine = 0 if self.started is None else rate and rate * (now - self.started) / 3600
        return Cost.of([machine, *self.services])


class SpendTracker:
    def __init__(
        self,
        quoter: Quoter,
        steps: Mapping[str, StepState],
        files: Files,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._quoter, self._steps, self._clock = quoter, steps, clock
        self._billings: dict[str, _Billing] = {}
        self._out_of_contact: set[str] = set()  # Still billed, since they may still be running.
        self._settled = Cost()
        self._files, self._allowance_due = files, math.inf
        self._allowance: str | None = None  # Its key, once a job may outlive this driver.

    @property
    def spent(self) -> Cost:
        return sum((billing.cost(self._clock()) for billing in self._billings.values()), self._settled)

    @property
    def is_exhausted(self) -> bool:
        budget = self._quoter.settings.budget
        return budget is not None and self.spent.known > budget

    def pause_message(self) -> str:
        return (
            f"Paused: the budget of {dollars(self._quoter.settings.budget or 0)} is spent. Finished steps "
            "and checkpoints are kept. To continue, run it again with a budget for the rest, or with none."
        )

    def around(self, backend: Backend) -> Backend:
        self._backend = backend
        return self

    def close(self) -> None:
        self._quoter.timings.save()
        if self._allowance:
            with contextlib.suppress(OSError, StoreError):
                self._files.unlink(self._allowance)

    def submit(self, job: Job) -> None:
        offer, estimate = self._quoter.terms(hash := job.claim.hash, job.place)
        terms = offer.base
        if estimate or terms.usd_an_hour is not None or terms.usd_a_gb is not None:
            claim = dataclasses.replace(
                job.claim,
                estimate=vars(estimate) if estimate else None,
                usd_an_hour=terms.usd_an_hour,
                usd_a_gb=terms.usd_a_gb,
            )
            job = dataclasses.replace(job, claim=claim)
        if self._quoter.settings.budget is not None and job.place.region != LOCAL:
            self._allowance = self._allowance or f"drivers/{new_id()}.allowance"
            self._allowance_due = -math.inf
            job = dataclasses.replace(job, allowance=self._allowance)
        if hash in self._out_of_contact:
            self._settle(hash)
        self._billings[hash] = _Billing(job.claim, offer, estimate)
        self._backend.submit(job)

    def poll(self, timeout: float) -> list[Event]:
        for hash in [hash for hash in self._out_of_contact if self._steps[hash].state is not State.ELSEWHERE]:
            self._settle(hash)
        self._renew_allowance()
        events = self._backend.poll(timeout)
        for event in events:
            billing = self._billings[event.hash]
            if isinstance(event, Update):
                billing.started = self._clock() if billing.started is None else billing.started
                billing.services = event.status.charges or billing.services
            elif isinstance(event, ContactLost):
                self._out_of_contact.add(event.hash)
            elif not isinstance(event, Queued):
                self._settle(event.hash, event.ending if isinstance(event, Ended) else None)
        return events

    def stop(self, hash: str, force: bool = False) -> None:
        self._backend.stop(hash, force)

    def _renew_allowance(self) -> None:
        """Tell the jobs how long they may all go on, so that the budget holds if this driver dies."""
        if self._allowance and self._clock() >= self._allowance_due:
            settings = self._quoter.settings
            self._allowance_due = self._clock() + settings.lease_seconds / 4
            usd_an_hour = sum(billing.claim.usd_an_hour or 0 for billing in self._billings.values())
            left = (settings.budget or 0) - self.spent.known
            allowance = {"seconds": 3600 * left / usd_an_hour if usd_an_hour else None, "nonce": new_id()}
            with contextlib.suppress(OSError):  # A full disk is for the steps to report.
                self._files.write(self._allowance, json.dumps(allowance).encode())

    def _settle(self, hash: str, ending: Ending | None = None) -> None:
        self._out_of_contact.discard(hash)
        if (billing := self._billings.pop(hash, None)) is None:
            return
        billing.services = (ending and ending.charges) or billing.services
        self._settled += billing.cost(self._clock()) + Cost.of(transfer_charges(billing.claim, ending))
        if ending and ending.outcome in _TIMED_OUTCOMES and (usage := ending.usage) and usage.share:
            self._quoter.learn(hash, billing.offer, billing.estimate, usage)
            if usage.seconds > _SAVE_EAGERLY_SECONDS:
                self._quoter.timings.save()
