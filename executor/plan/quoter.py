"""Quotes for the steps of one launch, from estimates, earlier timings and checkpoints."""

import dataclasses
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from executor.config.settings import FILE_NAME, Settings
from executor.cost.offers import Offer, Offers
from executor.cost.quotes import Quote
from executor.cost.timings import Timing, Timings, calibrated, median_estimate
from executor.declare.estimates import Estimate, Estimator
from executor.declare.resources import to_bytes
from executor.declare.steps import NotRun
from executor.errors import CannotRun, UsageError
from executor.hardware.accelerators import chip_of
from executor.hardware.places import Place
from executor.identity.graph import Graph
from executor.plan.estimate_arguments import Arguments
from executor.plan.state import StepState, StepTable
from executor.store import checkpoints
from executor.store.ledger import Ledger
from executor.store.records import Usage
from stepwell_common import secrets
from stepwell_common.text import printable, size


@dataclass(frozen=True)
class _Estimated:
    estimate: Estimate | None = None
    problem: str | None = None
    is_error: bool = False  # Otherwise it only waits for an input.
    refusal: str | None = None


_NO_ESTIMATE = _Estimated()


class Quoter:
    """Call it with a step's hash and a place to get the quote for what is left of that step."""

    def __init__(self, graph: Graph, settings: Settings, ledger: Ledger, steps: StepTable) -> None:
        self.settings, self.offers, self.timings = settings, Offers(settings), Timings(ledger)
        self.replacing: Mapping[str, int] = {}  # The plan's: attempts whose checkpoints will not count.
        self.head_starts: dict[str, float] = {}  # The share of a step's work that another call has done.
        self._graph, self._ledger, self._steps = graph, ledger, steps
        self._estimates: dict[tuple[object, ...], _Estimated] = {}
        self._warned: set[str] = set()
        self._shares: dict[tuple[object, ...], float] = {}

    def __call__(self, hash: str, place: Place) -> Quote:
        step = self._steps[hash]
        offer, estimator = self._offer(step, place), step.node.step.function.estimate
        estimated = self._estimated(step, offer)
        runs = self.timings.runs(step.node.program, offer.timing_key)
        if estimated.estimate and estimator:
            runs = [run for run in runs if run.estimator == estimator.id]
        quote = dataclasses.replace(
            offer.base, estimate=estimated.estimate, problem=estimated.problem, earlier_runs=len(runs)
        )
        if (
            best := calibrated(estimated.estimate, runs)
            if estimated.estimate
            else runs and median_estimate(runs)
        ):
            is_warm = step.node.step.function.warm  # Otherwise every attempt starts in a new process.
            quote = dataclasses.replace(
                quote,
                seconds=best.seconds * min(self._share_left(step), 1 - self.head_starts.get(hash, 0)),
                setup_seconds=best.setup_seconds,
                warm_setup_seconds=(best.warm_setup_seconds or 0) if is_warm else best.setup_seconds,
                memory=int(best.memory) or None,
                rough=best.rough or hash in self.head_starts,
            )
        return dataclasses.replace(quote, refusal=self._refusal(step, offer, estimated))

    def terms(self, hash: str, place: Place) -> tuple[Offer, Estimate | None]:
        """The offer and the step's own estimate. Unlike a whole quote, this reads nothing from the store."""
        offer = self._offer(step := self._steps[hash], place)
        return offer, self._estimated(step, offer).estimate

    def local_memory(self, hash: str) -> int:
        """The memory to reserve on this machine for a step that is starting. Raises if it cannot fit."""
        if not self._steps[hash].node.step.function.estimate:
            return 0
        quote = self(hash, Place())
        if quote.refusal:
            raise UsageError(quote.refusal)
        return (quote.memory or 0) if quote.accelerator == "cpu" else 0

    def check(self, steps: Iterable[StepState]) -> None:
        """Refuse a launch if a step must not start where it is placed. Warn of estimates that fail."""
        for step in steps:
            declared = step.node.step
            if declared.function.estimate or declared.how.resources.disk or self.settings.budget is not None:
                estimated = self._estimated(step, offer := self._offer(step, step.place))
                if refusal := self._refusal(step, offer, estimated):
                    raise UsageError(refusal)
                if estimated.is_error and step.node.function not in self._warned:
                    self._warned.add(step.node.function)
                    print(printable(f"note: {estimated.problem}"), file=sys.stderr)

    def learn(self, hash: str, offer: Offer, estimate: Estimate | None, usage: Usage) -> None:
        node = self._steps[hash].node
        estimator = node.step.function.estimate
        run = Timing(usage, estimate, estimator.id if estimator and estimate else None)
        self.timings.add(node.program, offer.timing_key, run)

    def _offer(self, step: StepState, place: Place) -> Offer:
        return self.offers.at(place, step.node.step.how.resources)

    def _estimated(self, step: StepState, offer: Offer) -> _Estimated:
        if (estimator := step.node.step.function.estimate) is None:
            return _NO_ESTIMATE
        key = step.node.hash, offer.kind, offer.hardware, *self._steps.input_commits(step.node.hash).values()
        if key not in self._estimates:
            self._estimates[key] = self._call_estimator(estimator, step, offer)
        return self._estimates[key]

    def _call_estimator(self, estimator: Estimator, step: StepState, offer: Offer) -> _Estimated:
        function, arguments = step.node.function, Arguments(step.node.step, self._graph, self._steps)
        if offer.hardware is None and estimator.takes_hardware:
            table = f"[hardware.{chip_of(offer.kind)}]"
            fix = f"Give its memory and bfloat16_tflops under {table} in {FILE_NAME}."
            return _Estimated(problem=f"Stepwell has no figures for {offer.kind}. {fix}", is_error=True)
        try:
            estimate = estimator(offer.hardware, arguments)
        except CannotRun as error:
            return _Estimated(refusal=f"{step.node.name} cannot run. {error}")
        except NotRun:
            return _Estimated(problem=f"The estimate of {function} must wait for an input to finish.")
        except Exception as error:
            return _Estimated(
                problem=f"The estimate of {function} failed. {_error_text(error)}", is_error=True
            )
        return _Estimated(dataclasses.replace(estimate, rough=estimate.rough or arguments.met_unfinished))

    def _refusal(self, step: StepState, offer: Offer, estimated: _Estimated) -> str | None:
        if estimated.refusal:
            return estimated.refusal
        # Only the step's own estimate refuses: earlier runs may have used memory that it would not.
        own, base = estimated.estimate, offer.base
        is_sure = own and not own.rough and offer.memory_is_known
        if own and is_sure and base.available and int(own.memory) > base.available:
            return (
                f"{step.node.name} needs {size(int(own.memory))} of memory per chip, and {base.accelerator} "
                f"has {size(base.available)}, which is the most that it may use. Make the step smaller, or "
                "ask for larger hardware."
            )
        disk = max(to_bytes(step.node.step.how.resources.disk), int(own.disk) if own and not own.rough else 0)
        if 0 < offer.disk < disk:
            return (
                f"{step.node.name} needs {size(disk)} of disk on each host, and its region has "
                f"{size(offer.disk)}. Give its nodes more room, and raise `disk` in {FILE_NAME}."
            )
        if self.settings.budget is not None and base.usd_an_hour is None:
            return (
                f"A budget needs prices, and {step.node.name} would run on {base.accelerator}, which has "
                f'none. Put prices = {{ "{offer.kind}" = DOLLARS_AN_HOUR }} in {FILE_NAME}; 0 will do for '
                "what is free."
            )
        if self.settings.budget is not None and estimated.is_error:
            return f"{estimated.problem}\nA budget needs a quote: fix that, or leave out the budget."
        return None

    def _share_left(self, step: StepState) -> float:
        hash, attempt = step.node.hash, step.attempts
        inputs = {other: commit.id for other, commit in self._steps.input_commits(hash).items()}
        if attempt <= self.replacing.get(hash, 0):
            return 1
        key = hash, attempt, *inputs.values()
        if key not in self._shares:
            self._shares[key] = 1 - _share_saved(self._ledger, hash, attempt, inputs)
        return self._shares[key]


def _share_saved(ledger: Ledger, hash: str, latest: int, inputs: dict[str, str]) -> float:
    before = checkpoints.resumable(ledger, hash, latest, inputs)
    saved = checkpoints.saved_by(ledger, before) if before else []
    for attempt in range(latest, 0, -1) if saved else ():
        claim, ending = ledger.claim(hash, attempt), ledger.ending(hash, attempt)
        heartbeat = claim and ledger.read_json(claim.heartbeat)
        if (
            total := ending.progress[1]
            if ending and ending.progress
            else heartbeat and heartbeat.get("total")
        ):
            return min(1, max(0, saved[-1].step / total))
    return 0


def _error_text(error: Exception) -> str:
    if isinstance(error, UsageError):
        text = str(error)
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{os.path.basename(frame.filename)}, line {frame.lineno}: {type(error).__name__}: {error}"
    return secrets.mask(text)
