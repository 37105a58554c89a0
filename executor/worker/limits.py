"""Limits that a worker enforces on itself, since no driver may be running: hangs, and the budget."""

import contextlib
import json
import math
import time

import psutil

from executor.store.files import Files

_BUSY_CORES = 0.05  # Heartbeats alone use a tenth of this.


class CpuWatch:
    """Notes when this process and its children last did any real work."""

    def __init__(self) -> None:
        self._busy_at = self._sampled_at = time.monotonic()
        self._used = 0.0

    def idle_seconds(self) -> float:
        now, used, process = time.monotonic(), 0.0, psutil.Process()
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                used += sum(each.cpu_times()[:4])
        if used - self._used > _BUSY_CORES * (now - self._sampled_at):
            self._busy_at = now
        self._sampled_at, self._used = now, used
        return now - self._busy_at


class Allowance:
    """How long a job may go on before its launch's budget is spent.

    A live driver keeps renewing this. When it stops, its jobs run on until they have spent what was left.
    """

    def __init__(self, files: Files, key: str, lease_seconds: float) -> None:
        self._files, self._key, self._lease_seconds = files, key, lease_seconds
        self._seen: bytes | None = None
        self._deadline = time.monotonic() + lease_seconds

    def is_spent(self) -> bool:
        if (found := self._files.read(self._key)) and found != self._seen:
            self._seen, seconds = found, json.loads(found)["seconds"]
            self._deadline = time.monotonic() + max(
                math.inf if seconds is None else seconds, self._lease_seconds
            )
        return time.monotonic() > self._deadline
