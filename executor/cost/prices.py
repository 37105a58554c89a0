"""Looks up prices in stepwell.toml, and adds up what past attempts have cost."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from executor.config.settings import Settings
from executor.hardware.accelerators import Demand, chip_of, is_tpu_slice, kind_of
from executor.store.heartbeat import Status
from executor.store.ledger import Ledger
from executor.store.records import Claim, Ending, Outcome


def usd_an_hour(settings: Settings, region: str, wanted: Demand) -> float | None:
    """The hourly price of `wanted`. A region's price overrides the general one, and a slice's a chip's.

    Given prices for several counts, such as "H100" and "H100:8", it uses the largest that a host fills.
    """
    own = settings.regions[region].prices if region in settings.regions else {}
    per_host = wanted.chips or wanted.cpus
    for prices in (own, settings.prices):
        each: dict[int, float] = {}
        for name, usd in prices.items():
            kind, _, count = name.partition(":")
            if not is_tpu_slice(kind):
                if chip_of(kind) == chip_of(wanted.kind):
                    each[int(count or 1)] = usd / int(count or 1)
            elif kind_of(kind) == wanted.kind:
                return usd / int(count or 1)
        if each:
            return each[max((n for n in each if n <= per_host), default=min(each))] * wanted.hosts * per_host
    return None


def dollars(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 0.1 or usd == 0 else f"${usd:.2g}" if usd >= 1e-4 else "<$0.0001"


@dataclass(frozen=True)
class Cost:
    """A sum of charges, some of which may be unpriced."""

    known: float = 0
    unpriced: int = 0

    @classmethod
    def of(cls, charges: Iterable[float | None]) -> "Cost":
        every = list(charges)
        return cls(sum(filter(None, every)), every.count(None))

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.known + other.known, self.unpriced + other.unpriced)

    @property
    def usd(self) -> float | None:
        return None if self.unpriced else self.known

    def __str__(self) -> str:
        if self.unpriced:
            return f"{dollars(self.known)} + unknown" if self.known else "unknown"
        return dollars(self.known)


def transfer_charges(claim: Claim, ending: Ending | None) -> list[float | None]:
    if not (ending and ending.moved_bytes):
        return []
    return [None if claim.usd_a_gb is None else claim.usd_a_gb * ending.moved_bytes / 1e9]


def charges(ledger: Ledger, latest: Claim, latest_ending: Ending | None) -> list[float | None]:
    """The cost of every attempt at a step so far, however it ended, at the prices that it recorded."""
    attempts = [
        (claim, ledger.ending(latest.hash, number))
        for number in range(1, latest.attempt)
        if (claim := ledger.claim(latest.hash, number))
    ]
    found: list[float | None] = []
    for claim, ending in [*attempts, (latest, latest_ending)]:
        if claim.kept:  # It ran nothing.
            continue
        rate = claim.usd_an_hour
        found.append(rate and rate * max(0, _last_alive(ledger, claim, ending) - claim.started) / 3600)
        found += transfer_charges(claim, ending) + _service_charges(ledger, claim, ending)
    return found


def _service_charges(ledger: Ledger, claim: Claim, ending: Ending | None) -> list[float | None]:
    if ending and (ending.charges or ending.outcome is Outcome.DONE):
        return ending.charges
    return Status.in_heartbeat(ledger.files.read(claim.heartbeat)).charges  # Another may have ended it.


def _last_alive(ledger: Ledger, claim: Claim, ending: Ending | None) -> float:
    if ending and ending.outcome is not Outcome.LOST:
        return ending.ended
    # A loss may be recorded days later, or not yet, so bill up to the last heartbeat.
    beat = (ledger.read_json(claim.heartbeat) or {}).get("time", claim.started)
    latest = ending.ended if ending else time.time()
    return latest if latest - beat < claim.lease_seconds else beat
