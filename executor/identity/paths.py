"""Writes absolute paths so that they survive a move of the project, or another home folder."""

import functools
import os
import re
from pathlib import Path

from executor.identity.snapshot import OWN_PACKAGES

_ABSOLUTE = re.compile(r"/[\w.][^\n]*")
_UNPACKED_PROJECT = OWN_PACKAGES[0].parent / "project"  # Where a cluster has its copy.


def is_absolute_path(text: str) -> bool:
    return text[:1] == "/" and bool(_ABSOLUTE.fullmatch(text))


def portable(path: str, file: str | None) -> str:
    """Write `path` relative to the module `file` if it is in that project, or else to the home folder."""
    folder, home = os.path.dirname(os.path.abspath(file)) if file else os.getcwd(), str(Path.home())
    for start in (folder, os.path.realpath(folder)):
        if _is_within(path, _project_root(start, os.getcwd(), home)):
            return f"<module>/{os.path.relpath(path, start)}"
    return f"<home>{path.removeprefix(home)}" if _is_within(path, home) else path


@functools.cache
def _project_root(folder: str, cwd: str, home: str) -> str:
    """The checkout or Python project that holds `folder`, or else the working directory, or else itself."""
    candidates = [
        each for each in (Path(folder), *Path(folder).parents) if not Path(home).is_relative_to(each)
    ]
    for is_root in (
        lambda each: (each / ".git").exists() or each == _UNPACKED_PROJECT,
        lambda each: (each / "pyproject.toml").exists(),
        lambda each: each == Path(cwd),
    ):
        if root := next(filter(is_root, candidates), None):
            return str(root)
    return folder


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
