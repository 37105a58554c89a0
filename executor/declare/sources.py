"""Input files from outside the store, which are hashed by content and not by location."""

import copy
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from executor.declare.source_files import fetch, file_digest, list_files
from executor.declare.source_watch import SourceWatch
from executor.errors import UsageError
from executor.store.artifacts import Artifact
from executor.store.cache import make_room
from executor.store.copies import Copier, send
from executor.store.digests import digest
from executor.store.fetched import cached, saved_names
from executor.store.files import Disk, Files, local_path, portable
from executor.store.manifests import Manifest
from executor.store.views import extras, view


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
        """Return a permanent id for this source's content. Only this enters the hash."""
        files = list_files(self.url)
        if list(files) == [""]:
            return file_digest(files[""])
        return digest({portable(name): file_digest(file) for name, file in files.items()})

    def credentials(self) -> dict[str, str]:
        """The variables that a worker on a cluster needs to read this source. They travel as secrets do."""
        if not self.location.startswith("hf://"):
            return {}
        from huggingface_hub import get_token

        found = {"HF_TOKEN": get_token(), "HF_ENDPOINT": os.environ.get("HF_ENDPOINT")}
        return {name: value for name, value in found.items() if value}

    @property
    def pinned(self) -> str:
        """Inside a step, what `pin` returned when the run was planned."""
        if "_pinned" not in vars(self):
            raise UsageError(f"Pass {self!r} as an argument to the step that reads it, so that it is hashed.")
        return vars(self)["_pinned"]

    def pinned_to(self, pin: str) -> Self:
        clone = copy.copy(self)
        vars(clone).update(_pinned=pin, _url=self.url)
        return clone

    def watch(self) -> None:
        """Have `check_unchanged` notice from now on even a change that is undone."""
        if urls := self._watched_urls():
            vars(self)["_watches"] = list(map(SourceWatch, urls))

    def _watched_urls(self) -> list[str]:
        return [self.url] if type(self).pin is Source.pin else []

    def check_unchanged(self) -> None:
        # A subclass pins immutable content, and pinning again could only find a newer version.
        if self.is_copied and self.pin() != self.pinned:
            raise UsageError(f"{self.location} changed after the run was planned. Run the command again.")
        for watch in vars(self).get("_watches", ()):
            if path := watch.change():
                raise UsageError(
                    f"{self.location} changed while this step ran: something wrote to {path}. If the step "
                    "did, have it copy what it needs to ctx.out. If not, run the command again."
                )

    @property
    def is_copied(self) -> bool:
        """Whether its files are copied to each region. A subclass with its own `pin` fetches them itself."""
        return type(self).pin is Source.pin and "_is_a_copy" not in vars(self)

    @property
    def packages(self) -> frozenset[str]:
        """If it is a program, the top-level packages that its files import."""
        return frozenset()

    @property
    def copy_id(self) -> str:
        return f"source {self.pinned} {self._only_name}"

    @property
    def size(self) -> int:
        return sum(file.size for file in list_files(self.url).values())

    def copied_by(self, copier: Copier) -> Self:
        """Copy the files to a region's store, and return the source that points to the copy."""
        if not self.is_copied or self.url.startswith(f"{copier.files.root}/"):
            return self

        clone = copy.copy(self)
        folder = copier.ensure(self.copy_id, os.path.basename(self.url), copy.copy(self)._send)
        vars(clone).update(_url=copier.files.url(f"{folder}/{self._only_name}").rstrip("/"), _is_a_copy=True)
        return clone

    def _send(self, target: Files, folder: str) -> Manifest:
        self.watch()
        base = self.path.parent if self._only_name else self.path
        names = [name or self._only_name for name in list_files(self.url)]
        sizes = {name: (base / name).stat().st_size for name in names}
        digests = {name: send(base, name, target, folder) for name in sizes}
        self.check_unchanged()
        return Manifest(sizes, digests)

    @property
    def is_file(self) -> bool:
        return bool(self._only_name)

    @functools.cached_property
    def _only_name(self) -> str:
        """The file's name, if it is a single file."""
        return self.url.rsplit("/", 1)[-1].partition("?")[0] if "" in list_files(self.url) else ""

    @property
    def url(self) -> str:
        return vars(self).get("_url") or local_path(self.location) or self.location

    @property
    def files(self) -> list[str]:
        """The URL of each file that it matches, sorted by relative path."""
        return [file.url for file in list_files(self.url).values()]

    @functools.cached_property
    def path(self) -> Path:
        """The local file or folder. For a glob, a folder that holds only the matches."""
        pin = self.pinned
        if local_path(self.url) and os.path.exists(self.url):
            return Path(self.url)

        def download(folder: Path) -> None:
            make_room(self.size)
            for name, file in list_files(self.url).items():
                fetch(file.url, folder / (name or self._only_name))
            self.check_unchanged()

        folder = cached("sources", f"{cache_prefix(pin)}-{digest(self.url)[:16]}", download)
        if extras(Disk(str(folder.parent)), folder.name, names := saved_names(folder)):
            folder = view(folder, names)
        if "_watches" in vars(self):
            vars(self)["_watches"].append(SourceWatch(str(folder / self._only_name)))
        return folder / self._only_name

    def __getstate__(self) -> dict[str, object]:
        """Drop the cached `path` and the watches: a copy may have another URL, or be on another machine."""
        return {name: value for name, value in vars(self).items() if name not in ("path", "_watches")}


def cache_prefix(pin: str) -> str:
    """The prefix of the local cache folders that hold a source with this pin."""
    return digest(pin)[:32]
