"""Ctrl-C and SIGTERM during a run. The first asks for a clean stop; the second does not wait."""

import signal
import threading
import time
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Wrappers such as `timeout` deliver one signal twice, to the process and to its group.
_ECHO_SECONDS = 0.3


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number

    def _render_traceback_(self) -> list[str]:
        """What IPython shows."""
        return ["Stopped. Run the cell again to resume."]


class Interrupts:
    def __init__(self) -> None:
        self.received: int | None = None
        self._when = 0.0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            hangup = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)  # nohup
            self._earlier = {number: signal.signal(number, self._handle) for number in _SIGNALS + hangup}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self._when = number, time.monotonic()
        elif time.monotonic() - self._when > _ECHO_SECONDS:
            raise Interrupted(number)
