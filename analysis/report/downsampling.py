"""Downsamples curves for the page, one run at a time, so that only one full history is in memory.

A long curve is cut into buckets of consecutive points. Each bucket keeps its mean, which stays fair to
average over seeds, and its lowest and highest value, so no spike is lost. A bucket that holds NaN or
infinity has that as its mean. The first and the last point have buckets of their own.

A bucket stands at its middle point, whose step and value it keeps as they were logged. Its size is a
power of two, so a run that is shorter than its siblings has a bucket wherever they have one.
"""

import base64
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from analysis.runs.run import Curve, Run, last_step

POINTS_IN_PAGE = 220_000  # at most 4.7 MB
MIN_BUCKETS, MAX_BUCKETS = 80, 600
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class EncodedCurve:
    """A curve as little-endian arrays in base64: float64 steps and times, and float32 values."""

    steps: str
    times: str
    values: str  # the means; then, for a downsampled curve, the lows, the highs and the logged values


@dataclass
class Curves:
    metrics: dict[str, dict[Run, EncodedCurve]] = field(default_factory=dict)
    lengths: dict[Run, float | None] = field(default_factory=dict)


# Each finished run's curves and last step, by what they depend on.
type CurveCache = dict[str, tuple[dict[str, EncodedCurve], float | None]]


def collect_curves(runs: Sequence[Run], cache: CurveCache | None = None) -> Curves:
    """Read and downsample the runs' curves. With a `cache`, a store's finished runs are read only once."""
    found, kept = Curves(), {}
    axes: dict[str, str] = {}  # most curves share their steps and times with others
    points = POINTS_IN_PAGE // max(len(runs), 1)
    for run in runs:
        revision = run.metadata.get("revision")
        key = repr((run.folder, revision, list(run.summary), run.step_key, run.step_offset))
        curves, found.lengths[run] = entry = (cache or {}).get(key) or _encode_run(run, points, axes)
        if revision and run.finished:
            kept[key] = entry
        for name, curve in curves.items():
            found.metrics.setdefault(name, {})[run] = curve
    if cache is not None:
        cache.clear()
        cache.update(kept)
    return found


def _encode_run(run: Run, points: int, axes: dict[str, str]) -> tuple[dict[str, EncodedCurve], float | None]:
    curves, encoded = run.curves(), {}
    for name, curve in curves.items():
        steps, times, values = downsample(curve, min(max(points // len(curves), MIN_BUCKETS), MAX_BUCKETS))
        at, when = _encode(steps, "<f8"), _encode(times, "<f8")
        values = np.where(np.isfinite(values), values.clip(-FLOAT32_MAX, FLOAT32_MAX), values)
        encoded[name] = EncodedCurve(
            axes.setdefault(at, at), axes.setdefault(when, when), _encode(values, "<f4")
        )
    return encoded, last_step(curves) if curves else run.last_step


def downsample(curve: Curve, buckets: int) -> tuple[Any, Any, Any]:
    """Reduce a curve to at most `buckets` points. Returns the columns of an `EncodedCurve`."""
    steps, values, times = (np.asarray(column, float) for column in curve)
    times = np.fmax.accumulate(times)  # the clock of a resumed run may start again
    if (length := len(values)) <= buckets:
        return steps, times, values
    starts, middles, sizes = _buckets(length, buckets)
    finite = np.where(np.isfinite(values), values, np.nan)
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.add.reduceat(values, starts) / sizes
    lows, highs = np.fmin.reduceat(finite, starts), np.fmax.reduceat(finite, starts)
    return steps[middles], times[middles], np.concatenate([means, lows, highs, values[middles]])


@functools.lru_cache(maxsize=64)
def _buckets(length: int, most: int) -> tuple[Any, Any, Any]:
    """Cut a curve of this length. Returns each bucket's first index, middle index and size."""
    size = 2 ** math.ceil(math.log2(length / (most - 2)))
    middles = np.concatenate([np.arange(0, length - 1, size), [length - 1]])
    starts = np.concatenate([[0, 1], middles[2:-1] - size // 2, [length - 1]])
    return starts, middles, np.diff(starts, append=length)


def _encode(array: Any, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()
