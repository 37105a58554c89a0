"""Inputs from outside the store, which are known by their content and not by where they lie."""

import copy
import functools
import glob
import hashlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from executor.artifacts import Artifact
from executor.cache import cache_folder, cached
from executor.digests import digest
from executor.errors import UsageError
from executor.store.files import filesystem, local_path

_LITTER = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints"}
_CHANGE_MARKERS = ("generation", "ETag", "etag", "md5Hash", "blob_id", "LastModified", "mtime")
_WORTH_REMEMBERING = 2**20
# File times tick coarsely, so a file this fresh could change again and keep its marker.
_SETTLING_SECONDS = 0.05
_SETTLING_SECONDS_ON_WHOLE_SECOND_CLOCKS = 2.0


@dataclass(frozen=True)
class Source(Artifact):
    """A file, folder or glob on any fsspec file system.

    A subclass can override `pin` to name its content in a cheaper way, such as by a commit.
    """

    location: str

    def __init__(self, url: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "location", os.fspath(url))

    def pin(self) -> str:
        """Text that names this source's content for ever. It alone enters the hash."""
        files = _matches(self.url)
        if list(files) == [""]:
            return _file_digest(files[""])
        return digest({name: _file_digest(file) for name, file in files.items()})

    @property
    def pinned(self) -> str:
        """Inside a step, what `pin` returned when the run was planned."""
        if "_pinned" not in vars(self):
            raise UsageError(f"Pass {self!r} as an argument to the step that reads it, so that it is hashed.")
        return vars(self)["_pinned"]

    def pinned_to(self, pin: str) -> Self:
        twin = copy.copy(self)
        vars(twin).update(_pinned=pin, _url=self.url)
        return twin

    def check_unchanged(self) -> None:
        # A subclass's pin names content that cannot change; asking again would only find a newer one.
        if type(self).pin is Source.pin and self.pin() != self.pinned:
            raise UsageError(f"{self.location} changed after the run was planned. Run the command again.")

    @property
    def url(self) -> str:
        return vars(self).get("_url") or local_path(self.location) or self.location

    @property
    def files(self) -> list[str]:
        """The URL of each file that it matches, sorted by relative path."""
        return [file.url for file in _matches(self.url).values()]

    @property
    def path(self) -> Path:
        """The file or folder. For a glob, a folder that holds the matches and nothing else."""
        pin = self.pinned
        if local_path(self.url) and os.path.exists(self.url):
            return Path(self.url)
        files = _matches(self.url)
        only_name = self.url.rsplit("/", 1)[-1].partition("?")[0] if "" in files else ""

        def gather(folder: Path) -> None:
            for name, file in files.items():
                _bring(file.url, folder / (name or only_name))
            self.check_unchanged()

        return cached("sources", digest([self.url, pin]), gather) / only_name


@dataclass(frozen=True)
class _File:
    url: str
    size: int
    marker: str | None  # Differs whenever the content does. None where that cannot be promised.


def _matches(url: str) -> dict[str, _File]:
    """The files of a source by relative path, in order. A single file has the empty path."""
    found = dict(sorted(_local_matches(url) if local_path(url) else _remote_matches(url)))
    if not found:
        raise UsageError(f"The source {url} does not exist or holds no file. Check the path.")
    return found


def _local_matches(path: str) -> Iterator[tuple[str, _File]]:
    if os.path.isfile(path):
        yield "", _local_file(path)
        return
    base, roots = (
        (path, [path]) if os.path.isdir(path) else (_glob_base(path), glob.glob(path, recursive=True))
    )
    files = {root for root in roots if os.path.isfile(root)}
    for root in roots:
        for folder, subfolders, names in os.walk(root, followlinks=True):
            subfolders[:] = set(subfolders) - _LITTER
            files.update(os.path.join(folder, name) for name in names)
    for file in files:
        name = os.path.relpath(file, base)
        if _LITTER.isdisjoint(name.split("/")):
            yield name, _local_file(file)


def _local_file(path: str) -> _File:
    stat = os.stat(path)
    settling = _SETTLING_SECONDS if stat.st_ctime_ns % 10**9 else _SETTLING_SECONDS_ON_WHOLE_SECOND_CLOCKS
    settled = time.time() - stat.st_ctime > settling
    return _File(
        path, stat.st_size, f"{stat.st_ino}/{stat.st_mtime_ns}/{stat.st_ctime_ns}" if settled else None
    )


def _remote_matches(url: str) -> Iterator[tuple[str, _File]]:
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
        if info["type"] == "file" and not name.endswith("/") and _LITTER.isdisjoint(relative.split("/")):
            yield relative, described(fs.unstrip_protocol(name), info)


def _glob_base(pattern: str) -> str:
    while glob.has_magic(pattern):
        pattern = os.path.dirname(pattern)
    return pattern


def _file_digest(file: _File) -> str:
    return _remembered_digest(file) if file.marker else _read_digest(file.url)


@functools.cache
def _remembered_digest(file: _File) -> str:
    if file.size < _WORTH_REMEMBERING:
        return _read_digest(file.url)
    note = cache_folder("digests") / digest([file.url, file.size, file.marker])
    known = note.read_text() if note.exists() else ""
    if len(known) != 64:
        known = _read_digest(file.url)
        note.write_text(known)
    return known


def _read_digest(url: str) -> str:
    with open(url, "rb") if local_path(url) else _open_remote(url) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _open_remote(url: str) -> Any:
    fs, path = filesystem(url)
    return fs.open(path, "rb")


def _bring(url: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if local_path(url):
        target.symlink_to(url)
    else:
        fs, path = filesystem(url)
        fs.get_file(path, str(target))
