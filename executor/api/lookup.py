"""Find the one step that a user means, from the launches and records in a store."""

import re
import sys
from itertools import islice

from executor.errors import UsageError
from executor.store.launches import Launch, read_launches
from executor.store.ledger import Ledger
from executor.store.names import aliases, is_match
from executor.store.stored_steps import read_steps
from stepwell_common.text import suggest, table

_MOST_LISTED = 20
_LAUNCHES_COMPARED = 30  # Only for a note, so a store's whole past need not be read.


def find_step(ledger: Ledger, word: str) -> str:
    if found := _by_hash(ledger, word, min_digits=12):  # As hashes are printed. This reads no launch.
        return found
    known: set[str] = set()
    for launch in (launches := read_launches(ledger)):
        if named := _by_name(launch, word):
            found = _only(word, named)
            if any(_by_name(each, word).keys() - {found} for each in islice(launches, _LAUNCHES_COMPARED)):
                note = f"{word} is {found[:12]} in its latest launch. `stepwell status` lists the others."
                print(note, file=sys.stderr)
            return found
        known.update(*_aliases(launch).values())
    if found := _by_hash(ledger, word, min_digits=4):
        return found
    raise UsageError(f"The store {ledger.files.root} has no step {word!r}. {suggest(word, known)}")


def _by_hash(ledger: Ledger, word: str, min_digits: int) -> str | None:
    prefix = word.rpartition("-")[2]  # An output's folder is called NAME-HASH.
    if len(prefix) < min_digits or not re.fullmatch("[0-9a-f]+", prefix):
        return None
    hashes = {name[:64] for name in ledger.files.names(f"records/{prefix[:2]}") if name.startswith(prefix)}
    names = {hash: step.claim.name for hash, step in read_steps(ledger, hashes).items() if hash in hashes}
    return _only(word, names) if names else None


def _by_name(launch: Launch, word: str) -> dict[str, str]:
    """The full name of each matching step, by hash. A full name wins over any alias."""
    exact = {hash: name for hash, (name, _) in launch.steps.items() if name == word}
    return exact or {h: launch.steps[h][0] for h, names in _aliases(launch).items() if is_match(word, names)}


def _aliases(launch: Launch) -> dict[str, set[str]]:
    """In a sweep, a step that members share also goes by MEMBER/STEP for each of them."""
    found = {hash: aliases(name, function) for hash, (name, function) in launch.steps.items()}
    for member in launch.members:
        for hash in member.steps if member.group else ():
            name = launch.steps[hash][0]
            found[hash].add(f"{member.name}/{name.rpartition('/')[2]}")
            if name.startswith(f"{member.name}/"):
                found[hash].add(member.name)
    return found


def _only(word: str, candidates: dict[str, str]) -> str:
    if len(candidates) != 1:
        listed = table([["", hash[:12], name] for hash, name in list(candidates.items())[:_MOST_LISTED]])
        raise UsageError(
            f"{word!r} matches {len(candidates)} steps. Name one, or give the start of its hash:\n{listed}"
        )
    return next(iter(candidates))
