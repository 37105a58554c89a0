"""Hide from steps the files that somebody has put beside an output's own."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from executor.store.cache import cache_folder
from executor.store.digests import digest
from executor.store.files import Files, entries_in

# Tools leave these wherever they look.
CLUTTER = frozenset({"__pycache__", ".DS_Store", ".ipynb_checkpoints"})


def extras(files: Files, folder: str, names: Collection[str]) -> set[str]:
    """The files and links below `folder` that are not among `names`."""
    local = files.local(folder)
    found = {name for name, _ in entries_in(local, follow_links=False)} if local else set(files.sizes(folder))
    # A link to a folder is recorded as the files behind it, and some tools mark folders in a bucket.
    unknown = {name for name in found.difference(names) if not name.endswith("/")}
    return unknown and unknown - {str(parent) for name in names for parent in Path(name).parents}


def without_clutter(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if CLUTTER.isdisjoint(name.split("/")))


def view(folder: Path, names: Collection[str]) -> Path:
    """A folder of links to only these files of `folder`."""
    root = cache_folder("views") / digest([str(folder), sorted(names)])[:32]
    linked = set()
    for name, entry in list(entries_in(root, follow_links=False)):
        if name in names and entry.is_symlink():
            linked.add(name)
        else:
            (root / name).unlink(missing_ok=True)
    empty = [path.relative_to(folder) for path, folders, files in folder.walk() if not (folders or files)]
    for parent in {Path(), *empty, *(Path(name).parent for name in names)}:
        (root / parent).mkdir(parents=True, exist_ok=True)
    for name in set(names) - linked:
        with contextlib.suppress(FileExistsError):  # Another reader was quicker.
            (root / name).symlink_to(folder / name)
    return root
