"""`Output`: read a finished step's result and files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from executor.errors import StoreError
from executor.store.artifacts import Artifact
from executor.store.cache import cached
from executor.store.copies import Copier
from executor.store.files import Disk, Files, damage
from executor.store.ledger import Commit, Ledger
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
        files, folder = self._nearest
        if (local := files.local(folder)) and local.exists():
            return local

        def fetch(target: Path) -> None:
            if problem := damage(files, folder, self.ending.files):
                raise StoreError(f"The output of {self.name} is damaged: {problem}. Rerun it with --force.")
            files.fetch(folder, self.ending.files, target)

        return cached("outputs", self.commit.id, fetch, self.ending.files)

    def damage(self) -> str | None:
        made = self.ledger.ending(self.hash, self.commit.attempt)
        if made is None or made.id != self.commit.id:
            return "its record cannot be read"
        return damage(self.ledger.home(made.store), made.folder, made.files)

    def check_nothing_lost(self) -> None:
        """Raise if files have gone since a reader was given their path, as it may have seen only some."""
        if "path" in vars(self):
            problem = damage(Disk(str(self.path.parent)), self.path.name, self.ending.files, may_grow=True)
        else:
            problem = damage(*self._nearest, self.ending.files, True) if "_nearest" in vars(self) else None
        if problem:
            raise StoreError(
                f"The input {self.name} was damaged while this step ran: {problem}. Run the command again."
            )

    @cached_property
    def _nearest(self) -> tuple[Files, str]:
        made, home = self.ending, self.ledger.home(self.ending.store)
        if self.copier is None:
            return home, made.folder
        return self.copier.files, self.copier.folder(made.id, self.name, home, made.folder, made.files)

    def __repr__(self) -> str:
        return f"<Output of {self.name}>"
