"""Folders of files that were fetched into this machine's cache."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from executor.errors import StoreError
from executor.store import cache
from executor.store.files import Disk, sizes_in
from executor.store.manifests import Manifest, backdate, digest_files, trust, verify


def cached(kind: str, key: str, fill: Callable[[Path], object], known: Manifest | None = None) -> Path:
    """Return the cached folder for `key`. `fill` makes it if any of its files is missing or has changed.

    Unless the files' digests are `known`, they are saved beside the folder when it is filled.
    """
    folder = cache.cache_folder(kind) / key
    cache.use(folder)
    if not _is_intact(folder, known):
        with cache.filling(folder):
            if not _is_intact(folder, known):
                cache.make_room(sum(known.files.values()) if known else 0)
                _fill(folder, fill, known)
    return folder


def adopt(kind: str, key: str, folder: Path, manifest: Manifest) -> None:
    """Move a folder that was just published into the cache, so that it need not be fetched."""
    target = folder.rename(cache.cache_folder(kind) / key)
    trust(Disk(str(target.parent)), key, manifest)
    cache.make_room(0)


def saved_names(folder: Path) -> set[str]:
    """The files that a folder was filled with, if they were not known beforehand."""
    return set((_saved(folder) or Manifest({})).files)


def forget(folder: Path) -> None:
    Path(f"{folder}.json").unlink(missing_ok=True)


def _is_intact(folder: Path, known: Manifest | None) -> bool:
    expected = known if known and (known.digests or not known.files) else _saved(folder)
    return bool(expected and folder.is_dir() and not verify(Disk(str(folder.parent)), folder.name, expected))


def _saved(folder: Path) -> Manifest | None:
    try:
        return Manifest(**json.loads(Path(f"{folder}.json").read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _fill(folder: Path, fill: Callable[[Path], object], known: Manifest | None) -> None:
    disk = Disk(str(folder.parent))
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{folder.name}.draft-") as name:
        fill(draft := Path(name))
        sizes = sizes_in(draft)
        # A link is to a file of the user's, which its source checks.
        copied = {name: size for name, size in sizes.items() if not (draft / name).is_symlink()}
        backdate(draft, copied)
        found = Manifest(sizes, digest_files(draft, copied))
        if known and (problem := found.difference_from(known)):
            raise StoreError(f"What was fetched into {folder} is not as it was recorded: {problem}.")
        folder.mkdir(exist_ok=True)
        for name in sizes:  # One by one, since others may be reading the rest.
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft / name, folder / name)
    trust(disk, folder.name, found)
    if not (known and known.digests):
        disk.write(f"{folder.name}.json", json.dumps(vars(found)).encode())
