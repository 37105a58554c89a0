"""The files of an outside program, as a source that is read once and carries what it read."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from executor.declare.sources import Source
from executor.errors import UsageError
from executor.external.finding import KNOWN_SUFFIXES, Finder, Found
from executor.store.digests import digest


@dataclass(frozen=True)
class Code(Source):
    """The fields say where to look. Only what is found there enters the hash."""

    location: str  # A name for people.
    folder: str  # The working directory.
    named: tuple[str, ...] = ()  # The files on the command line.
    modules: tuple[str, ...] = ()  # As after -m.
    inline: tuple[str, ...] = ()  # As after -c.
    launchers: tuple[str, ...] = ()  # Words that may be console scripts of the project.
    declared: tuple[str, ...] = ()
    config_folders: tuple[str, ...] = ()
    python_path: str = ""
    is_program: ClassVar[bool] = True

    def pin(self) -> str:
        finder = Finder(self.folder, self.python_path)
        for place, path in enumerate(self.named):
            finder.add_file(path, f"argument {place}", in_place=False)
        for module in self.modules:
            finder.add_module(module, in_place=False)
        for text in self.inline:
            finder.add_mentions(text, self.folder)
        for word in self.launchers:
            finder.add_console_script(word)
        for place, path in enumerate(self.declared):
            finder.add_folder(path, f"code {place}")
        for place, path in enumerate(self.config_folders):
            finder.add_folder(path, f"configs {place}", KNOWN_SUFFIXES)
        vars(self)["_found"] = finder.finish()  # `pinned_to` copies it, and so it reaches the worker.
        return digest(sorted(self.found.digests))

    @property
    def found(self) -> Found:
        return vars(self)["_found"]

    @property
    def is_at_home(self) -> bool:
        """False on a cluster's machine, where the program has nothing but copies."""
        return os.getcwd() == self.folder

    def check_unchanged(self) -> None:
        """Most files are run from a copy. These are the ones that the program may read where they lie."""
        for path in self.found.in_place if self.is_at_home else ():
            if not Path(path).is_file() or Path(path).read_bytes() != self.found.files[path].content:
                raise UsageError(f"{path} changed after the run was planned. Run the command again.")
