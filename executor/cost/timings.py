"""Records recent runtimes per function and hardware, and calibrates estimates against them.

Each function has one small file, so a lookup is one read however large the store is. Two drivers that
rewrite a file at once can lose each other's timings, which costs only a little accuracy.
"""

import contextlib
import dataclasses
import json
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from executor.declare.estimates import Estimate
from executor.errors import StoreError
from executor.store.digests import digest
from executor.store.ledger import Ledger
from executor.store.records import Usage

_MAX_TIMINGS = 8
_SMOKE_TEST_SECONDS = 10
_SMOKE_TEST_RATIO = 50

type Program = tuple[str, ...]


@dataclass(frozen=True)
class Timing:
    """The measured usage of one attempt, with its estimate and the id of the function that made that."""

    usage: Usage
    estimate: Estimate | None = None
    estimator: str | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Timing":
        estimate = values["estimate"] and Estimate(**values["estimate"])
        return cls(Usage.from_json(values["usage"]), estimate, values["estimator"])


class Timings:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._stored: dict[Program, dict[str, list[Timing]]] = {}
        self._unsaved: dict[Program, dict[str, deque[Timing]]] = {}

    def runs(self, program: Program, hardware: str) -> list[Timing]:
        if program not in self._stored:
            self._stored[program] = self._read(program)
        unsaved = self._unsaved.get(program, {}).get(hardware, ())
        return [*self._stored[program].get(hardware, ()), *unsaved][-_MAX_TIMINGS:]

    def add(self, program: Program, hardware: str, run: Timing) -> None:
        if program not in self._unsaved:
            self._unsaved[program] = defaultdict(lambda: deque(maxlen=_MAX_TIMINGS))
        self._unsaved[program][hardware].append(run)

    def save(self) -> None:
        for program, unsaved in self._unsaved.items():
            with contextlib.suppress(OSError, StoreError):  # The steps will report a failing store.
                stored = self._stored[program] = self._read(program)
                stored |= {hardware: self.runs(program, hardware) for hardware in unsaved}
                self._ledger.files.write(_key(program), json.dumps(stored, default=vars).encode())
        self._unsaved.clear()

    def _read(self, program: Program) -> dict[str, list[Timing]]:
        stored = self._ledger.read_json(_key(program)) or {}
        return {hardware: list(map(Timing.from_json, runs)) for hardware, runs in stored.items()}


def _key(program: Program) -> str:
    return f"timings/{digest(list(program))[:16]}.json"


def median_estimate(runs: Sequence[Timing]) -> Estimate:
    """Estimate a step that has no estimate function. Earlier runs may differ in size, so this is rough."""
    usages = [run.usage for run in runs]
    cold, warm = (
        [each.setup_seconds for each in usages if each.setup_seconds is not None and each.warm == is_warm]
        for is_warm in (False, True)
    )
    return Estimate(
        seconds=statistics.median(each.seconds / (each.share or 1) for each in usages),
        setup_seconds=statistics.median(cold or warm or [0]),
        warm_setup_seconds=statistics.median(warm or cold or [0]),
        memory=max(each.memory or 0 for each in usages),
        rough=True,
    )


def calibrated(estimate: Estimate, runs: Sequence[Timing]) -> Estimate:
    """Correct `estimate` by the error that the same estimator made on `runs`.

    Work and setup are scaled separately: a short run is mostly setup, and a long run mostly work.
    """
    work: list[tuple[float, float]] = []
    setups: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    shortfall = 0
    for usage, predicted in ((run.usage, run.estimate) for run in runs if run.estimate):
        # Additive, since a ratio would scale up the interpreter's own memory.
        shortfall = max(shortfall, (usage.memory or 0) - int(predicted.memory))
        if _is_smoke_test(usage, predicted, estimate):
            continue
        work_guess = predicted.seconds * (usage.share or 1)
        setup_guess = (predicted.warm_setup_seconds or 0) if usage.warm else predicted.setup_seconds
        setup, seconds = usage.setup_seconds, usage.seconds
        if setup is None:  # Only the total was measured, so split it as predicted.
            setup = seconds * setup_guess / (setup_guess + work_guess) if setup_guess else 0
            seconds -= setup
        work.append((work_guess, seconds))
        setups[usage.warm].append((setup_guess, setup))
    return dataclasses.replace(
        estimate,
        seconds=_scaled(estimate.seconds, work),
        setup_seconds=_scaled(estimate.setup_seconds, setups[False]),
        warm_setup_seconds=_scaled(estimate.warm_setup_seconds or 0, setups[True] or setups[False]),
        memory=int(estimate.memory) + shortfall,
    )


def _is_smoke_test(usage: Usage, predicted: Estimate, estimate: Estimate) -> bool:
    """Whether a run was so short that it mostly timed imports, which must not be scaled up."""
    is_brief = usage.setup_seconds is None and usage.seconds < _SMOKE_TEST_SECONDS
    return is_brief and estimate.seconds > _SMOKE_TEST_RATIO * predicted.seconds


def _scaled(seconds: float, pairs: list[tuple[float, float]]) -> float:
    """Scale by measured over predicted time. A ratio of sums gives short, noisy runs less weight."""
    if not pairs:
        return seconds
    predicted, measured = map(sum, zip(*pairs, strict=True))
    return seconds * measured / predicted if predicted else seconds + measured / len(pairs)
