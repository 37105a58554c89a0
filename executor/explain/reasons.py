"""Stores and reads each launch's reasons for running its steps."""

import json
import time
from collections.abc import Iterator
from itertools import batched
from typing import Any

from executor.store import space
from executor.store.ledger import Ledger

_BATCH_SIZE = 32


def record(ledger: Ledger, reasons: dict[str, Any], redone: dict[str, str]) -> None:
    """Save a launch's reasons, and the `redone` marks of the steps that it reran but could have kept."""
    for folder, content in (("reasons", reasons), ("redone", redone)):
        if content:
            with space.unless_full():  # The steps will report a full disk.
                ledger.files.write(f"{folder}/{time.time_ns()}.json", json.dumps(content).encode())


def reasons_for(ledger: Ledger, hash: str) -> Iterator[dict[str, Any]]:
    """Yield each launch's reason for running a step, newest first."""
    return (content[hash] for _, content in _read(ledger, "reasons") if hash in content)


def redone_since(ledger: Ledger, since: int) -> dict[str, tuple[int, str]]:
    """For each mark left after `since`, return its latest time and what replaced the marked code or step."""
    oldest_first = reversed(list(_read(ledger, "redone", since)))
    return {key: (when, successor) for when, marks in oldest_first for key, successor in marks.items()}


def _read(ledger: Ledger, folder: str, since: int = 0) -> Iterator[tuple[int, Any]]:
    stems = (name.removesuffix(".json") for name in ledger.files.names(folder))
    times = sorted(int(stem) for stem in stems if stem.isdigit() and int(stem) > since)
    for batch in batched(reversed(times), _BATCH_SIZE):
        yield from ledger.files.each(
            lambda when: (when, ledger.read_json(f"{folder}/{when}.json") or {}), batch
        )
