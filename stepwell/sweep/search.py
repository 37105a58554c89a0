"""Random and Bayesian search, by Optuna's samplers.

The study lives in memory. It is seeded and is told results in fixed batches, so a new driver samples
the same trials again, finds them finished in the store, and goes on from where the last one stopped.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from executor import require
from executor.api.config import canonical
from stepwell.sweep.spec import Point, Range, SearchSpec

_STARTUP_TRIALS = 8
_MAX_REPEATS = 200  # After this many in a row, the search space counts as exhausted.
_MARGIN = 1e-9  # Some quantiles are infinite at 0 and 1.


class Sampler:
    def __init__(self, search: SearchSpec) -> None:
        require("search", "optuna")
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.RandomSampler(search.seed % 2**32)
        if search.bayesian:
            with warnings.catch_warnings(action="ignore"):  # Optuna 4 calls the constant liar experimental.
                sampler = optuna.samplers.TPESampler(
                    seed=search.seed % 2**32, n_startup_trials=_STARTUP_TRIALS, constant_liar=True
                )
        self._search, self._study = search, optuna.create_study(direction="maximize", sampler=sampler)
        self._worst = optuna.trial.TrialState.PRUNED  # A failed trial would be ignored, and teach nothing.
        self._tried: set[str] = set()
        self._pending: list[Any] = []

    def ask(self) -> list[Point]:
        """Sample the next batch of untried points. Empty when the search is over."""
        left = self._search.trials - len(self._tried)
        points: list[Point] = []
        repeats = 0
        while len(points) < (min(left, self._search.batch) if self._search.is_adaptive else left):
            trial = self._study.ask()
            ranges = self._search.ranges
            drawn = {key: _draw(trial, key, ranges[key]) for key in sorted(ranges)}
            if (index := canonical({key: entry.raw for key, entry in drawn.items()})) not in self._tried:
                self._tried.add(index)
                self._pending.append(trial)
                points.append(drawn)
                repeats = 0
                continue
            self._study.tell(trial, state=self._worst)
            if (repeats := repeats + 1) > _MAX_REPEATS:
                break
        return points

    def tell(self, scores: Sequence[float | None]) -> None:
        """Report a score for each point of the last batch: higher is better, None if failed or pruned."""
        for trial, score in zip(self._pending, scores, strict=True):
            self._study.tell(trial, score, self._worst if score is None else None)
        self._pending = []


def _draw(trial: Any, key: str, space: Range) -> Any:
    if space.quantile is None:
        return space.choices[trial.suggest_categorical(key, range(len(space.choices)))]
    value = space.quantile(trial.suggest_float(key, _MARGIN, 1 - _MARGIN))
    return space.where.with_value(repr(value)) if isinstance(value, int | float) else value
