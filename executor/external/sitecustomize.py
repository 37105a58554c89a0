"""Runs at the start of a program's own Python: installs `stepwell_hooks`, and guards the step's inputs.

That Python may be old and need not have Stepwell, so a copy of this file and of the hooks is on its path.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

from stepwell_hooks import DEBUG_VARIABLE, FOLDER_VARIABLE, ImportHook


def _guard_inputs(file: str, *folders: Any) -> None:
    spec: Any = importlib.util.spec_from_file_location("_stepwell_write_guard", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.guard_this_process(*folders)


def _open_pdb(kind: Any, error: Any, traceback: Any) -> None:
    import bdb
    import pdb

    sys.__excepthook__(kind, error, traceback)
    if traceback and not isinstance(error, (bdb.BdbQuit, KeyboardInterrupt)):
        pdb.post_mortem(traceback)


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if FOLDER_VARIABLE in os.environ and "STEPWELL_METRICS" in os.environ:
        sys.meta_path.insert(0, ImportHook())
    if "_STEPWELL_WRITE_GUARD" in os.environ and hasattr(sys, "addaudithook"):
        with contextlib.suppress(OSError):  # In a container, the file may be out of reach.
            _guard_inputs(*json.loads(os.environ["_STEPWELL_WRITE_GUARD"]))
    is_debugged = os.environ.pop(DEBUG_VARIABLE, None)  # A child may have no terminal.
    _run_shadowed_sitecustomize()
    if is_debugged:
        sys.excepthook = _open_pdb
