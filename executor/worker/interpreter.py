"""Starting a Python subprocess that imports this same copy of Stepwell.

A project may have its own module called `executor`, which PYTHONPATH would put ahead of ours.
"""

import sys
from pathlib import Path

_IMPORT_OURS = """\
import importlib.machinery, importlib.util, sys
for name in ("stepwell_common", "executor"):
    spec = importlib.machinery.PathFinder.find_spec(name, [{folder!r}])
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
del importlib, name, spec, sys
"""


def python_command(code: str) -> list[str]:
    """The command line of a Python that runs `code`, in which `executor` is this package."""
    return [sys.executable, "-P", "-c", _IMPORT_OURS.format(folder=str(Path(__file__).parents[2])) + code]
