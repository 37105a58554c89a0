"""Evaluation during training."""

from pathlib import Path
from typing import Protocol

from posttrain.data.token_cache import TokenDataset
from posttrain.nn.logprobs import score_set
from posttrain.objectives import scores
from posttrain.objectives.scores import Scores, Task
from posttrain.train.batches import Policy


class Evaluator(Protocol):
    """Measures the policy at the steps that the schedule names."""

    @property
    def sets(self) -> dict[str, TokenDataset]:
        """The examples that scoring's row shapes are chosen for."""

    def evaluate(self, step: int, policy: Policy) -> dict[str, float]:
        """Return the metrics to log."""

    def save(self, step: int, folder: Path) -> None:
        """Write what a resume or a later step needs, beside the weights of `step`."""

    def load(self, step: int, folder: Path) -> None:
        """Read what `save` wrote."""


class Validation:
    """Scores fixed sets. The log-probs are saved, so that `evaluate` need not compute them again.

    `known` has scores of the starting weights. With `starts_from_model`, those are the model's own weights.
    """

    def __init__(self, tasks: dict[str, Task], known: Scores, starts_from_model: bool = True) -> None:
        self.sets, self._tasks, self._starts_from_model = scores.sets_of(tasks), tasks, starts_from_model
        self._before: Scores = {}
        self._step, self._latest = 0, known

    def evaluate(self, step: int, policy: Policy) -> dict[str, float]:
        found = self._at(step)
        for name, examples in self.sets.items():
            if name not in found:
                found[name] = score_set(policy.frozen, policy.trained, examples, policy.plan)
        self._step, self._latest = step, found
        if step == 0 and self._starts_from_model:
            self._before = found
        return scores.metrics(self._tasks, found)

    def save(self, step: int, folder: Path) -> None:
        scores.save_all(folder, scores.BEFORE, self.sets, self._before)
        scores.save_all(folder, scores.AFTER, self.sets, self._at(step))

    def load(self, step: int, folder: Path) -> None:
        self._before = scores.find([folder], scores.BEFORE, self.sets)
        self._step, self._latest = step, scores.find([folder], scores.AFTER, self.sets)

    def _at(self, step: int) -> Scores:
        return self._latest if step == self._step else {}
