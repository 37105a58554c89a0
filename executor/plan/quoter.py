"""Quotes for the steps of one launch, made from what is known at the moment of asking."""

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
from executor.declare.steps import NotRun
from executor.errors import UsageError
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
class _Answer:
    estimate: Estimate | None = None
    problem: str | None = None
    is_a_fault: bool = False  # Otherwise it only waits for an input.


_NO_ANSWER = _Answer()


class Quoter:
    def __init__(self, graph: Graph, settings: Settings, ledger: Ledger, rows: StepTable) -> None:
        self.settings, self.offers, self.timings = settings, Offers(settings), Timings(ledger)
        self.replacing: Mapping[str, int] = {}  # The plan's: attempts whose checkpoints will not count.
        self._graph, self._ledger, self._rows = graph, ledger, rows
        self._answers: dict[tuple[object, ...], _Answer] = {}
        self._told_of: set[str] = set()
        self._shares: dict[tuple[object, ...], float] = {}

    def __call__(self, hash: str, place: Place) -> Quote:
        row = self._rows[hash]
        offer, estimator = self._offer(row, place), row.node.step.function.estimate
        answer = self._answer(row, offer)
        runs = self.timings.runs(row.node.program, offer.timing_key)
        if answer.estimate and estimator:
            runs = [run for run in runs if run.estimator == estimator.id]
        quote = dataclasses.replace(
            offer.base, estimate=answer.estimate, problem=answer.problem, earlier_runs=len(runs)
        )
        if best := calibrated(answer.estimate, runs) if answer.estimate else runs and median_estimate(runs):
            quote = dataclasses.replace(
                quote,
                seconds=best.seconds * self._share_left(row),
                setup_seconds=best.setup_seconds,
                warm_setup_seconds=best.warm_setup_seconds or 0,
                memory=int(best.memory) or None,
                rough=best.rough,
            )
        return dataclasses.replace(quote, refusal=self._refusal(row, offer, answer))

    def terms(self, hash: str, place: Place) -> tuple[Offer, Estimate | None]:
        """The offer and the step's own estimate. Unlike a whole quote, this reads nothing from the store."""
        offer = self._offer(row := self._rows[hash], place)
        return offer, self._answer(row, offer).estimate

    def own_memory(self, hash: str) -> int:
        """How much of this machine's memory to set aside for a step that is about to start, or a refusal."""
        if not self._rows[hash].node.step.function.estimate:
            return 0
        quote = self(hash, Place())
        if quote.refusal:
            raise UsageError(quote.refusal)
        return (quote.memory or 0) if quote.accelerator == "cpu" else 0

    def check(self, rows: Iterable[StepState]) -> None:
        """Refuse a launch with a step that must not start where it would go. Other faults are told."""
        for row in rows:
            if row.node.step.function.estimate or self.settings.budget is not None:
                answer = self._answer(row, offer := self._offer(row, row.place))
                if refusal := self._refusal(row, offer, answer):
                    raise UsageError(refusal)
                if answer.is_a_fault and row.node.function not in self._told_of:
                    self._told_of.add(row.node.function)
                    print(printable(f"note: {answer.problem}"), file=sys.stderr)

    def learn(self, hash: str, offer: Offer, estimate: Estimate | None, usage: Usage) -> None:
        node = self._rows[hash].node
        estimator = node.step.function.estimate
        run = Timing(usage, estimate, estimator.id if estimator and estimate else None)
        self.timings.add(node.program, offer.timing_key, run)

    def _offer(self, row: StepState, place: Place) -> Offer:
        return self.offers.at(place, row.node.step.how.resources)

    def _answer(self, row: StepState, offer: Offer) -> _Answer:
        if (estimator := row.node.step.function.estimate) is None:
            return _NO_ANSWER
        key = row.node.hash, offer.kind, offer.hardware, *self._rows.input_commits(row.node.hash).values()
        if key not in self._answers:
            self._answers[key] = self._ask(estimator, row, offer)
        return self._answers[key]

    def _ask(self, estimator: Estimator, row: StepState, offer: Offer) -> _Answer:
        function, arguments = row.node.function, Arguments(row.node.step, self._graph, self._rows)
        if offer.hardware is None and estimator.takes_hardware:
            table = f"[hardware.{chip_of(offer.kind)}]"
            fix = f"Give its memory and bfloat16_tflops under {table} in {FILE_NAME}."
            return _Answer(problem=f"Stepwell has no figures for {offer.kind}. {fix}", is_a_fault=True)
        try:
            estimate = estimator(offer.hardware, arguments)
        except NotRun:
            return _Answer(problem=f"The estimate of {function} must wait for an input to finish.")
        except Exception as error:
            return _Answer(problem=f"The estimate of {function} failed. {_told(error)}", is_a_fault=True)
        return _Answer(dataclasses.replace(estimate, rough=estimate.rough or arguments.met_unfinished))

    def _refusal(self, row: StepState, offer: Offer, answer: _Answer) -> str | None:
        # Only on the step's own word: what earlier runs add may come of choices that it would not repeat.
        said, base = answer.estimate, offer.base
        is_sure = said and not said.rough and offer.memory_is_known
        if said and is_sure and base.available and int(said.memory) > base.available:
            return (
                f"{row.node.name} needs {size(int(said.memory))} of memory a chip, and {base.accelerator} "
                f"has {size(base.available)}, which is the most that it may use. Make the step smaller, or "
                "ask for larger hardware."
            )
        if self.settings.budget is not None and base.usd_an_hour is None:
            return (
                f"A budget needs prices, and {row.node.name} would run on {base.accelerator}, which has "
                f'none. Put prices = {{ "{offer.kind}" = DOLLARS_AN_HOUR }} in {FILE_NAME}; 0 will do for '
                "what is free."
            )
        if self.settings.budget is not None and answer.is_a_fault:
            return f"{answer.problem}\nA budget needs a quote: mend that, or leave out the budget."
        return None

    def _share_left(self, row: StepState) -> float:
        hash, attempt = row.node.hash, row.attempts
        inputs = {other: commit.id for other, commit in self._rows.input_commits(hash).items()}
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
        pulse = claim and ledger.read_json(claim.heartbeat)
        if total := ending.progress[1] if ending and ending.progress else pulse and pulse.get("total"):
            return min(1, max(0, saved[-1].step / total))
    return 0


def _told(error: Exception) -> str:
    if isinstance(error, UsageError):
        text = str(error)
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{os.path.basename(frame.filename)}, line {frame.lineno}: {type(error).__name__}: {error}"
    return secrets.mask(text, secrets.apparent_values())
