"""Copy files into a region's store: once for all readers, verified, and visible only when complete.

A copy is made under the same protocol as a step's output, with its own records in the region's store.
"""

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from executor.errors import StoreError
from executor.store.bucket import open_files
from executor.store.cache import cache_folder
from executor.store.digests import digest
from executor.store.files import Files
from executor.store.heartbeat import Heartbeat
from executor.store.leases import Observer, this_holder
from executor.store.ledger import Ledger
from executor.store.manifests import Manifest, backdate, describe, digest_files, verify
from executor.store.records import Claim, Ending, Outcome, new_id
from executor.store.views import extras, without_clutter

_POLL_SECONDS = 0.5

type Fill = Callable[[Files, str], Manifest]  # Writes files into a folder, and describes them.


class Copier:
    """Copies into one store, and counts the bytes that it moved itself."""

    def __init__(self, store: str, lease_seconds: float) -> None:
        self.files = open_files(store)
        self.moved = 0
        self._ledger, self._lease_seconds = copy_ledger(store), lease_seconds

    def folder(
        self,
        id: str,
        name: str,
        home: Files,
        folder: str,
        sizes: dict[str, int],
        digests: Mapping[str, str] | None = None,
    ) -> str:
        """Copy `folder` from `home` unless it is here already, and return its key in this store."""
        if home.root == self.files.root or not sizes:
            return folder

        def damaged(file: str) -> StoreError:
            return StoreError(
                f"{home.url(f'{folder}/{file}')} is damaged. Run the command again to rebuild it."
            )

        def relay(file: str, into: str) -> str:
            with tempfile.TemporaryDirectory(dir=cache_folder("scratch")) as scratch:
                if not (local := home.local(folder)):
                    home.fetch(folder, [file], local := Path(scratch))
                if (local / file).stat().st_size != sizes[file]:
                    raise damaged(file)
                sent = send(local, file, self.files, into)
            if digests and digests[file] != sent:
                raise damaged(file)
            return sent

        def fill(target: Files, into: str) -> Manifest:
            if target.copy_on_server(home, folder, sizes, into):  # Whoever fetches a file checks its digest.
                return Manifest(sizes, dict(digests or {}))
            return Manifest(sizes, {file: relay(file, into) for file in sizes})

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
            sent = fill(self.files, claim.folder)
            if local := self.files.local(claim.folder):
                backdate(local, sent.files)
            manifest = describe(self.files, claim.folder, sent.files, sent.digests)
            ending = claim.ending(Outcome.DONE, **vars(manifest))
        finally:
            heartbeat.stop()
            self._ledger.end(ending, durable=True)
        if problem := _damage(self.files, ending):
            raise StoreError(f"The {claim.name} in {self.files.root} is not as it was written: {problem}.")
        self.moved += sum(ending.files.values())


def send(source: Path, name: str, target: Files, folder: str) -> str:
    """Upload one file. Returns its digest, once the upload is seen to have the same."""
    target.publish(source, folder, [name])
    sent = digest_files(source, {name: (source / name).stat().st_size})[name]
    if not target.checks_uploads and sent != target.sha256(f"{folder}/{name}"):
        raise StoreError(
            f"{target.url(f'{folder}/{name}')} differs from what was sent. Run the command again."
        )
    return sent


def existing(store: str, id: str) -> Ending | None:
    ledger = copy_ledger(store)
    ending = ledger.ending(digest(id), ledger.latest_attempt(digest(id)))
    return ending if ending and _is_usable(ledger, ending) else None


def _is_usable(ledger: Ledger, ending: Ending) -> bool:
    counts = ending.outcome is Outcome.DONE and not ledger.is_retired(ending.hash, ending.attempt)
    return counts and not _damage(ledger.files, ending)


def _damage(files: Files, copy: Ending) -> str | None:
    if added := without_clutter(extras(files, copy.folder, copy.files)):
        return f"{added[0]} was added"
    return verify(files, copy.folder, Manifest(copy.files, copy.digests, copy.stamps))


def copy_ledger(store: str) -> Ledger:
    return Ledger(open_files(store), "copies")
