"""Read every attempt in a store, and tell whether it is still current.

The records are read one by one while others write, so each conclusion rests on something that stays true:
an attempt is over if its ending or its holder's death was seen, and retired if its marker was seen.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from executor.store import checkpoints
from executor.store.leases import is_known_dead
from executor.store.ledger import Ledger
from executor.store.records import Claim, Ending, Outcome, SavedCheckpoint

_TWO_HEARTBEATS_SECONDS = 10


class Attempt(NamedTuple):
    claim: Claim
    ending: Ending | None
    checkpoints: list[SavedCheckpoint]
    stopped: float | None  # When it can last have written. None while it runs.
    is_retired: bool  # It, or a later attempt at its hash, has the marker.
    is_current: bool = True  # Nothing upstream of it is retired either, so a launch could serve it.
    is_void: bool = False  # It is retired, or an input commit that it stands on can never count again.
    is_replaced: bool = False  # It is void, and a current attempt at its hash has finished.
    is_continued: bool = False  # A later attempt has taken over its checkpoints.

    @property
    def commit(self) -> Ending | None:
        return self.ending if self.ending and self.ending.outcome is Outcome.DONE else None

    @property
    def is_resumable(self) -> bool:
        return not (self.commit or self.is_void or self.is_continued)

    @property
    def key(self) -> tuple[str, int]:
        return self.claim.hash, self.claim.attempt


def read_attempts(ledger: Ledger, abridged: bool = False) -> list[Attempt]:
    """Every attempt in the store, in order within each hash. `abridged` claims take far less memory."""
    heads = ledger.heads()
    numbers = [(hash, number + 1) for hash, head in heads.items() for number in range(head.attempt)]

    def read_claim(number: tuple[str, int]) -> Claim | None:
        claim = ledger.claim(*number)
        return claim.abridged() if claim and abridged else claim

    def read(claim: Claim) -> Attempt:
        # In this order: a holder may commit and then exit, and may checkpoint until it has ended.
        ending = ledger.ending(claim.hash, claim.attempt)
        if is_dead := not ending and is_known_dead(claim.holder):
            ending = ledger.ending(claim.hash, claim.attempt)
        stopped = _last_write(ledger, claim, ending) if ending or is_dead else None
        is_retired = claim.attempt <= heads[claim.hash].retired_up_to
        return Attempt(claim, ending, checkpoints.recorded(ledger, claim), stopped, is_retired)

    attempts = ledger.files.each(read, filter(None, ledger.files.each(read_claim, numbers)))
    stale = _resting_on_retired(attempts, lambda each: True)
    finished = {each.claim.hash for each in attempts if each.commit and each.key not in stale}
    # Until a stale step is replaced, early cutoff may yet carry its commit over.
    void = _resting_on_retired(attempts, lambda each: each.claim.hash in finished)
    continued = _continued(attempts)
    return [
        each._replace(
            is_current=each.key not in stale,
            is_void=each.key in void,
            is_replaced=each.key in void and each.claim.hash in finished,
            is_continued=each.key in continued,
        )
        if each.key in stale or each.key in continued
        else each
        for each in attempts
    ]


def _last_write(ledger: Ledger, claim: Claim, ending: Ending | None) -> float:
    if ending and ending.outcome is not Outcome.LOST:
        return ending.ended
    # The loss may have been noticed weeks later.
    silent = (ledger.read_json(claim.heartbeat) or {}).get("time", claim.started) + _TWO_HEARTBEATS_SECONDS
    return min(silent, ending.ended) if ending else silent


def _resting_on_retired(attempts: list[Attempt], spreads: Callable[[Attempt], bool]) -> set[tuple[str, int]]:
    """The retired attempts, and those on a commit of only such attempts. `spreads` limits the recursion."""
    if not (stack := [each for each in attempts if each.is_retired]):
        return set()
    holders = Counter(each.claim.id for each in attempts)  # Several attempts may repeat one commit id.
    built_on = defaultdict(list)
    for each in attempts:
        for id in each.claim.inputs.values():
            built_on[id].append(each)
    found = set()
    while stack:
        if (each := stack.pop()).key not in found:
            found.add(each.key)
            if each.is_retired or spreads(each):
                holders[each.claim.id] -= 1
                stack += [] if holders[each.claim.id] else built_on[each.claim.id]
    return found


def _continued(attempts: list[Attempt]) -> set[tuple[str, int]]:
    retried = {each.claim.hash for each in attempts if each.claim.attempt > 1}
    attempts = [each for each in attempts if each.claim.hash in retried]
    inherited = {
        (it.claim.hash, saved.id): it.claim.attempt for it in attempts for saved in it.claim.checkpoints
    }
    done = {(it.claim.hash, it.claim.origin): it.claim.attempt for it in attempts if it.commit}
    found = set()
    for each in attempts:
        claim = each.claim
        newest = each.checkpoints[len(claim.checkpoints) :] or each.checkpoints
        heirs = [inherited.get((claim.hash, saved.id), 0) for saved in newest]
        if max([done.get((claim.hash, claim.origin), 0), *heirs]) > claim.attempt:
            found.add(each.key)
    return found
