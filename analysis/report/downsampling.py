"""Downsamples curves for the page, one run at a time, so that only one full history is in memory.

A long curve is cut into buckets of consecutive points. Each bucket keeps its mean, which stays fair to
average over seeds, and its lowest and highest value, so no spike is lost. A bucket that holds NaN or
infinity has that as its mean. The first and the last point have buckets of their own.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from analysis.runs.run import Curve, Run, last_step

POINTS_IN_PAGE = 220_000  # about 3.5 MB
MIN_BUCKETS, MAX_BUCKETS = 80, 500
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class EncodedCurve:
    """A curve as little-endian arrays in base64: float64 steps and times, and float32 values."""

    steps: str
    times: str
    values: str  # the means; then, for a downsampled curve, the lows and the highs


@dataclass
class Curves:
    metrics: dict[str, dict[Run, EncodedCurve]] = field(default_factory=dict)
    lengths: dict[Run, float | None] = field(default_factory=dict)


def collect_curves(runs: Sequence[Run]) -> Curves:
    found = Curves()
    axes: dict[str, str] = {}  # most curves share their steps and times with others
    for run in runs:
        curves = run.curves()
        found.lengths[run] = last_step(curves) if curves else run.last_step
        buckets = POINTS_IN_PAGE // max(len(runs) * len(curves), 1)
        for name, curve in curves.items():
            steps, times, values = downsample(curve, min(max(buckets, MIN_BUCKETS), MAX_BUCKETS))
            at, when = _encode(steps, "<f8"), _encode(times, "<f8")
            values = np.where(np.isfinite(values), values.clip(-FLOAT32_MAX, FLOAT32_MAX), values)
            encoded = EncodedCurve(
                axes.setdefault(at, at), axes.setdefault(when, when), _encode(values, "<f4")
            )
            found.metrics.setdefault(name, {})[run] = encoded
    return found


def downsample(curve: Curve, buckets: int) -> tuple[Any, Any, Any]:
    steps, values, times = (np.asarray(column, float) for column in curve)
    times = np.fmax.accumulate(times)  # the clock of a resumed run may start again
    if len(values) <= buckets:
        return steps, times, values
    starts = np.concatenate([[0], np.linspace(1, len(values) - 1, buckets - 1).astype(int)])
    sizes = np.diff(starts, append=len(values))
    finite = np.where(np.isfinite(values), values, np.nan)
    with np.errstate(invalid="ignore", over="ignore"):
        steps, times, means = (np.add.reduceat(column, starts) / sizes for column in (steps, times, values))
    return (
        steps,
        times,
        np.concatenate([means, np.fmin.reduceat(finite, starts), np.fmax.reduceat(finite, starts)]),
    )


def _encode(array: Any, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()
