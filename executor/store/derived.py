"""Values that were derived from a store's immutable records, kept in this machine's cache.

A key must name all that its value was derived from, such as a commit's id. An entry then cannot go stale, and
a lost one only costs time. Each update is a new file, so writers need no lock, and a reader merges them all.
"""

import contextlib
import marshal
import os
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from executor.errors import StoreError, UsageError
from executor.store.cache import cache_root
from executor.store.digests import digest
from executor.store.files import Disk, entries_in

MANY = 32  # Fewer records are read from the store as quickly.
_MAX_FILES = 32
_MAX_BYTES = 2**28
_WITHOUT_A_CACHE = (OSError, StoreError, UsageError)


class Derived:
    """One kind of value, for one store. Entries lapse when any of the files or folders of `code` changes."""

    def __init__(self, kind: str, store: str, code: Iterable[str | Path]) -> None:
        self._folder = f"derived/{kind}-{digest(store)[:16]}"
        self._version = digest([sys.version, *map(_modification_times, code)])[:16]

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with contextlib.suppress(*_WITHOUT_A_CACHE):
            disk = Disk(str(cache_root()))
            for name in sorted(name for name in disk.names(self._folder) if name.endswith(self._version)):
                with contextlib.suppress(EOFError, ValueError, TypeError):  # A power cut left it incomplete.
                    found |= marshal.loads(disk.read(f"{self._folder}/{name}") or b"")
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
                disk.write(f"{self._folder}/{time.time_ns()}-{self._version}", data)
            for name in spent:
                disk.unlink(f"{self._folder}/{name}")


def _modification_times(path: str | Path) -> list[int]:
    if os.path.isfile(path):
        return [os.stat(path).st_mtime_ns]
    return sorted(it.stat().st_mtime_ns for name, it in entries_in(path, False) if "__pycache__" not in name)
