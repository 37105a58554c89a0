"""`Input`: an output as a running step gets it, with exactly the files that were committed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from executor.errors import StoreError
from executor.store import copies
from executor.store.files import Disk, Files, Version
from executor.store.manifests import Manifest, verify
from executor.store.outputs import Output, manifest_of
from executor.store.views import extras, view, without_clutter
from executor.worker import write_guard


@dataclass(frozen=True)
class _Lent:
    """A folder that the step has been told of, as it was then."""

    files: Files
    folder: str
    versions: dict[str, Version]

    def change(self, manifest: Manifest) -> str | None:
        if problem := verify(self.files, self.folder, manifest):
            return problem
        for name, now in self.files.versions(self.folder, self.versions).items():
            if now.written != self.versions[name].written:
                return f"{name} was written to"
        added = without_clutter(extras(self.files, self.folder, manifest.files))
        if local := self.files.local(self.folder):
            added = [name for name in added if not write_guard.is_lock_file(f"{local}/{name}")]
        return f"{added[0]} was added" if added else None


class Input(Output):
    @cached_property
    def path(self) -> Path:
        shown = folder = self._local()
        if extras(Disk(str(folder.parent)), folder.name, self.ending.files):
            shown = view(folder, self.ending.files)
        self._lend(Disk(str(shown.parent)), shown.name)
        for each in {folder, shown}:
            write_guard.protect(each, self.name)
        return shown

    def fetch(self, is_wanted: Callable[[str], bool]) -> Path:
        write_guard.protect(folder := super().fetch(is_wanted), self.name)
        return folder

    @cached_property
    def url(self) -> str:
        files, folder = self._nearest
        if files.local(folder) or extras(files, folder, self.ending.files):
            return str(self.path)
        self._lend(files, folder)
        return files.url(folder)

    def check_unchanged(self) -> None:
        """Raise if the files have changed since the step was told where they are."""
        for lent in self._lent:
            if problem := lent.change(self._manifest):
                raise StoreError(
                    f"The input {self.name} was changed while this step ran: {problem}. If the step did "
                    "that, have it copy what it needs to ctx.out. If not, run the command again."
                )

    def _lend(self, files: Files, folder: str) -> None:
        self._lent.append(_Lent(files, folder, files.versions(folder, self.ending.files)))
        if problem := verify(files, folder, self._manifest):
            raise StoreError(f"The input {self.name} is damaged: {problem}. Run the command again.")

    @cached_property
    def _manifest(self) -> Manifest:
        manifest = manifest_of(self.ledger, self.ending, complete=True)
        copy = self.copier and copies.existing(self.copier.files.root, self.ending.id)
        return replace(manifest, stamps=copy.stamps) if copy else manifest

    @cached_property
    def _lent(self) -> list[_Lent]:
        return []
