"""`Output`: read a finished step's result and files."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from executor.errors import StoreError
from executor.store.artifacts import Artifact
from executor.store.cache import cache_root
from executor.store.copies import Copier
from executor.store.derived import MANY
from executor.store.digests import digest
from executor.store.endings import endings_of
from executor.store.fetched import cached
from executor.store.files import Files, entries_in
from executor.store.ledger import Commit, Ledger
from executor.store.manifests import Manifest, describe, digest_files, verify
from executor.store.records import Ending
from executor.store.withheld import guarded


@dataclass(frozen=True, repr=False)
class Output(Artifact):
    """One commit of a step. Nothing is read until it is asked for.

    With a `copier`, its files are first brought into the reader's own region.
    """

    ledger: Ledger
    hash: str
    commit: Commit
    name: str
    copier: Copier | None = None

    @cached_property
    def ending(self) -> Ending:
        ending = self.ledger.ending(self.hash, self.commit.attempt)
        if ending is None or ending.id != self.commit.id:
            raise StoreError(f"The record of {self.name} is gone from the store. Rerun it with --force.")
        return ending

    @cached_property
    def result(self) -> Any:
        return guarded(self.ending.result, self.name)

    @property
    def url(self) -> str:
        files, folder = self._nearest
        return files.url(folder)

    @cached_property
    def path(self) -> Path:
        return self._local()

    def fetch(self, is_wanted: Callable[[str], bool]) -> Path:
        sizes = {name: size for name, size in self.ending.files.items() if is_wanted(name)}
        home = self.ledger.home(self.ending.store)
        is_here = home.local("") or (cache_root() / "outputs" / self.commit.id).exists()
        if is_here or len(sizes) == len(self.ending.files):
            return self.path
        known = Manifest(sizes, {name: it for name, it in self.ending.digests.items() if name in sizes})
        files, folder = self._nearest
        key = f"{self.commit.id}-{digest(sorted(sizes))[:16]}"
        return cached("outputs", key, lambda target: files.fetch(folder, sizes, target), known)

    def _local(self) -> Path:
        files, folder = self._nearest
        if (local := files.local(folder)) and local.exists():
            return local

        def fetch(target: Path) -> None:
            if problem := verify(files, folder, Manifest(self.ending.files)):
                raise StoreError(f"The output of {self.name} is damaged: {problem}. Rerun it with --force.")
            files.fetch(folder, self.ending.files, target)

        return cached("outputs", self.commit.id, fetch, manifest_of(self.ledger, self.ending))

    def damage(self) -> str | None:
        made = self.ledger.ending(self.hash, self.commit.attempt)
        if made is None or made.id != self.commit.id:
            return "its record cannot be read"
        return damage_to(self.ledger, made)

    @cached_property
    def _nearest(self) -> tuple[Files, str]:
        made, home = self.ending, self.ledger.home(self.ending.store)
        if self.copier is None:
            return home, made.folder
        digests = manifest_of(self.ledger, made).digests
        return self.copier.files, self.copier.folder(
            made.id, self.name, home, made.folder, made.files, digests
        )

    def __repr__(self) -> str:
        return f"<Output of {self.name}>"


def damage_to(ledger: Ledger, made: Ending) -> str | None:
    """What is wrong with a committed output, if its files are not as they were."""
    home, manifest = ledger.home(made.store), manifest_of(ledger, made)
    problem = verify(home, made.folder, manifest)
    if problem and (local := home.local(made.folder)) and _mend_links(local, made.folder):
        return verify(home, made.folder, manifest)
    return problem


def intact_commits(ledger: Ledger, commits: Mapping[str, Commit]) -> set[str]:
    """Those of many hashes whose outputs a few requests show to be intact. The others need a closer look."""
    by_store: dict[str | None, list[Ending]] = defaultdict(list)
    for made in endings_of(ledger, commits) if len(commits) >= MANY else ():
        by_store[made.store].append(made)
    intact = {made.hash for endings in by_store.values() for made in endings if not made.files}
    for store, endings in by_store.items():
        home = ledger.home(store)
        found = home.neighbouring_versions({made.folder: made.files for made in endings if made.files})
        listed = [
            (home, it.folder, manifest_of(ledger, it), found[it.folder])
            for it in endings
            if it.folder in found
        ]
        problems = home.each(lambda each: verify(*each), listed)
        whole = {folder for (_, folder, *_), problem in zip(listed, problems, strict=True) if not problem}
        intact.update(made.hash for made in endings if made.folder in whole)
    return intact


def manifest_of(ledger: Ledger, made: Ending, complete: bool = False) -> Manifest:
    """What an output's files should be.

    Early versions recorded only sizes. With `complete`, such an output on a disk is digested, once, so that a
    change from now on is noticed.
    """
    home, key = ledger.home(made.store), f"{made.folder}.work/manifest.json"
    if made.digests or not made.files or not (local := home.local(made.folder)):
        return Manifest(made.files, made.digests, made.stamps)
    if saved := Ledger(home).read_json(key):
        return Manifest(**saved)
    if not complete or verify(home, made.folder, Manifest(made.files)):
        return Manifest(made.files)
    manifest = describe(home, made.folder, made.files, digest_files(local, made.files))
    with contextlib.suppress(OSError):
        home.create(key, json.dumps(vars(manifest)).encode())
    return manifest


def _mend_links(local: Path, folder: str) -> bool:
    """Make relative the absolute links that early versions left in an output, which a move has broken."""
    mended = False
    for name, entry in entries_in(local, follow_links=False):
        if entry.is_symlink() and not os.path.exists(entry):
            _, is_inside, target = os.readlink(entry).partition(f"/{folder}/")
            if is_inside:
                with contextlib.suppress(OSError):
                    os.unlink(entry)
                    os.symlink(os.path.relpath(local / target, (local / name).parent), entry)
                    mended = True
    return mended
