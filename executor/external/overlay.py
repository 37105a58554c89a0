"""A temporary file tree in which hashed files are copies, as they were hashed, and all others are symlinks.

A script that runs from it imports the hashed modules, and still finds the data beside it.
"""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from executor.external.dependencies import File


class Overlay:
    def __init__(self, root: Path, files: Mapping[str, File], working_directory: str) -> None:
        self._root, self._files, self._working_directory = root, files, working_directory
        inside = (Path(path) for path in [*files, f"{working_directory}/_"])
        self._folders = sorted({folder for path in inside for folder in path.parents})
        for folder in self._folders:
            self.path(folder).mkdir(parents=True, exist_ok=True)
        for path, file in files.items():
            self.path(path).write_bytes(file.content)
            self.path(path).chmod(file.mode)
        for folder in self._folders:
            live = Path(self.original(str(self.path(folder))))
            with contextlib.suppress(OSError):
                for name in set(os.listdir(live)) - {"__pycache__", *os.listdir(self.path(folder))}:
                    (self.path(folder) / name).symlink_to(live / name)

    def path(self, original: str | Path) -> Path:
        return self._root / Path(original).relative_to("/")

    def original(self, path: str) -> str:
        """Return the path on this machine that one in the overlay stands for. Any other is its own."""
        if not f"{path}/".startswith(f"{self._root}/"):
            return path
        # On another machine, the rest of the project lies around the worker's own directory.
        return os.path.abspath(
            os.path.relpath(path.removeprefix(str(self._root)) or "/", self._working_directory)
        )

    def move_outputs(self, target: Path) -> None:
        """Move the files that the program wrote in the overlay to `target`, before it is deleted."""
        for folder in self._folders:
            for entry in self.path(folder).iterdir():
                original = folder / entry.name
                if entry.is_symlink() or entry.name == "__pycache__" or original in self._folders:
                    continue
                hashed = self._files.get(str(original))
                if hashed is None or entry.read_bytes() != hashed.content:
                    name = entry.name
                    while (target / name).exists():
                        name = f"_{name}"
                    target.mkdir(exist_ok=True)
                    shutil.move(entry, target / name)
