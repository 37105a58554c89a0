"""Copy files into a region's store: once for all readers, verified, and visible only when complete.

A copy is made under the same protocol as a step's output, with its own records in the region's store.
"""

import hashlib
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from executor.errors import StoreError
from executor.store.bucket import open_files
from executor.store.digests import digest
from executor.store.files import Files, damage
from executor.store.heartbeat import Heartbeat
from executor.store.leases import Observer, this_holder
from executor.store.ledger import Ledger
from executor.store.records import Claim, Ending, Outcome, new_id

_POLL_SECONDS = 0.5

type Fill = Callable[[Files, str], Mapping[str, int]]  # Writes into a folder, and returns the files' sizes.


class Copier:
    """Copies into one store, and counts the bytes that it moved itself."""

    def __init__(self, store: str, lease_seconds: float) -> None:
        self.files = open_files(store)
        self.moved = 0
        self._ledger, self._lease_seconds = copy_ledger(store), lease_seconds

    def folder(self, id: str, name: str, home: Files, folder: str, sizes: Mapping[str, int]) -> str:
        """Copy `folder` from `home` unless it is here already, and return its key in this store."""
        if home.root == self.files.root or not sizes:
            return folder

        def fill(target: Files, into: str) -> Mapping[str, int]:
            for file, size in sizes.items():
                with tempfile.TemporaryDirectory() as scratch:
                    if not (local := home.local(folder)):
                        home.fetch(folder, [file], local := Path(scratch))
                    if (local / file).stat().st_size != size:
                        url = home.url(f"{folder}/{file}")
                        raise StoreError(f"{url} is damaged. Run the command again to rebuild it.")
                    send(local, file, target, into)
            return sizes

        return self.ensure(id, name, fill)

    def ensure(self, id: str, name: str, fill: Fill) -> str:
        """The folder that holds the copy `id`, after making it or waiting for whoever is making it."""
        hash, observer, attempt = digest(id), Observer(self._ledger), 0
        while True:
            attempt = self._ledger.latest_attempt(hash, attempt)
            ending = observer.look(hash, attempt, time.monotonic()) if attempt else None
            if attempt and ending is None:
                time.sleep(_POLL_SECONDS)
            elif ending and _is_usable(self._ledger, ending):
                return ending.folder
            else:
                lease = self._lease_seconds, this_holder(), time.time()
                claim = Claim(hash, attempt + 1, new_id(), f"copy of {name}", "copy", {}, *lease)
                if self._ledger.acquire(claim):
                    self._make(claim, fill)

    def _make(self, claim: Claim, fill: Fill) -> None:
        heartbeat = Heartbeat(self._ledger, claim)
        ending = claim.ending(Outcome.FAILED)
        try:
            ending = claim.ending(Outcome.DONE, files=dict(fill(self.files, claim.folder)))
        finally:
            heartbeat.stop()
            self._ledger.end(ending, durable=True)
        if problem := damage(self.files, ending.folder, ending.files):
            raise StoreError(f"The {claim.name} in {self.files.root} is not as it was written: {problem}.")
        self.moved += sum(ending.files.values())


def send(source: Path, name: str, target: Files, folder: str) -> None:
    """Upload one file, and verify its digest."""
    target.publish(source, folder, [name])
    with open(source / name, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != target.sha256(f"{folder}/{name}"):
            url = target.url(f"{folder}/{name}")
            raise StoreError(f"{url} differs from what was sent. Run the command again.")


def existing(store: str, id: str) -> Ending | None:
    ledger = copy_ledger(store)
    ending = ledger.ending(digest(id), ledger.latest_attempt(digest(id)))
    return ending if ending and _is_usable(ledger, ending) else None


def _is_usable(ledger: Ledger, ending: Ending) -> bool:
    counts = ending.outcome is Outcome.DONE and not ledger.is_retired(ending.hash, ending.attempt)
    return counts and not damage(ledger.files, ending.folder, ending.files)


def copy_ledger(store: str) -> Ledger:
    return Ledger(open_files(store), "copies")
