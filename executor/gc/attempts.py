"""Read every attempt in a store, and tell whether it is still current.

The records are read one by one while others write, so each conclusion rests on something that stays true:
an attempt is over if its ending or its holder's death was seen, and replaced if its successor was seen.
"""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from executor.store import checkpoints
from executor.store.leases import is_known_dead
from executor.store.ledger import Ledger
from executor.store.records import Claim, Ending, Outcome, SavedCheckpoint
from executor.store.stored_steps import closure

_TWO_HEARTBEATS_SECONDS = 10


@dataclass(frozen=True)
class Attempt:
    claim: Claim
    ending: Ending | None
    checkpoints: list[SavedCheckpoint]
    stopped: float | None  # When it can last have written. None while it runs.
    is_head: bool  # It is the latest at its hash, and is not retired.
    is_stale: bool = False  # Something upstream of it has been replaced.

    @property
    def commit(self) -> Ending | None:
        return self.ending if self.ending and self.ending.outcome is Outcome.DONE else None

    @property
    def is_current(self) -> bool:
        """Whether a launch would serve its output, or resume from its checkpoints."""
        return self.is_head and not self.is_stale


def read_attempts(ledger: Ledger) -> list[Attempt]:
    """Every attempt in the store, in order within each hash."""
    heads = ledger.heads()
    numbers = [(hash, number + 1) for hash, head in heads.items() for number in range(head.attempt)]
    claims = list(filter(None, ledger.files.each(lambda item: ledger.claim(*item), numbers)))
    latest = {claim.hash: claim.attempt for claim in claims}  # A claim that cannot be read replaces nothing.

    def read(claim: Claim) -> Attempt:
        # In this order: a holder may commit and then exit, and may checkpoint until it has ended.
        is_dead = is_known_dead(claim.holder)
        ending = ledger.ending(claim.hash, claim.attempt)
        stopped = _last_write(ledger, claim, ending) if ending or is_dead else None
        is_head = claim.attempt == latest[claim.hash] and not heads[claim.hash].retired
        return Attempt(claim, ending, checkpoints.recorded(ledger, claim), stopped, is_head)

    attempts = ledger.files.each(read, claims)
    stale = _stale(attempts)
    return [dataclasses.replace(each, is_stale=each.claim.hash in stale) for each in attempts]


def _last_write(ledger: Ledger, claim: Claim, ending: Ending | None) -> float:
    if ending and ending.outcome is not Outcome.LOST:
        return ending.ended
    # The loss may have been noticed weeks later.
    silent = (ledger.read_json(claim.heartbeat) or {}).get("time", claim.started) + _TWO_HEARTBEATS_SECONDS
    return min(silent, ending.ended) if ending else silent


def _stale(attempts: list[Attempt]) -> set[str]:
    current = {(each.claim.hash, each.claim.id) for each in attempts if each.is_head}
    replaced = {(each.claim.hash, each.claim.id) for each in attempts} - current
    built_on = defaultdict(list)
    for claim in (each.claim for each in attempts if each.is_head):
        for commit in claim.inputs.items():
            built_on[commit].append((claim.hash, claim.id))
    return {hash for hash, _ in closure(replaced, built_on) & current}
