"""Read the endings of many commits from a copy that this machine keeps, since they never change."""

from collections.abc import Collection, Mapping

from executor.store.derived import MANY, Derived
from executor.store.ledger import Commit, Ledger
from executor.store.records import Ending


def endings_of(ledger: Ledger, commits: Mapping[str, Commit]) -> list[Ending]:
    """The readable endings of these commits."""
    known = _copy(ledger).read()
    kept = {hash: Ending.from_bytes(known.get(_key(hash, commit))) for hash, commit in commits.items()}
    missing = [hash for hash, ending in kept.items() if not ending]
    read = ledger.files.each(lambda hash: ledger.ending(hash, commits[hash].attempt), missing)
    remember_endings(ledger, new := [it for it in read if it and it.id == commits[it.hash].id])
    return [*filter(None, kept.values()), *new]


def remember_endings(ledger: Ledger, endings: Collection[Ending]) -> None:
    """Keep a copy of these, if they are many and each would take a request."""
    if len(endings) >= MANY and not ledger.files.local(""):
        _copy(ledger).update({_key(ending.hash, ending): ending.to_bytes() for ending in endings})


def _copy(ledger: Ledger) -> Derived:
    return Derived("endings", ledger.files.root)


def _key(hash: str, commit: Commit | Ending) -> str:
    return f"{hash[:16]}.{commit.attempt}.{commit.id}"
