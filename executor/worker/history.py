"""A step's metric history, as JSON Lines."""

import functools
import json
import math
import operator
import os
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from executor.errors import UsageError
from executor.hardware.devices import memory_metrics
from stepwell_common import secrets

_SYSTEM_METRICS_SECONDS = 1.0
_NUMBERS = frozenset({int, float})


class History:
    """Appends metrics to `path`. Ranks other than 0 pass None, and write nothing."""

    def __init__(self, path: str | None) -> None:
        self.last_steps: dict[str, int] = {}  # The step at which each metric was last logged.
        self._path = path
        self._descriptor: int | None = None  # Open during a burst of rows, as opening costs more than a row.
        self._started = time.monotonic()
        self._last_sample: tuple[float, int] | None = None
        self._lock = threading.Lock()

    def close(self) -> int:
        """Close the file, which is when NFS sends it to its server. Returns its size."""
        with self._lock:
            self._close()
        return os.path.getsize(self._path) if self._path and os.path.exists(self._path) else 0

    def restore(self, blocks: Iterable[tuple[bytes, list[dict[str, Any]]]]) -> None:
        """Start from the lines that were logged before a checkpoint, so that replayed steps appear once."""
        for block, rows in blocks:
            self._write(block)
            for row in rows:
                self.last_steps |= dict.fromkeys(row, row["_step"])
                self._started = time.monotonic() - row["_runtime"]
        self.close()

    def append(self, metrics: Mapping[str, Any], step: int | None) -> dict[str, Any]:
        values = _masked(metrics)
        with self._lock:
            step = self.last_steps.get("_step", -1) + 1 if step is None else operator.index(step)
            now = time.monotonic()
            system = self._system_metrics(step, now)
            runtime = int((now - self._started) * 1e6) / 1e6  # Further digits only take time and room.
            row = {"_step": step, "_runtime": runtime, "_timestamp": time.time(), **system}
            row |= values
            row["_step"] = step
            self._write(_line(row).encode())
            if system:
                self._close()
            self.last_steps |= dict.fromkeys(row, step)
        return row

    def _write(self, data: bytes) -> None:
        while self._path and data:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            data = data[os.write(self._descriptor, data) :]

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = _close

    def _system_metrics(self, step: int, now: float) -> dict[str, float]:
        then, then_step = self._last_sample or (-math.inf, step)
        if now - then < _SYSTEM_METRICS_SECONDS or (self._last_sample and step <= then_step):
            return {}
        self._last_sample = now, step
        rate = {"throughput/steps_per_second": (step - then_step) / (now - then)} if step > then_step else {}
        return memory_metrics() | rate


def _line(row: dict[str, Any]) -> str:
    """A row as a line of JSON. Finite numbers go into a template, which takes half the time."""
    values = tuple(row.values())
    try:
        if _NUMBERS.issuperset(map(type, values)) and math.isfinite(sum(values)):
            return _template(*row) % values
    except OverflowError:
        pass
    return json.dumps(row) + "\n"


@functools.lru_cache(maxsize=64)
def _template(*names: str) -> str:
    return "{" + ", ".join(json.dumps(name).replace("%", "%%") + ": %r" for name in names) + "}\n"


def _masked(metrics: Mapping[str, Any]) -> Mapping[str, Any]:
    """The metrics as JSON values, without secrets. Most rows are plain numbers under names seen before."""
    is_plain = _NUMBERS.issuperset(map(type, metrics.values()))
    if is_plain and _are_plain_names(tuple(metrics), secrets.known_values()):
        return metrics
    return secrets.mask_data({name: _metric_value(name, value) for name, value in metrics.items()})


@functools.lru_cache(maxsize=64)
def _are_plain_names(names: tuple[Any, ...], known_secrets: frozenset[str]) -> bool:
    return all(isinstance(name, str) and secrets.mask_text(name, known_secrets) == name for name in names)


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
