"""Slurm and some clouds send SIGTERM to every process, which would end a trainer before it could save."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_WAIT_SECONDS = 5


class DeferredSigterm:
    """Holds SIGTERM back, and passes it on unless the worker soon asks for a checkpoint."""

    def __init__(self, is_checkpoint_asked_for: Callable[[], bool]) -> None:
        self._is_asked, self._pid, self._is_passing = is_checkpoint_asked_for, os.getpid(), False
        self._previous = signal.signal(signal.SIGTERM, self._handle)

    def close(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)

    def _handle(self, *_: Any) -> None:
        if self._is_passing or os.getpid() != self._pid:
            self.close()
            signal.raise_signal(signal.SIGTERM)
        else:
            timer = threading.Timer(_WAIT_SECONDS, self._decide)
            timer.daemon = True
            timer.start()

    def _decide(self) -> None:
        if not self._is_asked():
            self._is_passing = True
            os.kill(self._pid, signal.SIGTERM)
