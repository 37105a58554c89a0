"""This machine's cache: digests of big sources, fetched files and attempts' scratch. It is safe to delete.

A process that uses a fetched folder holds a shared lock on it until it ends, which keeps `stepwell gc` away.
Each lock is one byte of a single file, so that any number of them take one descriptor.
"""

import contextlib
import fcntl
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from executor.errors import StoreError
from executor.store.digests import digest
from executor.store.files import Disk, damage, sizes_in

_used_here: set[Path] = set()  # A process's own locks do not block it, so they are tracked here.


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepwell"


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(kind: str, key: str, fill: Callable[[Path], object], sizes: dict[str, int] | None = None) -> Path:
    """Return the cached folder for `key`. `fill` makes it if it, or any of its files, is missing.

    Unless the caller knows the files' `sizes`, they are saved beside the folder when it is filled.
    """
    folder = cache_folder(kind) / key
    _used_here.add(folder)
    with contextlib.suppress(OSError):  # Where locks do not work, gc cannot get its own either.
        _lock(folder, fcntl.LOCK_SH)
    disk = Disk(str(folder.parent))
    expected = _saved_sizes(folder) if sizes is None else sizes
    if expected is not None and folder.is_dir() and not damage(disk, key, expected):
        return folder
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{key}.draft-") as draft:
        fill(Path(draft))
        if problem := damage(disk, os.path.basename(draft), sizes or {}):
            raise StoreError(f"What was fetched into {folder} is not as it was recorded: {problem}.")
        folder.mkdir(exist_ok=True)
        for name in (found := sizes_in(Path(draft))):  # One by one, since others may be reading the rest.
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(Path(draft, name), folder / name)
    if sizes is None:
        disk.write(f"{key}.json", json.dumps(found).encode())
    return folder


def forget_sizes(folder: Path) -> None:
    Path(f"{folder}.json").unlink(missing_ok=True)


def _saved_sizes(folder: Path) -> dict[str, int] | None:
    try:
        return json.loads(Path(f"{folder}.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None


@contextlib.contextmanager
def unless_used(folder: Path) -> Iterator[bool]:
    """Whether no process uses a fetched folder. If none does, none can start to until the block ends."""
    is_free = False
    if folder not in _used_here:
        with contextlib.suppress(OSError):
            _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
    try:
        yield is_free
    finally:
        if is_free:
            _lock(folder, fcntl.LOCK_UN)


def _lock(folder: Path, how: int) -> None:
    fcntl.lockf(_lock_file(folder.parent), how, 1, int(digest(folder.name)[:12], 16))


@functools.cache
def _lock_file(folder: Path) -> int:
    """Open the lock file once. It is never closed, because that would drop every lock on it."""
    return os.open(folder / ".locks", os.O_RDWR | os.O_CREAT, 0o666)
