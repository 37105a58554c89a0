"""Giving one attempt's work to another, with no copy: for `keep`, early cutoff, and going back to a variant.

The new attempt gets a claim and an ending like any other. They point to the old attempt's folder and repeat
its commit id, so regional copies stay valid, and so does whatever was built on it.
"""

import dataclasses
import json
import time
from collections.abc import Collection
from typing import Any

from executor.errors import StoreError
from executor.store import checkpoints
from executor.store.leases import Observer, this_holder
from executor.store.ledger import Ledger
from executor.store.records import Claim, Ending, Kept, Outcome
from executor.store.stored_steps import StoredStep

_CARRIED_OVER = ("files", "digests", "stamps", "result", "progress", "devices", "reads")


def reuse(ledger: Ledger, old: StoredStep, edits: list[str], **changes: Any) -> Ending | None:
    """Record `old`'s work under a claim with these `changes`. Returns None if another got there first."""
    was = old.claim
    maker, seconds = was.kept.maker if was.kept else was.hash, work_seconds(ledger, old) or 0
    kept = Kept(was.hash, was.attempt, maker, was.folder, seconds, edits)
    claim = dataclasses.replace(was, holder=this_holder(), started=time.time(), kept=kept, **changes)

    def is_this_reuse(other: Claim | None) -> bool:
        return other is not None and (other.kept, other.inputs) == (claim.kept, claim.inputs)

    # No work happens between claim and ending, so anyone may finish one that was interrupted.
    last = ledger.claim(claim.hash, claim.attempt - 1) if claim.attempt > 1 else None
    is_open = last is not None and not ledger.has_ended(last)
    if last and is_open and is_this_reuse(last):
        claim = last
    elif (last and is_open and not Observer(ledger).look(last.hash, last.attempt, time.monotonic())) or not (
        ledger.acquire(claim) or is_this_reuse(ledger.claim(claim.hash, claim.attempt))
    ):
        return None
    if (made := old.ending) and made.outcome in (Outcome.DONE, Outcome.PAUSED):
        ending = claim.ending(made.outcome, **{name: getattr(made, name) for name in _CARRIED_OVER})
    else:
        ending = claim.ending(Outcome.STOPPED, progress=made and made.progress)
    winner = ledger.end(ending)
    return winner if winner.outcome is ending.outcome else None


def work_seconds(ledger: Ledger, step: StoredStep) -> float | None:
    """Total runtime of an attempt and those it resumed. None if it left no output or checkpoint."""
    has_output = step.ending and step.ending.outcome in (Outcome.DONE, Outcome.PAUSED)
    if not (has_output or checkpoints.saved_by(ledger, step.claim)):
        return None
    claim: Claim | None = step.claim
    seconds = 0.0
    while claim and claim.origin == step.claim.origin:
        if claim.kept:
            return seconds + claim.kept.seconds
        ending = step.ending if claim is step.claim else ledger.ending(claim.hash, claim.attempt)
        if ending and ending.outcome is not Outcome.LOST:
            seconds += max(0, ending.ended - claim.started)
        else:  # Its loss may have been noticed days later.
            seconds += max(0, (ledger.read_json(claim.heartbeat) or {}).get("time", 0) - claim.started)
        claim = ledger.claim(claim.hash, claim.attempt - 1) if claim.attempt > 1 else None
    return seconds


def reads_of(ledger: Ledger, step: StoredStep) -> str | None:
    """The reads that must still hold for any of an attempt's work to be of use."""
    if step.state != "done" and (saved := checkpoints.saved_by(ledger, step.claim)):
        return saved[0].reads
    return step.ending.reads if step.ending else None


def find_commit(ledger: Ledger, hash: str, id: str) -> Ending | None:
    """The ending that made a commit, even if it has been retired."""
    endings = (ledger.ending(hash, attempt) for attempt in range(ledger.latest_attempt(hash), 0, -1))
    return next((each for each in endings if each and each.id == id and each.outcome is Outcome.DONE), None)


def result_text(made: Ending, ignored: Collection[str]) -> str:
    """A result as its readers see it, in order, less the keys that its step declares to be `notes`."""
    if ignored and isinstance(made.result, dict):
        return json.dumps({key: value for key, value in made.result.items() if key not in ignored})
    return json.dumps(made.result)


def same_output(ledger: Ledger, old: Ending | None, new: Ending | None, ignored: Collection[str]) -> bool:
    """Whether two commits have the same result and files. Files with no digest on record are read."""
    if not (
        old and new and old.files == new.files and result_text(old, ignored) == result_text(new, ignored)
    ):
        return False

    def digest_of(made: Ending, name: str) -> str:
        return made.digests.get(name) or ledger.home(made.store).sha256(f"{made.folder}/{name}")

    try:
        return all(digest_of(old, name) == digest_of(new, name) for name in new.files)
    except (OSError, StoreError):
        return False
