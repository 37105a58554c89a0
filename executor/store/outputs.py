"""Reading what a finished step made."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from executor.artifacts import Artifact
from executor.cache import cached
from executor.errors import StoreError
from executor.store.files import Files
from executor.store.ledger import Commit, Ledger
from executor.store.records import Ending


@dataclass(frozen=True, repr=False)
class Output(Artifact):
    """One commit of a step. Nothing is read until it is asked for."""

    ledger: Ledger
    hash: str
    commit: Commit
    name: str

    @cached_property
    def ending(self) -> Ending:
        ending = self.ledger.ending(self.hash, self.commit.attempt)
        if ending is None or ending.id != self.commit.id:
            raise StoreError(f"The record of {self.name} is gone from the store. Rerun it with --force.")
        return ending

    @property
    def result(self) -> Any:
        return self.ending.result

    @property
    def url(self) -> str:
        return self.ledger.files.url(self.ending.folder)

    @cached_property
    def path(self) -> Path:
        files, folder = self.ledger.files, self.ending.folder
        return files.local(folder) or cached(
            "outputs", self.commit.id, lambda target: files.fetch(folder, self.ending.files, target)
        )

    def damage(self) -> str | None:
        return damage(self.ledger.files, self.ending.folder, self.ending.files)

    def __repr__(self) -> str:
        return f"<Output of {self.name}>"


def damage(files: Files, folder: str, recorded: dict[str, int]) -> str | None:
    """What is wrong with a folder's files, if they are not as they were recorded."""
    found = files.sizes(folder) if recorded else {}
    for name, size in recorded.items():
        if name not in found:
            return f"{name} is missing"
        if found[name] != size:
            return f"{name} has {found[name]} bytes in place of {size}"
    return None
