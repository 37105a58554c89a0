"""Each step's batch, learning rate and evaluation. All follow from the step's number, so a resume is exact.

Step n is the state after n updates: step 0 is the starting model.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from posttrain.settings import Training


@dataclass(frozen=True)
class Schedule:
    training: Training
    examples: int
    drawn: int = 0  # the examples that the runs which this one continues have drawn

    @property
    def steps(self) -> int:
        # As a decimal fraction, since 1.1 * 800 / 8 is just above 110 in floating point.
        epochs = Fraction(str(self.training.epochs or 0))
        return self.training.steps or math.ceil(epochs * self.examples / self.training.batch_size)

    def evaluates(self, step: int) -> bool:
        return step == self.steps or step % self._eval_every == 0

    @property
    def evaluations(self) -> int:
        """The number of evaluations after step 0."""
        return math.ceil(self.steps / self._eval_every)

    @property
    def _eval_every(self) -> int:
        return self.training.eval_every or math.ceil(self.steps / 4)

    def learning_rate(self, step: int) -> float:
        """Return the rate of the update that leads to `step`. It is never 0, which would waste a batch."""
        training = self.training
        warmup = training.warmup_steps or round(training.warmup * self.steps)
        if step <= warmup:
            return training.lr * step / warmup
        stable = warmup  # the last step before the decay
        if training.decay == "wsd":
            stable = max(warmup, self.steps - round(training.decay_fraction * self.steps))
        if training.decay == "constant" or step <= stable:
            return training.lr
        progress = (step - 1 - stable) / (self.steps - stable)
        factor = (1 + math.cos(math.pi * progress)) / 2 if training.decay == "cosine" else 1 - progress
        return training.lr * (training.min_lr_ratio + (1 - training.min_lr_ratio) * factor)

    def batch(self, step: int) -> np.ndarray:
        """Return the indices of that update's examples. An epoch's last batch is filled from the next."""
        size = self.training.batch_size
        spots = (divmod(self.drawn + n, self.examples) for n in range((step - 1) * size, step * size))
        return np.array([_order(self.training.data_seed, epoch, self.examples)[at] for epoch, at in spots])


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, examples: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, and does not promise that of Generator's.
    return np.random.RandomState([seed, epoch]).permutation(examples)
