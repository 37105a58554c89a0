"""The exception for bad input, and the import of optional libraries."""

import importlib
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType


class AnalysisError(Exception):
    """A file, a name or a call is wrong. The message names the cause and the fix."""


def require(module: str, extra: str = "analysis", package: str = "") -> ModuleType:
    """Import a library of an extra. `package` is its name in a registry, if that is another."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # The command names the library, since a registry's `stepwell` would be a stranger's package.
        library, python = package or module.partition(".")[0], shlex.quote(sys.executable)
        install = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
        raise AnalysisError(
            f"{error.name} is not installed. It is part of stepwell[{extra}]; run: {install} {library}"
        ) from error


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a while, for a library that takes its settings from nowhere else."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)
