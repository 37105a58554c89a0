"""What launches leave in the store about why they ran their steps."""

import json
import time
from collections.abc import Iterator
from itertools import batched
from typing import Any

from executor.store import space
from executor.store.ledger import Ledger

_READ_AT_ONCE = 32


def record(ledger: Ledger, reasons: dict[str, Any], redone: dict[str, str]) -> None:
    """`redone` has the marks of the edited steps whose work could have been kept."""
    for folder, content in (("reasons", reasons), ("redone", redone)):
        if content:
            with space.unless_full():  # That is for the steps to report.
                ledger.files.write(f"{folder}/{time.time_ns()}.json", json.dumps(content).encode())


def reasons_for(ledger: Ledger, hash: str) -> Iterator[dict[str, Any]]:
    """What each launch that set out to run a step said of it, newest first."""
    return (content[hash] for _, content in _read(ledger, "reasons") if hash in content)


def redone_since(ledger: Ledger, since: int) -> dict[str, tuple[int, str]]:
    """When a launch last left each mark, and what it put in that thing's place."""
    oldest_first = reversed(list(_read(ledger, "redone", since)))
    return {key: (when, successor) for when, marks in oldest_first for key, successor in marks.items()}


def _read(ledger: Ledger, folder: str, since: int = 0) -> Iterator[tuple[int, Any]]:
    stems = (name.removesuffix(".json") for name in ledger.files.names(folder))
    times = sorted(int(stem) for stem in stems if stem.isdigit() and int(stem) > since)
    for batch in batched(reversed(times), _READ_AT_ONCE):
        yield from ledger.files.each(
            lambda when: (when, ledger.read_json(f"{folder}/{when}.json") or {}), batch
        )
