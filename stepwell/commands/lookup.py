"""Finding the step that a person means: by its name, function, sweep member or the start of its hash."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from executor.cli import flags
from executor.config.settings import load_settings
from executor.errors import StoreError, UsageError
from executor.store.launches import Launch, read_launches
from executor.store.ledger import Ledger
from executor.store.stored_steps import StoredStep, read_steps
from stepwell_common.text import suggest, table

_HASH_PREFIX = re.compile(r"[0-9a-f]+")
_MOST_LISTED = 20
_LAUNCHES_COMPARED = 30  # Only for a note, so a store's whole past need not be read.


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_store_flag(parser)
    flags.add_json_flag(parser)


def add_step_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", help="a name, or the start of a hash")
    add_store_arguments(parser)


def open_store(url: str | None) -> Ledger:
    ledger = Ledger.open(load_settings(store=url).store)
    if not ledger.exists():
        raise UsageError(
            f"There is no store at {ledger.files.root}. Run an experiment first, or name one with --store."
        )
    return ledger


def find_step(ledger: Ledger, word: str) -> str:
    """The hash that `word` names. A name means what it meant in the latest launch that used it."""
    if found := _by_hash(ledger, word, shortest=12):  # As it is printed. No launch need be read for that.
        return found
    known: set[str] = set()
    launches = read_launches(ledger)
    for launch in launches:
        names = _names(launch)
        if word in names:
            found = _only(word, {hash: launch.steps[hash][0] for hash in names[word]})
            recent = islice(launches, _LAUNCHES_COMPARED)
            if any(set(_names(earlier).get(word, [found])) != {found} for earlier in recent):
                print(
                    f"{word} is {found[:12]} in its latest launch. `stepwell status` lists the others.",
                    file=sys.stderr,
                )
            return found
        known |= names.keys()
    if found := _by_hash(ledger, word, shortest=4):
        return found
    raise UsageError(f"The store {ledger.files.root} has no step {word!r}. {suggest(word, known)}")


def _by_hash(ledger: Ledger, word: str, shortest: int) -> str | None:
    if len(prefix := word.rpartition("-")[2]) < shortest or not _HASH_PREFIX.fullmatch(prefix):
        return None
    hashes = {name[:64] for name in ledger.files.names(f"records/{prefix[:2]}") if name.startswith(prefix)}
    entries = read_steps(ledger, hashes)
    names = {hash: entries[hash].claim.name for hash in hashes if hash in entries}
    return _only(word, names) if names else None


def find_entry(ledger: Ledger, hash: str, word: str) -> StoredStep:
    entry = read_steps(ledger, [hash]).get(hash)
    if entry is None:
        raise StoreError(f"{word} has not started yet. See `stepwell status`.")
    return entry


def _names(launch: Launch) -> dict[str, list[str]]:
    exact, loose = defaultdict(list), defaultdict(list)
    for hash, (name, function) in launch.steps.items():
        exact[name].append(hash)
        for alias in {function, name.rpartition("/")[2]}:
            loose[alias].append(hash)
    for alias, hash in _member_aliases(launch):
        loose[alias].append(hash)
    return loose | exact


def _member_aliases(launch: Launch) -> Iterator[tuple[str, str]]:
    for member in launch.members:
        for hash in member.steps if member.group else ():
            name = launch.steps[hash][0]
            yield f"{member.name}/{name.rpartition('/')[2]}", hash
            if name.startswith(f"{member.name}/"):
                yield member.name, hash


def _only(word: str, candidates: dict[str, str]) -> str:
    if len(candidates) != 1:
        listed = table([["", hash[:12], name] for hash, name in list(candidates.items())[:_MOST_LISTED]])
        raise UsageError(
            f"{word!r} fits {len(candidates)} steps. Name one, or give the start of its hash:\n{listed}"
        )
    return next(iter(candidates))
