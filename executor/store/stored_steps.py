"""How steps stand, told from the store alone, for those who have no graph at hand."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from executor.store.leases import is_known_dead
from executor.store.ledger import Head, Ledger
from executor.store.records import Claim, Ending, Outcome


@dataclass(frozen=True)
class StoredStep:
    """The latest attempt at a hash. It is `stale` if it, or anything upstream of it, has been replaced."""

    claim: Claim
    ending: Ending | None
    stale: bool = False

    @property
    def state(self) -> str:
        if self.ending is None:
            return "lost" if is_known_dead(self.claim.holder) else "running"
        return (
            "stale" if self.stale or self.ending.outcome is Outcome.SUPERSEDED else str(self.ending.outcome)
        )


def read_steps(ledger: Ledger, hashes: Iterable[str] | None = None) -> dict[str, StoredStep]:
    """An entry for each of `hashes` that was ever attempted, and for all that those were built on."""
    found: dict[str, StoredStep] = {}
    asked: set[str] = set()
    wanted = None if hashes is None else set(hashes)
    while wanted is None or wanted:
        heads = ledger.heads(wanted)
        entries = ledger.files.each(lambda item: _read(ledger, *item), heads.items())
        found |= {entry.claim.hash: entry for entry in entries if entry}
        asked |= heads.keys() | (wanted or set())
        wanted = {other for entry in entries if entry for other in entry.claim.inputs} - asked
    return found | {
        hash: StoredStep(found[hash].claim, found[hash].ending, stale=True) for hash in _stale(found)
    }


def _read(ledger: Ledger, hash: str, head: Head) -> StoredStep | None:
    claim = ledger.claim(hash, head.attempt)
    return StoredStep(claim, ledger.ending(hash, head.attempt), stale=head.retired) if claim else None


def _stale(entries: dict[str, StoredStep]) -> set[str]:
    dependents, stack = defaultdict(list), [hash for hash, entry in entries.items() if entry.stale]
    for hash, entry in entries.items():
        for other, commit in entry.claim.inputs.items():
            dependents[other].append(hash)
            if other not in entries or entries[other].claim.id != commit:
                stack.append(hash)
    stale: set[str] = set()
    while stack:
        if (hash := stack.pop()) not in stale:
            stale.add(hash)
            stack += dependents[hash]
    return stale
