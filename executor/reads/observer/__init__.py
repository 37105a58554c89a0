"""Reports what a Python process reads and writes.

This package also runs in the programs that a step starts, whose Python may be as old as 3.8 and need not
have Stepwell. So it uses the standard library alone, and relative imports.
"""

from __future__ import annotations

import sys
from typing import Any

from . import files, variables
from .events import Config, log


def start(config: Config, events: list[Any] | None = None) -> None:
    """Begin to report: to `events` in this process if it is given, and otherwise to the config's file."""
    files.install()
    variables.install()
    log.open(config, events)
    if hasattr(sys, "monitoring"):
        from . import calls

        calls.start()


def stop() -> None:
    log.close()
    if hasattr(sys, "monitoring"):
        from . import calls

        calls.stop()
