"""The exception for bad input, and the import of optional libraries."""

import importlib
import shlex
import sys
from importlib.util import find_spec
from types import ModuleType


class AnalysisError(Exception):
    """A file, a name or a call is wrong. The message names the cause and the fix."""


def require(module: str) -> ModuleType:
    """Import a library of the `analysis` extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # The command names the library, since a registry's `stepwell` would be a stranger's package.
        library, python = module.partition(".")[0], shlex.quote(sys.executable)
        install = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
        raise AnalysisError(
            f"{error.name} is not installed. It is part of stepwell[analysis]; run: {install} {library}"
        ) from error
