"""The local folders that an attempt works in. On a disk they are in the store; a bucket gets copies."""

import contextlib
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from executor.cache import cache_folder
from executor.secrets import MASK
from executor.store.files import Files, sizes_in
from executor.store.records import Claim


class Workspace:
    def __init__(self, files: Files, claim: Claim) -> None:
        self._files, self._claim = files, claim
        self._scratch = None if files.local("") else cache_folder("scratch") / claim.id
        self._synced: dict[str, int] = {}
        self._syncing = threading.Lock()

    def path(self, key: str) -> Path:
        return self._scratch / key if self._scratch else Path(self._files.url(key))

    def fresh_folder(self, key: str) -> Path:
        folder = self.path(key)
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        return folder

    def publish(self, key: str, durable: bool = True) -> dict[str, int]:
        """Make the folder `key` safe in the store. Returns the size of each of its files."""
        sizes = sizes_in(self.path(key))
        self._files.publish(self.path(key), key, sizes, durable)
        return sizes

    def sync(self) -> None:
        """Bring the store's copies of the log and the history up to date."""
        with self._syncing:
            for key in (self._claim.log, self._claim.history) if self._scratch else ():
                if self.path(key).exists() and self.path(key).stat().st_size != self._synced.get(key):
                    data = self.path(key).read_bytes()
                    self._files.write(key, data)
                    self._synced[key] = len(data)

    def close(self, committed: bool) -> None:
        if self._scratch:
            if committed:  # The next step on this machine then need not download it.
                with contextlib.suppress(OSError):
                    self.path(self._claim.folder).rename(cache_folder("outputs") / self._claim.id)
            shutil.rmtree(self._scratch, ignore_errors=True)

    @contextlib.contextmanager
    def capturing_output(self, secrets: list[str]) -> Iterator[None]:
        """Send all that this process and its children print to the log."""
        log = os.open(self.path(self._claim.log), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        with _masking(log, secrets) if secrets else contextlib.nullcontext(log) as sink:
            saved = os.dup(1), os.dup(2)
            try:
                _redirect(sink, sink)
                yield
            finally:
                _redirect(*saved)
                for descriptor in (*saved, sink):
                    os.close(descriptor)


def _redirect(out: int, err: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os.dup2(out, 1)
    os.dup2(err, 2)


@contextlib.contextmanager
def _masking(log: int, secrets: list[str]) -> Iterator[int]:
    """A descriptor whose data reaches `log` with the secrets masked."""
    # A secret of several lines is masked line by line, since that is how it is read.
    parts = [line.encode() for secret in secrets for line in secret.splitlines() if line.strip()]
    source, sink = os.pipe()

    def copy() -> None:
        with open(source, "rb") as lines, open(log, "ab", buffering=0) as target:
            for line in lines:
                for part in parts:
                    line = line.replace(part, MASK.encode())
                with contextlib.suppress(OSError):
                    target.write(line)

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        yield sink
    finally:
        copier.join(timeout=2)  # A child that the step left running may still hold the pipe.
