"""Starting a Python subprocess that imports this same copy of Stepwell.

A project may have its own module called `executor`, which PYTHONPATH would put ahead of ours.
"""

import shlex
import sys
from pathlib import Path

_IMPORT_OURS = """\
import importlib.machinery, importlib.util, sys
for name in ("stepwell_common", "stepwell_hooks", "executor"):
    spec = importlib.machinery.PathFinder.find_spec(name, [{folder!r}])
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
del importlib, name, spec, sys
"""
_CHECK_VERSION = """\
import sys
if "%d.%d" % sys.version_info[:2] != "{0}.{1}":  # Steps are sent as bytecode.
    sys.exit("py_executable must be Python {0}.{1}, like the launch, and is " + sys.version.split()[0] + ".")
"""


def python_command(code: str, executable: str | None = None) -> list[str]:
    """The command line of a Python that runs `code`, in which `executor` is this package.

    `executable` is a command that starts another Python than this one, as in Ray's `py_executable`.
    """
    code = _IMPORT_OURS.format(folder=str(Path(__file__).parents[2])) + code
    if executable is None:
        return [sys.executable, "-P", "-c", code]
    # Through `env`, so that a missing program is reported like any other worker that fails to start.
    return ["env", *shlex.split(executable), "-P", "-c", _CHECK_VERSION.format(*sys.version_info) + code]
