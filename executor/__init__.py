"""A content-addressed executor for experiments that are written as graphs of steps.

Its folders form a stack, in which each imports only from those below. docs/architecture.md has the map.
"""

import importlib
from typing import TYPE_CHECKING

import executor.identity.snapshot  # noqa: F401 - it reads the running script, before that can be edited.
from executor.declare.arguments import setting
from executor.declare.context import Checkpoint, Context, EarlierWork
from executor.declare.estimates import Estimate, Hardware
from executor.declare.resources import Resources
from executor.declare.sources import Source
from executor.declare.steps import Step, step
from executor.errors import CannotRun, RunFailed, UsageError, require
from executor.store.artifacts import Artifact

if TYPE_CHECKING:
    from executor.cli.script import main, run
    from executor.external import command
else:
    # Every worker imports this package, and has no use for the half of it that these bring in.
    _ON_FIRST_USE = {
        "command": "executor.external",
        "main": "executor.cli.script",
        "run": "executor.cli.script",
    }

    def __getattr__(name):
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'executor' has no attribute {name!r}")
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)

    def __dir__():
        return __all__


__all__ = [
    "Artifact",
    "CannotRun",
    "Checkpoint",
    "Context",
    "EarlierWork",
    "Estimate",
    "Hardware",
    "Resources",
    "RunFailed",
    "Source",
    "Step",
    "UsageError",
    "command",
    "main",
    "require",
    "run",
    "setting",
    "step",
]
