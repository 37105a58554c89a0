"""Records of launches, which give names to hashes. Results are keyed by hash, so lookups start here."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from executor.errors import StoreError
from executor.store.digests import digest
from executor.store.ledger import Ledger
from executor.store.records import Record
from stepwell_common import secrets

_FEW_RUNS = 20


@dataclass(frozen=True)
class Member:
    """One run, as reports see it: one config and all the steps that it leads to."""

    name: str
    config: dict[str, Any]
    steps: list[str]  # Each after its inputs.
    group: str | None = None
    optional: list[str] = field(default_factory=list)  # Steps that only a sweep's winner runs.

    @property
    def id(self) -> str:
        return _id_of(*self.steps)

    def scrubbed(self) -> Self:
        name = " ".join(secrets.scrub(secrets.mask(self.name).split(" ")))
        return type(self)(name, secrets.scrub(self.config), self.steps, self.group, self.optional)


@functools.lru_cache(maxsize=2**17)
def _id_of(*steps: str) -> str:
    return digest(sorted(steps))[:16]


@dataclass(frozen=True)
class Launch(Record):
    name: str
    steps: dict[str, list[str]]  # The name and function of each hash.
    members: list[Member]
    directory: str = ""  # The working directory, by which gc tells whose launch it was.

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return super().from_json(values | {"members": [Member(**member) for member in values["members"]]})


def record_launch(ledger: Ledger, launch: Launch) -> bool:
    """Make `launch` the latest, unless it is so already. Returns whether `runs/` may lack something of it."""
    data = dataclasses.replace(launch, directory=os.getcwd()).to_bytes()
    suffix = f"-{digest(data.decode())[:16]}.json"
    earlier = sorted(ledger.files.names("launches"))
    if earlier and earlier[-1].endswith(suffix):
        return False
    # A store that cannot be written can still serve what it has.
    with contextlib.suppress(OSError, StoreError):
        ledger.files.write(f"launches/{time.time_ns()}{suffix}", data)
        for name in (name for name in earlier if name.endswith(suffix)):
            ledger.files.remove(f"launches/{name}")
        return not _are_published(ledger, launch.members)
    return False


def _are_published(ledger: Ledger, members: list[Member]) -> bool:
    """Whether a script's many runs all exist. Publishing reads every record: too much for a mere rename."""
    if len(members) <= _FEW_RUNS or any(member.group for member in members):
        return False
    return {member.id for member in members} <= set(ledger.files.names("runs"))


def read_launches(ledger: Ledger) -> Iterator[Launch]:
    """Every launch in the store, newest first."""
    keys, count = [f"launches/{name}" for name in sorted(ledger.files.names("launches"), reverse=True)], 1
    while keys:  # Most readers stop early, and the rest should not wait for one request at a time.
        yield from filter(None, map(Launch.from_bytes, ledger.files.each(ledger.files.read, keys[:count])))
        keys, count = keys[count:], min(2 * count, 256)
