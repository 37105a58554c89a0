"""Record what a folder's files are, and check later that they still are that.

A file's stamp is metadata that every write changes. While it is as recorded, the file need not be read. When
it is not, as in a copy of the store, the digest decides.
"""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_MIN_BYTES_FOR_THREADS = 2**23
_MAX_THREADS = 16


@dataclass(frozen=True)
class Manifest:
    """Each file's size, SHA-256 and stamp, by relative path. The field names are those of `Ending`."""

    files: dict[str, int]
    digests: dict[str, str] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)


def digest_files(folder: Path, sizes: Mapping[str, int]) -> dict[str, str]:
    """The SHA-256 of each of these files of a local folder."""

    def sha256(name: str) -> str:
        with open(f"{folder}/{name}", "rb", buffering=0) as file:
            if sizes[name] < 2**16:  # `file_digest` would spend longer on making its buffer.
                return hashlib.sha256(file.readall()).hexdigest()
            return hashlib.file_digest(file, "sha256").hexdigest()

    if len(sizes) < 2 or sum(sizes.values()) < _MIN_BYTES_FOR_THREADS:
        return {name: sha256(name) for name in sizes}
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        return dict(zip(sizes, pool.map(sha256, sizes), strict=True))


def backdate(folder: Path, sizes: Mapping[str, int]) -> None:
    """Set files' times back by the least amount. Clocks are coarse, and a prompt write must still show."""
    for path in (f"{folder}/{name}" for name in sizes):
        with contextlib.suppress(OSError):
            if (it := os.stat(path)).st_nlink == 1:  # Otherwise it is somebody else's file too.
                os.utime(path, ns=(it.st_atime_ns, it.st_mtime_ns - 1))
