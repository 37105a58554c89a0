"""This machine's cache: digests, derived values, fetched files and attempts' scratch. It is safe to delete.

A process that uses a fetched folder holds a shared lock on it until it ends, which keeps `stepwell gc` away.
Each lock is one byte of a single file, so that any number of them take one descriptor.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from executor.errors import UsageError
from executor.store.digests import digest
from executor.store.files import entries_in

_EVICTABLE = ("outputs", "sources", "scratch", "derived")
_SPARE_SHARE = 0.25  # Of the disk, which the cache leaves free.
_used_here: set[Path] = set()  # A process's own locks do not block it, so they are tracked here.


def cache_root() -> Path:
    """This user's cache. Users who share a cache folder or a home get one each."""
    return _own_folder(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), os.geteuid())


@functools.cache
def _own_folder(base: str, user: int) -> Path:
    spare = f"stepwell-{user}"
    for folder in (Path(base, "stepwell"), Path(base, spare), Path(tempfile.gettempdir(), spare)):
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as probe:  # Some mounts give every file one owner.
                if folder.stat().st_uid == os.fstat(probe.fileno()).st_uid:
                    return folder
    raise UsageError(f"Cannot keep a cache in {base}. Set XDG_CACHE_HOME to a folder that you can write to.")


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def use(folder: Path) -> None:
    """Keep gc away from a fetched folder until this process ends."""
    _used_here.add(folder)
    with contextlib.suppress(OSError):  # Where locks do not work, gc cannot get its own either.
        _lock(folder, fcntl.LOCK_SH)
        os.utime(_use_marker(folder))


def _use_marker(folder: Path) -> Path:
    """The path whose mtime orders eviction. Touching a source's folder would fail the steps that watch it."""
    return Path(f"{folder}.json") if folder.parent.name == "sources" else folder


def release_all() -> None:
    """Let go of every folder that this process has used. A warm worker would otherwise pin them all."""
    while _used_here:
        with contextlib.suppress(OSError):
            _lock(_used_here.pop(), fcntl.LOCK_UN)


def make_room(needed: int) -> None:
    """Evict unused folders, oldest first, until a quarter of the disk is free on top of `needed` bytes."""
    disk = shutil.disk_usage(cache_root())
    wanted = needed + _SPARE_SHARE * disk.total
    # Listing a large cache for every small file would take longer than the steps do.
    if disk.free >= wanted or (needed < disk.total / 1000 and disk.free > disk.total / 10):
        return
    folders = {}
    for folder in (each for kind in _EVICTABLE for each in cache_folder(kind).iterdir()):
        with contextlib.suppress(OSError):
            if folder.is_dir() and ".draft-" not in folder.name and not folder.name.startswith("tmp"):
                marker = _use_marker(folder)
                folders[folder] = (marker if marker.exists() else folder).stat().st_mtime
    for folder in sorted(folders, key=folders.__getitem__):
        with unless_used(folder) as is_free:
            if is_free:
                shutil.rmtree(folder, ignore_errors=True)
                Path(f"{folder}.json").unlink(missing_ok=True)
        if shutil.disk_usage(cache_root()).free >= wanted:
            return


def fetched_bytes() -> int:
    """The size of all the outputs and sources that are in the cache."""
    total = 0
    for _, entry in (each for kind in _EVICTABLE[:2] for each in entries_in(cache_folder(kind), False)):
        with contextlib.suppress(OSError):
            total += entry.stat(follow_symlinks=False).st_size
    return total


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Wait until no other process is filling a fetched folder, and keep them waiting until the block ends."""
    turn = Path(f"{folder}.fill")
    with contextlib.suppress(OSError):
        _lock(turn, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            _lock(turn, fcntl.LOCK_UN)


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
