"""Values that were derived from a store's immutable records, kept in this machine's cache.

A key must name all that its value was derived from, such as a commit's id. An entry then cannot go stale, and
a lost one only costs time. Each update is a new file, so writers need no lock, and a reader merges them all.
"""

import contextlib
import functools
import marshal
import shutil
import sys
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from executor.errors import StoreError, UsageError
from executor.store.cache import cache_root
from executor.store.digests import digest
from executor.store.files import Disk, entries_in, sizes_in

MANY = 32  # Fewer records are read from the store as quickly.
_MAX_FILES = 32
_MAX_BYTES = 2**28  # Of one kind, for one store.
_MAX_TOTAL_BYTES = 2**30
_MAX_AGE_SECONDS = 30 * 86400
_WITHOUT_A_CACHE = (OSError, StoreError, UsageError)


class Derived:
    """One kind of value, for one store. Entries lapse when the executor or a folder of `code` changes."""

    def __init__(self, kind: str, store: str, code: Iterable[str | Path] = ()) -> None:
        self._folder = f"derived/{_prefix(store)}{kind}"
        self._version = digest([_own_version(), *map(_stamps, code)])[:16]

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with contextlib.suppress(*_WITHOUT_A_CACHE):
            disk = Disk(str(cache_root()))
            for name in sorted(name for name in disk.names(self._folder) if name.endswith(self._version)):
                data = disk.read(f"{self._folder}/{name}") or b""
                if name.endswith(self._suffix(data)):  # `marshal` would read damaged bytes as other values.
                    found |= marshal.loads(data)
        return found

    def update(self, values: Mapping[str, Any]) -> None:
        """Add entries, which may hold only built-in types."""
        if not values:
            return
        with contextlib.suppress(*_WITHOUT_A_CACHE):
            disk = Disk(str(cache_root()))
            sizes = disk.sizes(self._folder)
            spent = [name for name in sizes if not name.endswith(self._version) and name[0] != "."]
            if sum(sizes.values()) > _MAX_BYTES:
                spent = list(sizes)
            elif len(sizes) >= _MAX_FILES:
                spent, values = list(sizes), self.read() | dict(values)
            if len(data := marshal.dumps(dict(values))) <= _MAX_BYTES:
                disk.write(f"{self._folder}/{time.time_ns()}-{self._suffix(data)}", data)
            for name in spent:
                disk.unlink(f"{self._folder}/{name}")
            _evict()

    def _suffix(self, data: bytes) -> str:
        return f"{zlib.crc32(data):08x}-{self._version}"


def forget_derived(store: str) -> None:
    """Remove all that was derived from a store, including from commits that no longer count."""
    with contextlib.suppress(*_WITHOUT_A_CACHE):
        for folder in cache_root().glob(f"derived/{_prefix(store)}*"):
            shutil.rmtree(folder, ignore_errors=True)


def _evict() -> None:
    """Keep only what was written lately, since nothing tells the cache when a store is deleted."""
    written = {it: it.stat().st_mtime for it in cache_root().glob("derived/*/")}
    total = 0
    for folder in sorted(written, key=written.__getitem__, reverse=True):
        total += sum(sizes_in(folder).values())
        if total > _MAX_TOTAL_BYTES or time.time() - written[folder] > _MAX_AGE_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


def _prefix(store: str) -> str:
    return f"{digest(store)[:16]}-"


@functools.cache
def _own_version() -> str:
    packages = (Path(__file__).parents[2] / name for name in ("executor", "stepwell_common"))
    return digest([sys.version, *map(_stamps, packages)])


def _stamps(folder: str | Path) -> list[tuple[int, int]]:
    """The time and size of each module. Some installers give every file the same time."""
    stats = (entry.stat() for name, entry in entries_in(folder, False) if name.endswith(".py"))
    return sorted((it.st_mtime_ns, it.st_size) for it in stats)
