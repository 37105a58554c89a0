"""An outside program's files, as a source that reads them once and keeps their bytes."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from executor.declare.sources import Source
from executor.errors import UsageError
from executor.external.dependencies import KNOWN_SUFFIXES, Dependencies, DependencyFinder
from executor.store.digests import digest

_IMPORT = re.compile(rb"^[ \t]*(?:from|import) +(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Code(Source):
    """The fields say where to look for the program's files. Only the files' content enters the hash."""

    location: str  # The display name.
    folder: str  # The working directory.
    named: tuple[str, ...] = ()  # The files on the command line.
    modules: tuple[str, ...] = ()  # The arguments of -m.
    inline: tuple[str, ...] = ()  # The arguments of -c.
    launchers: tuple[str, ...] = ()  # Words that may be console scripts of the project.
    declared: tuple[str, ...] = ()
    config_folders: tuple[str, ...] = ()
    python_path: str = ""
    is_program: ClassVar[bool] = True

    def pin(self) -> str:
        finder = DependencyFinder(self.folder, self.python_path)
        for index, path in enumerate(self.named):
            finder.add_file(path, f"argument {index}", in_place=False)
        for module in self.modules:
            finder.add_module(module, in_place=False)
        for text in self.inline:
            finder.add_mentions(text, self.folder)
        for word in self.launchers:
            finder.add_console_script(word)
        for index, path in enumerate(self.declared):
            finder.add_folder(path, f"code {index}")
        for index, path in enumerate(self.config_folders):
            finder.add_folder(path, f"configs {index}", KNOWN_SUFFIXES)
        vars(self)["_dependencies"] = finder.finish()  # `pinned_to` copies it, so it reaches the worker.
        return digest(sorted(self.dependencies.digests))

    @property
    def dependencies(self) -> Dependencies:
        return vars(self)["_dependencies"]

    @property
    def files(self) -> list[str]:
        return sorted(self.dependencies.files)

    @functools.cached_property
    def packages(self) -> frozenset[str]:
        files = self.dependencies.files.values()
        return frozenset(name.decode() for file in files for name in _IMPORT.findall(file.content))

    @property
    def is_local(self) -> bool:
        """Whether the original files are here. A cluster's machine has only copies."""
        return os.getcwd() == self.folder

    def _watched_urls(self) -> list[str]:
        return list(filter(os.path.isfile, self.dependencies.in_place)) if self.is_local else []

    def check_unchanged(self) -> None:
        """Fail if a file that the program may read in place, not from the overlay, was edited."""
        for path in self.dependencies.in_place if self.is_local else ():
            if not Path(path).is_file() or Path(path).read_bytes() != self.dependencies.files[path].content:
                raise UsageError(f"{path} changed after the run was planned. Run the command again.")
        super().check_unchanged()
