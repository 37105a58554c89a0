"""Lists, digests and downloads the files of a source, on this machine or in a bucket."""

import functools
import glob
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executor.errors import UsageError
from executor.store.bucket import filesystem
from executor.store.cache import cache_folder
from executor.store.digests import digest
from executor.store.files import local_path, seconds_until_settled
from executor.store.views import CLUTTER

_IGNORED_NAMES = {".git", *CLUTTER}
_CHANGE_MARKERS = ("generation", "ETag", "etag", "md5Hash", "blob_id", "LastModified", "mtime")
_MIN_BYTES_TO_CACHE = 2**20


@dataclass(frozen=True)
class _File:
    url: str
    size: int
    marker: str | None  # Changes whenever the content does. None if that is not guaranteed.


def list_files(url: str) -> dict[str, _File]:
    """List a source's files by relative path, sorted. A single file has the empty path."""
    found = dict(sorted(_local_files(url) if local_path(url) else _remote_files(url)))
    if not found:
        raise UsageError(f"The source {url} does not exist or has no files. Check the path.")
    return found


def _local_files(path: str) -> Iterator[tuple[str, _File]]:
    if os.path.isfile(path):
        yield "", _local_file(path)
        return
    base = path if os.path.isdir(path) else _glob_base(path)
    roots = [path] if os.path.isdir(path) else glob.glob(path, recursive=True)
    files = {root for root in roots if os.path.isfile(root)}
    for root in roots:
        for folder, subfolders, names in os.walk(root, followlinks=True):
            subfolders[:] = set(subfolders) - _IGNORED_NAMES
            files.update(os.path.join(folder, name) for name in names)
    for file in files:
        name = os.path.relpath(file, base)
        if _IGNORED_NAMES.isdisjoint(name.split("/")):
            yield name, _local_file(file)


def _local_file(path: str) -> _File:
    stat = os.stat(path)
    settled = not seconds_until_settled(stat.st_ctime_ns)
    marker = f"{stat.st_ino}/{stat.st_mtime_ns}/{stat.st_ctime_ns}"
    return _File(path, stat.st_size, marker if settled else None)


def _remote_files(url: str) -> Iterator[tuple[str, _File]]:
    def described(address: str, info: dict[str, Any]) -> _File:
        marker = "/".join(str(info[key]) for key in _CHANGE_MARKERS if info.get(key))
        return _File(address, info["size"] or 0, marker or None)

    fs, path = filesystem(url)
    if fs.isfile(path):
        yield "", described(url, fs.info(path))
        return
    base = _glob_base(path) if glob.has_magic(path) else path.rstrip("/")
    listing = fs.glob(path, detail=True) if glob.has_magic(path) else fs.find(path, detail=True)
    for name, info in listing.items():
        relative = name.removeprefix(base).lstrip("/")
        if (
            info["type"] == "file"
            and not name.endswith("/")
            and _IGNORED_NAMES.isdisjoint(relative.split("/"))
        ):
            yield relative, described(fs.unstrip_protocol(name), info)


def _glob_base(pattern: str) -> str:
    while glob.has_magic(pattern):
        pattern = os.path.dirname(pattern)
    return pattern


def file_digest(file: _File) -> str:
    return _cached_digest(file) if file.marker else _read_digest(file.url)


@functools.cache
def _cached_digest(file: _File) -> str:
    if file.size < _MIN_BYTES_TO_CACHE:
        return _read_digest(file.url)
    cache_file = cache_folder("digests") / digest([file.url, file.size, file.marker])
    known = cache_file.read_text() if cache_file.exists() else ""
    if len(known) != 64:
        known = _read_digest(file.url)
        cache_file.write_text(known)
    return known


def _read_digest(url: str) -> str:
    with open(url, "rb") if local_path(url) else _open_remote(url) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _open_remote(url: str) -> Any:
    fs, path = filesystem(url)
    return fs.open(path, "rb")


def fetch(url: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if here := local_path(url):
        target.symlink_to(here)
    else:
        fs, path = filesystem(url)
        fs.get_file(path, str(target))
