"""Compares two groups example by example."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from analysis.runs.examples import Examples


@dataclass(frozen=True, eq=False)
class GroupExamples:
    """How far each example pulls each of a group's runs from that run's own mean."""

    ids: list[str]
    pulls: np.ndarray  # [runs, examples]
    levels: frozenset[float]  # Up to three of the distinct values. Two are right and wrong, on any scale.

    @classmethod
    def of(cls, runs: Sequence[Examples]) -> Self:
        ids = sorted(runs[0].values)
        values = np.array([[run.values[id] for id in ids] for run in runs])
        weights = np.array([[run.weights[id] for id in ids] for run in runs])
        weights /= weights.mean(axis=1, keepdims=True)
        pulls = weights * (values - (weights * values).mean(axis=1, keepdims=True))
        return cls(ids, pulls, frozenset(np.unique(values)[:3].tolist()))

    def variance_of_difference(self, other: Self) -> tuple[float, float]:
        """Return the sampling variance of the difference in means, and the part that is runs disagreeing."""
        size = len(self.ids)
        squares = float(np.square(self.pulls.mean(axis=0) - other.pulls.mean(axis=0)).sum())
        if len(levels := self.levels | other.levels) == 2:
            # Count one more win for each side, or a lead of 4 examples to 0 would be called significant.
            step = max(levels) - min(levels)
            squares += 2 * step * step
        from_runs = 0.0
        if min(len(self.pulls), len(other.pulls)) > 1:
            from_runs = sum(float(g.pulls.var(axis=0, ddof=1).sum()) / len(g.pulls) for g in (self, other))
        return squares / (size * (size - 1)), from_runs / (size * (size - 1))
