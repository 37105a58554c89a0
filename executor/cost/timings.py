"""What the latest runs of each function took on each kind of hardware, and what that says of the next.

They lie in one small file for each function, so a look-up is one read however large the store is. Two drivers
that rewrite a file at once can lose each other's runs, which costs only a little accuracy.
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

_LATEST_KEPT = 8
_BRIEF_SECONDS = 10
_FAR_LARGER = 50

type Program = tuple[str, ...]


@dataclass(frozen=True)
class Timing:
    """An attempt that did a known share of its step. `estimator` tells whose code made the estimate."""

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
        return [*self._stored[program].get(hardware, ()), *unsaved][-_LATEST_KEPT:]

    def add(self, program: Program, hardware: str, run: Timing) -> None:
        if program not in self._unsaved:
            self._unsaved[program] = defaultdict(lambda: deque(maxlen=_LATEST_KEPT))
        self._unsaved[program][hardware].append(run)

    def save(self) -> None:
        for program, unsaved in self._unsaved.items():
            with contextlib.suppress(OSError, StoreError):  # A store in trouble is for the steps to report.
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
    """For a step that has no estimate of its own. Nothing says that it is of their size, so this is rough."""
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
    """`estimate`, put right by as much as the same estimator was wrong about `runs`.

    Work and set-up are put right apart: a short run is mostly one, and a long run mostly the other.
    """
    work: list[tuple[float, float]] = []
    setups: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    shortfall = 0
    for usage, said in ((run.usage, run.estimate) for run in runs if run.estimate):
        # As a difference, since a ratio would multiply the interpreter's own memory into a large step's.
        shortfall = max(shortfall, (usage.memory or 0) - int(said.memory))
        if _is_only_a_rehearsal(usage, said, estimate):
            continue
        said_work = said.seconds * (usage.share or 1)
        said_setup = (said.warm_setup_seconds or 0) if usage.warm else said.setup_seconds
        setup, seconds = usage.setup_seconds, usage.seconds
        if setup is None:  # Only the sum was measured, so both were wrong alike.
            setup = seconds * said_setup / (said_setup + said_work) if said_setup else 0
            seconds -= setup
        work.append((said_work, seconds))
        setups[usage.warm].append((said_setup, setup))
    return dataclasses.replace(
        estimate,
        seconds=_scaled(estimate.seconds, work),
        setup_seconds=_scaled(estimate.setup_seconds, setups[False]),
        warm_setup_seconds=_scaled(estimate.warm_setup_seconds or 0, setups[True] or setups[False]),
        memory=int(estimate.memory) + shortfall,
    )


def _is_only_a_rehearsal(usage: Usage, said: Estimate, estimate: Estimate) -> bool:
    """Such a run is mostly imports, which must not be multiplied into a step of real size."""
    is_brief = usage.setup_seconds is None and usage.seconds < _BRIEF_SECONDS
    return is_brief and estimate.seconds > _FAR_LARGER * said.seconds


def _scaled(seconds: float, said_and_measured: list[tuple[float, float]]) -> float:
    """By the ratio of the sums, in which a long run counts for more than a short and noisy one."""
    if not said_and_measured:
        return seconds
    said, measured = map(sum, zip(*said_and_measured, strict=True))
    return seconds * measured / said if said else seconds + measured / len(said_and_measured)
