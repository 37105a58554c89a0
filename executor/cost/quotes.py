"""The predicted time, memory and cost of one step in one place. None means unknown, never 0."""

from dataclasses import dataclass, replace

from executor.declare.estimates import Estimate


@dataclass(frozen=True)
class Quote:
    accelerator: str  # "v5p-8", "H100:4" or "cpu".
    chips: int = 1
    available: int | None = None  # Memory per chip.
    usd_an_hour: float | None = None
    usd_a_gb: float | None = None

    estimate: Estimate | None = None  # The step's own, uncalibrated.
    seconds: float | None = None  # Remaining work only.
    setup_seconds: float = 0
    warm_setup_seconds: float = 0
    memory: int | None = None
    moved_bytes: int = 0
    rough: bool = False
    earlier_runs: int = 0  # How many timings it is based on.
    problem: str | None = None  # Why the step's estimate gave no answer.
    refusal: str | None = None  # Why the step must not start here.

    @property
    def size(self) -> tuple[int, int]:
        """A sort key that orders hardware from small to large."""
        return (self.available or 0) * self.chips, self.chips

    @property
    def fits(self) -> bool:
        return not (self.memory and self.available) or self.memory <= self.available

    @property
    def machine_usd(self) -> float | None:
        if self.usd_an_hour == 0:
            return 0
        if self.usd_an_hour is None or self.seconds is None:
            return None
        return self.usd_an_hour * (self.setup_seconds + self.seconds) / 3600

    @property
    def transfer_usd(self) -> float | None:
        if self.usd_a_gb is None:
            return None if self.moved_bytes else 0
        return self.usd_a_gb * self.moved_bytes / 1e9


@dataclass(frozen=True)
class ExpectedFraction:
    """The fraction of a step that is expected to run, where a sweep may pause or prune it."""

    work: float
    starts: float  # Each start pays for setup.

    def of(self, quote: Quote) -> Quote:
        if quote.seconds is None or self == ExpectedFraction(1, 1):
            return quote
        # Only the first start on a worker is cold.
        warm = min(quote.setup_seconds, quote.warm_setup_seconds)
        return replace(
            quote,
            seconds=quote.seconds * self.work,
            setup_seconds=quote.setup_seconds + warm * (self.starts - 1),
            moved_bytes=round(quote.moved_bytes * min(1, self.starts)),
            rough=True,
        )
