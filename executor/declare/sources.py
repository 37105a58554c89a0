"""Inputs from outside the store, which are known by their content and not by where they lie."""

import copy
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from executor.declare.source_files import bring, file_digest, matches
from executor.errors import UsageError
from executor.store.artifacts import Artifact
from executor.store.cache import cached
from executor.store.copies import Copier, send
from executor.store.digests import digest
from executor.store.files import Files, local_path


@dataclass(frozen=True)
class Source(Artifact):
    """A file, folder or glob on any fsspec file system.

    A subclass can override `pin` to name its content in a cheaper way, such as by a commit.
    """

    location: str
    is_program: ClassVar[bool] = False

    def __init__(self, url: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "location", os.fspath(url))

    def pin(self) -> str:
        """Text that names this source's content for ever. It alone enters the hash."""
        files = matches(self.url)
        if list(files) == [""]:
            return file_digest(files[""])
        return digest({name: file_digest(file) for name, file in files.items()})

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
        if self.is_copied and self.pin() != self.pinned:
            raise UsageError(f"{self.location} changed after the run was planned. Run the command again.")

    @property
    def is_copied(self) -> bool:
        """Whether a region gets it as a copy of its files. A subclass with its own pin fetches itself."""
        return type(self).pin is Source.pin and "_is_a_copy" not in vars(self)

    @property
    def copy_id(self) -> str:
        return f"source {self.pinned} {self._only_name}"

    @property
    def size(self) -> int:
        return sum(file.size for file in matches(self.url).values())

    def copied_by(self, copier: Copier) -> Self:
        """This source as the steps of a region see it: as files in that region's store."""
        if not self.is_copied or self.url.startswith(f"{copier.files.root}/"):
            return self

        def fill(target: Files, folder: str) -> dict[str, int]:
            base = self.path.parent if self._only_name else self.path
            names = [name or self._only_name for name in matches(self.url)]
            sizes = {name: (base / name).stat().st_size for name in names}
            for name in sizes:
                send(base, name, target, folder)
            self.check_unchanged()
            return sizes

        twin, folder = copy.copy(self), copier.ensure(self.copy_id, os.path.basename(self.url), fill)
        vars(twin).update(_url=copier.files.url(f"{folder}/{self._only_name}").rstrip("/"), _is_a_copy=True)
        return twin

    @functools.cached_property
    def _only_name(self) -> str:
        """The file's name, if it is a single file."""
        return self.url.rsplit("/", 1)[-1].partition("?")[0] if "" in matches(self.url) else ""

    @property
    def url(self) -> str:
        return vars(self).get("_url") or local_path(self.location) or self.location

    @property
    def files(self) -> list[str]:
        """The URL of each file that it matches, sorted by relative path."""
        return [file.url for file in matches(self.url).values()]

    @functools.cached_property
    def path(self) -> Path:
        """The file or folder. For a glob, a folder that holds the matches and nothing else."""
        pin = self.pinned
        if local_path(self.url) and os.path.exists(self.url):
            return Path(self.url)

        def gather(folder: Path) -> None:
            for name, file in matches(self.url).items():
                bring(file.url, folder / (name or self._only_name))
            self.check_unchanged()

        return cached("sources", f"{cache_prefix(pin)}-{digest(self.url)[:16]}", gather) / self._only_name

    def __getstate__(self) -> dict[str, object]:
        """A copy finds its own `path`: it may have another URL, or be on another machine."""
        return {name: value for name, value in vars(self).items() if name != "path"}


def cache_prefix(pin: str) -> str:
    """How the folders in this machine's cache begin that hold a source with this content."""
    return digest(pin)[:32]
