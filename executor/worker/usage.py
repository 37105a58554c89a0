"""Measuring an attempt's time and peak memory, to compare with its estimate.

Set-up cannot be timed directly, since the first unit of work also pays for loading and compiling. So it is
the time to the first progress report, less what those units would have taken at the later rate.
"""

import resource
import sys
import time

from executor.hardware.devices import device_memory_peak
from executor.store.records import Usage

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class UsageTracker:
    def __init__(self, resumed_at: int) -> None:
        self._resumed_at, self._started = resumed_at, time.monotonic()
        self._peaks_before = _peaks()
        self._first: tuple[float, int] | None = None
        self._last = self._started, resumed_at

    def progress(self, done: int) -> None:
        if done > self._last[1]:
            self._last = time.monotonic(), done
            self._first = self._first or self._last

    def seconds_left(self, total: int) -> float | None:
        """The time to reach `total`, at the pace since the first unit of work, if there is a pace yet."""
        first, (now, done) = self._first, self._last
        if not (total and first and done > first[1]):
            return None
        return (now - first[0]) / (done - first[1]) * max(0, total - done)

    def usage(self, total: int, finished: bool, warm: bool) -> Usage:
        elapsed, setup = time.monotonic() - self._started, None
        if self._first and self._first != self._last:
            unit_time = (self._last[0] - self._first[0]) / (self._last[1] - self._first[1])
            setup = max(0, self._first[0] - self._started - unit_time * (self._first[1] - self._resumed_at))
        if finished and not self._resumed_at:
            share: float | None = 1
        else:
            share = ((total if finished else self._last[1]) - self._resumed_at) / total if total else None
        return Usage(elapsed - (setup or 0), setup, share, warm, self._peak_memory())

    def _peak_memory(self) -> int | None:
        """Return this attempt's peak memory. None if the process's peak is an earlier step's."""
        (host_before, device_before), (host, device) = self._peaks_before, _peaks()
        before, now = (device_before, device) if device else (host_before, host)
        return now if now > before else None


def _peaks() -> tuple[int, int]:
    host = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return host * _RSS_UNIT, device_memory_peak()
