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

from executor.store.cache import cache_folder, cache_root
from executor.store.digests import digest
from executor.store.files import Files, Version, seconds_until_settled

_MIN_BYTES_FOR_THREADS = 2**23
_MAX_THREADS = 16


@dataclass(frozen=True)
class Manifest:
    """Each file's size, SHA-256 and stamp, by relative path. The field names are those of `Ending`."""

    files: dict[str, int]
    digests: dict[str, str] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)

    def difference_from(self, recorded: "Manifest") -> str | None:
        """How these files fall short of those `recorded`. Digests are compared where both have them."""
        for name, size in recorded.files.items():
            if name not in self.files:
                return f"{name} is missing"
            if self.files[name] != size:
                return f"{name} has {self.files[name]} bytes in place of {size}"
        changed = (name for name, found in self.digests.items() if recorded.digests.get(name, found) != found)
        return next((f"{name} has other content than was committed" for name in changed), None)


def describe(files: Files, folder: str, sizes: Mapping[str, int], digests: Mapping[str, str]) -> Manifest:
    """The manifest of files that have just been put in `folder`, and digested."""
    stamps = {name: version.stamp for name, version in files.versions(folder, sizes).items()}
    return Manifest(dict(sizes), dict(digests), stamps)


def verify(
    files: Files, folder: str, recorded: Manifest, found: dict[str, Version] | None = None
) -> str | None:
    """What is wrong with a folder's files, if they are not as recorded. `found` saves a listing."""
    found = files.versions(folder, recorded.files) if found is None else found
    sizes = {name: version.size for name, version in found.items()}
    if problem := Manifest(sizes).difference_from(recorded):
        return problem
    unsure = {
        name: sizes[name] for name in recorded.digests if found[name].stamp != recorded.stamps.get(name)
    }
    if not unsure or (cache_root() / "verified" / _receipt(files, folder, recorded, found)).exists():
        return None
    is_settled = not any(seconds_until_settled(found[name].written) for name in unsure)
    if local := files.local(folder):
        digests = digest_files(local, unsure)
    else:
        digests = dict(zip(unsure, files.each(files.sha256, [f"{folder}/{n}" for n in unsure]), strict=True))
    problem = Manifest(sizes, digests).difference_from(recorded)
    if is_settled and not problem:
        trust(files, folder, recorded, found)
    return problem


def trust(files: Files, folder: str, recorded: Manifest, found: dict[str, Version] | None = None) -> None:
    """Remember on this machine that the files have the recorded content while their stamps are as now."""
    with contextlib.suppress(OSError):
        found = found or files.versions(folder, recorded.files)
        (cache_folder("verified") / _receipt(files, folder, recorded, found)).touch()


def _receipt(files: Files, folder: str, recorded: Manifest, found: dict[str, Version]) -> str:
    return digest([files.url(folder), recorded.digests, found])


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
            if not os.path.islink(path) and (it := os.stat(path)).st_nlink == 1:  # Else it is not only ours.
                os.utime(path, ns=(it.st_atime_ns, it.st_mtime_ns - 1))
