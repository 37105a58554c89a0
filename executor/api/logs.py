"""Read or follow a step's log, across its attempts and regions."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from executor.store.appended import read_appended
from executor.store.drivers import live_drivers
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome
from executor.store.stored_steps import StoredStep

_POLL_SECONDS = 0.5
_DRIVER_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class LogChunk:
    attempt: int
    region: str
    started: float
    text: str
    state: str | None  # The attempt's state, on its last chunk. Earlier chunks end with a whole line.


def read_logs(ledger: Ledger, hash: str, follow: bool) -> Iterator[LogChunk]:
    attempt = 1
    while attempt <= ledger.latest_attempt(hash, attempt - 1) or (follow and _await(ledger, hash, attempt)):
        if claim := ledger.claim(hash, attempt):
            yield from _chunks(ledger, claim, follow)
        attempt += 1


def _chunks(ledger: Ledger, claim: Claim, follow: bool) -> Iterator[LogChunk]:
    offset = 0
    while True:
        state = StoredStep(claim, ledger.ending(claim.hash, claim.attempt)).state
        is_last = not follow or state != "running"
        data = read_appended(ledger.files, claim.log, offset)
        data = data if is_last else data[: data.rfind(b"\n") + 1]
        offset += len(data)
        text = data.decode(errors="replace")
        yield LogChunk(claim.attempt, claim.region, claim.started, text, state if is_last else None)
        if is_last:
            return
        time.sleep(_POLL_SECONDS)


def _await(ledger: Ledger, hash: str, attempt: int) -> bool:
    """Wait for this attempt to be claimed, for as long as some driver may still start it."""
    before = ledger.ending(hash, attempt - 1)
    if before and before.outcome is Outcome.DONE:
        return False
    wanted = time.monotonic()
    while ledger.latest_attempt(hash, attempt - 1) < attempt:
        drivers = live_drivers(ledger)
        if not before or before.outcome is Outcome.PAUSED or any(hash in each.waiting for each in drivers):
            wanted = time.monotonic()
        if not drivers or time.monotonic() - wanted > _DRIVER_TIMEOUT_SECONDS:
            return False
        time.sleep(_POLL_SECONDS)
    return True
