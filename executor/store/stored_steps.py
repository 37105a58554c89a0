"""Read steps' states from the store alone, with no graph."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from executor.store.leases import is_known_dead
from executor.store.ledger import Head, Ledger
from executor.store.records import Claim, Ending, Outcome


class StoredStep(NamedTuple):
    """The latest attempt at a hash. It is `stale` if it, or anything upstream of it, has been replaced."""

    claim: Claim
    ending: Ending | None
    stale: bool = False

    @property
    def state(self) -> str:
        if self.ending is None:
            return "lost" if is_known_dead(self.claim.holder) else "running"
        is_stale = self.stale or self.ending.outcome is Outcome.SUPERSEDED
        return "stale" if is_stale else str(self.ending.outcome)


def read_steps(
    ledger: Ledger,
    hashes: Iterable[str] | None = None,
    attempts: Mapping[str, int] | None = None,
    heads: Mapping[str, Head] | None = None,
) -> dict[str, StoredStep]:
    """Read each of `hashes` that was ever attempted (by default, all), and everything upstream of them.

    A launch passes the `attempts` that it uses, since someone else's variant may be later. Passing the
    `heads` of `hashes` saves a listing.
    """
    found: dict[str, StoredStep] = {}
    asked: set[str] = set()
    wanted = None if hashes is None else set(hashes)
    while wanted is None or wanted:
        heads = ledger.heads(wanted) if heads is None else heads
        steps = ledger.files.each(
            lambda item: _read(ledger, *item, (attempts or {}).get(item[0])), heads.items()
        )
        found |= {step.claim.hash: step for step in steps if step}
        asked |= heads.keys() | (wanted or set())
        wanted, heads = {other for step in steps if step for other in step.claim.inputs} - asked, None
    return found | {hash: found[hash]._replace(stale=True) for hash in _stale(found)}


def _read(ledger: Ledger, hash: str, head: Head, attempt: int | None) -> StoredStep | None:
    claim = ledger.claim(hash, attempt := attempt or head.attempt)
    return StoredStep(claim, ledger.ending(hash, attempt), attempt <= head.retired_up_to) if claim else None


def _stale(steps: dict[str, StoredStep]) -> set[str]:
    replaced = [hash for hash, step in steps.items() if step.stale] + [
        hash
        for hash, step in steps.items()
        for other, commit in step.claim.inputs.items()
        if other not in steps or steps[other].claim.id != commit
    ]
    dependents = defaultdict(list)
    for hash, step in steps.items() if replaced else ():
        for other in step.claim.inputs:
            dependents[other].append(hash)
    return closure(replaced, dependents)


def closure[T](roots: Iterable[T], neighbours: Mapping[T, Iterable[T]]) -> set[T]:
    """`roots`, and everything that is reachable from them."""
    found, stack = set(), list(roots)
    while stack:
        if (item := stack.pop()) not in found:
            found.add(item)
            stack += neighbours.get(item, ())
    return found
