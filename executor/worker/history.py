"""A step's metric history, as JSON Lines."""

import json
import math
import operator
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from executor.errors import UsageError
from executor.hardware.devices import memory_metrics
from executor.store.records import history_rows
from stepwell_common import secrets

_SYSTEM_METRICS_SECONDS = 1.0


class History:
    """Appends metrics to `path`. Ranks other than 0 pass None, and write nothing."""

    def __init__(self, path: str | None) -> None:
        self.last_steps: dict[str, int] = {}  # The step at which each metric was last logged.
        self._path = path
        self._started = time.monotonic()
        self._last_sample: tuple[float, int] | None = None
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return os.path.getsize(self._path) if self._path and os.path.exists(self._path) else 0

    def restore(self, data: bytes) -> None:
        """Start from the rows that were logged before a checkpoint, so that replayed steps appear once."""
        data = data[: data.rfind(b"\n") + 1]
        if self._path:
            Path(self._path).write_bytes(data)
        for row in history_rows(data):
            self.last_steps |= dict.fromkeys(row, row["_step"])
            self._started = time.monotonic() - row["_runtime"]

    def append(self, metrics: Mapping[str, Any], step: int | None) -> dict[str, Any]:
        row = secrets.mask_data({name: _metric_value(name, value) for name, value in metrics.items()})
        with self._lock:
            step = self.last_steps.get("_step", -1) + 1 if step is None else operator.index(step)
            times = {"_runtime": time.monotonic() - self._started, "_timestamp": time.time()}
            row = {"_step": step} | times | self._system_metrics(step) | row | {"_step": step}
            if self._path:
                with open(self._path, "a") as file:
                    file.write(json.dumps(row) + "\n")
            self.last_steps |= dict.fromkeys(row, step)
        return row

    def _system_metrics(self, step: int) -> dict[str, float]:
        now = time.monotonic()
        then, then_step = self._last_sample or (-math.inf, step)
        if now - then < _SYSTEM_METRICS_SECONDS or (self._last_sample and step <= then_step):
            return {}
        self._last_sample = now, step
        rate = {"throughput/steps_per_second": (step - then_step) / (now - then)} if step > then_step else {}
        return memory_metrics() | rate


def _metric_value(name: str, value: Any) -> Any:
    if not isinstance(name, str):
        raise UsageError(f"A metric's name must be text, not {name!r}.")
    if value is None or isinstance(value, bool | int | str):
        return value
    try:
        number = value.item() if hasattr(value, "item") else value
        return number if isinstance(number, int) else float(number)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The metric {name!r} is a {type(value).__name__}. Log a single number.") from None
