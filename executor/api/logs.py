"""Read or follow a step's log, across its attempts and regions."""

import codecs
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from executor.store.appended import BLOCK_BYTES, read_blocks
from executor.store.drivers import live_drivers
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome
from executor.store.stored_steps import StoredStep

_POLL_SECONDS = 0.5
_LONGEST_LINE = 2**20
_DRIVER_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class LogChunk:
    attempt: int
    region: str
    started: float
    text: str
    state: str | None  # The attempt's state, on its last chunk. Others end with a line, unless it is huge.


def read_logs(ledger: Ledger, hash: str, follow: bool) -> Iterator[LogChunk]:
    attempt = 1
    while attempt <= ledger.latest_attempt(hash, attempt - 1) or (follow and _await(ledger, hash, attempt)):
        if claim := ledger.claim(hash, attempt):
            yield from _chunks(ledger, claim, follow)
        attempt += 1


def _chunks(ledger: Ledger, claim: Claim, follow: bool) -> Iterator[LogChunk]:
    chunk = functools.partial(LogChunk, claim.attempt, claim.region, claim.started)
    decoder, offset, rest = codecs.getincrementaldecoder("utf-8")("replace"), 0, ""
    while True:
        state = StoredStep(claim, ledger.ending(claim.hash, claim.attempt)).state
        for block in read_blocks(ledger.files, claim.log, offset):
            offset += len(block)
            rest += decoder.decode(block)
            if len(block) == BLOCK_BYTES:
                lines, rest = _split(rest)
                yield chunk(lines, None)
        if not follow or state != "running":
            yield chunk(rest + decoder.decode(b"", final=True), state)
            return
        lines, rest = _split(rest)
        yield chunk(lines, None)
        time.sleep(_POLL_SECONDS)


def _split(text: str) -> tuple[str, str]:
    """Split off what can be passed on. Secrets are masked by the line, so only a huge line is cut."""
    end = text.rfind("\n") + 1
    if len(text) - end > _LONGEST_LINE:
        last = max(end, len(text.rstrip("\r")) - 1)  # A progress bar's latest drawing stays behind.
        end = text.rfind("\r", end, last) + 1 or text.rfind(" ", end, last) + 1 or last
    return text[:end], text[end:]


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
