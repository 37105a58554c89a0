"""Read the records of many commits at once, from a copy that this machine keeps.

A listing names each commit, and its records never change. The copy of a claim lacks its identity, provenance
and holder, which are most of its size.
"""

import json
import marshal
from collections.abc import Iterable, Mapping

from executor.store.derived import Derived
from executor.store.ledger import Commit, Ledger
from executor.store.records import Claim, Ending

MANY = 32  # Fewer are read from the store as quickly.
_MAX_RECORD_BYTES = 2**16


def claims_of(ledger: Ledger, commits: Mapping[str, Commit]) -> dict[str, Claim]:
    """The readable claims of these commits, by hash, perhaps abridged."""
    found = _recall(ledger, Claim, commits)
    read = ledger.files.each(lambda hash: ledger.claim(hash, commits[hash].attempt), commits.keys() - found)
    return found | remember(ledger, Claim, filter(None, read))


def endings_of(ledger: Ledger, commits: Mapping[str, Commit]) -> dict[str, Ending]:
    """The readable endings of these commits, by hash."""
    found = _recall(ledger, Ending, commits)
    read = ledger.files.each(lambda hash: ledger.ending(hash, commits[hash].attempt), commits.keys() - found)
    return found | remember(ledger, Ending, (it for it in read if it and it.id == commits[it.hash].id))


def remember[R: (Claim, Ending)](ledger: Ledger, kind: type[R], records: Iterable[R]) -> dict[str, R]:
    """Keep a copy of these records, if they are many. Returns them by hash."""
    by_hash = {record.hash: record for record in records}
    if len(by_hash) >= MANY:
        entries = {_key(hash, record): _encode(record) for hash, record in by_hash.items()}
        _copy(ledger, kind).update({key: it for key, it in entries.items() if len(it) <= _MAX_RECORD_BYTES})
    return by_hash


def _recall[R: (Claim, Ending)](ledger: Ledger, kind: type[R], commits: Mapping[str, Commit]) -> dict[str, R]:
    known = _copy(ledger, kind).read() if len(commits) >= MANY else {}
    entries = ((hash, known.get(_key(hash, commit))) for hash, commit in commits.items())
    return {hash: kind.from_json(marshal.loads(entry)) for hash, entry in entries if entry}


def _copy(ledger: Ledger, kind: type) -> Derived:
    return Derived(kind.__name__.lower(), ledger.files.root, [__file__])


def _key(hash: str, commit: Commit | Claim | Ending) -> str:
    return f"{hash[:16]}.{commit.attempt}.{commit.id}"


def _encode(record: Claim | Ending) -> bytes:
    left_out: dict[str, object] = (
        {"identity": {}, "provenance": {}, "holder": {}} if isinstance(record, Claim) else {}
    )
    return marshal.dumps(json.loads(json.dumps(vars(record) | left_out, default=vars)))
