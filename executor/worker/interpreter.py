"""Starting another Python that runs this very copy of Stepwell.

`executor` is a name that a project may use too, and through PYTHONPATH its module would come before ours.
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


def python_running(code: str) -> list[str]:
    """The command line of a Python that runs `code`, in which `executor` is this package."""
    return [sys.executable, "-P", "-c", _IMPORT_OURS.format(folder=str(Path(__file__).parents[2])) + code]
