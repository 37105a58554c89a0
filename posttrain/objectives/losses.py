"""The losses, as functions of each answer's log-prob."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from posttrain.objectives import user_functions
from posttrain.objectives.preferences import FORMULAS, Formula, NoReference, Pair, mean_logprobs
from posttrain.settings import Loss

type LossInputs = dict[str, Any]
type LossFunction = Callable[[Any, LossInputs], Any]


class TrainingObjective(Protocol):
    """A loss over the examples `indices`. Log-probs are [..., answers], unless each example is one token."""

    @property
    def loss(self) -> LossFunction:
        """Gives each example's share of the loss, in JAX. Equal functions share a compilation."""

    def loss_inputs(self, indices: np.ndarray) -> LossInputs:
        """Return what the loss needs for each example of a batch. Padding gets zeros, and has no gradient.

        Hyperparameters are passed here as data, so that changing one recompiles nothing.
        """

    def metrics(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        """Return a batch's mean metrics, including `loss`."""

    def for_first_batch(self, indices: np.ndarray, score: Callable[[], np.ndarray]) -> "TrainingObjective":
        """Return the objective for step 1. `score` gives that batch's log-probs, rounded as in training."""


class Objective(TrainingObjective, Protocol):
    """A loss over a fixed dataset."""

    def eval_metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        """Return the metrics of the whole dataset."""

    def per_example(self, logprobs: np.ndarray) -> list[dict[str, np.ndarray]]:
        """Return the values that those metrics are means of. A table's `weight` is for all its columns."""


@dataclass(frozen=True)
class _WeightedSum:
    """The loss function of a `Preference`. The formulas are compiled in, and their weights are inputs."""

    formulas: tuple[Formula, ...]

    def __call__(self, logprobs: Any, inputs: LossInputs) -> Any:
        pair, weights = _pair(logprobs, inputs), inputs["weights"].reshape(-1, len(self.formulas))
        return sum(weights[:, number] * formula(pair) for number, formula in enumerate(self.formulas))


@dataclass(frozen=True)
class Preference:
    """A loss over pairs of a chosen and a rejected answer: DPO, or one of its relatives."""

    lengths: np.ndarray  # [pairs, 2]
    reference: np.ndarray | None  # the same
    beta: float
    settings: Loss = Loss()
    user_metrics: Sequence[Callable] = ()
    rescores_first_batch: bool = False

    @functools.cached_property
    def loss(self) -> _WeightedSum:
        terms = [term for term, _ in self.settings.terms]
        for function in filter(callable, terms):
            indices = np.arange(min(3, len(self.lengths)))
            made_up = -self.lengths[indices] * np.linspace(0.5, 2, 2 * len(indices)).reshape(-1, 2)
            user_functions.check_loss(function, _pair(made_up, self.loss_inputs(indices)))
        return _WeightedSum(
            tuple(functools.partial(user_functions.call, t) if callable(t) else FORMULAS[t] for t in terms)
        )

    def loss_inputs(self, indices: np.ndarray) -> LossInputs:
        ones, lengths = np.ones(len(indices)), self.lengths[indices]
        inputs = {
            "lengths": lengths,
            "mean_chosen_length": lengths[:, 0].mean() * ones,
            "beta": self.beta * ones,
            "label_smoothing": self.settings.label_smoothing * ones,
            "simpo_gamma": self.settings.simpo_gamma * ones,
            "weights": np.outer(ones / len(indices), [weight for _, weight in self.settings.terms]),
        }
        return inputs if self.reference is None else inputs | {"reference": self.reference[indices]}

    def metrics(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self._per_pair(indices, logprobs).items()}

    def eval_metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        indices = np.arange(len(logprobs))
        losses = self._per_pair(indices, logprobs)["loss"]
        stderr = float(losses.std(ddof=1) / np.sqrt(len(losses))) if len(losses) > 1 else float("nan")
        found = {**self.metrics(indices, logprobs), "loss_stderr": stderr, "pairs": len(losses)}
        return user_functions.metrics(self.user_metrics, _pair(logprobs, self.loss_inputs(indices)), found)

    def per_example(self, logprobs: np.ndarray) -> list[dict[str, np.ndarray]]:
        indices = np.arange(len(logprobs))
        own = user_functions.per_example(
            self.user_metrics, _pair(logprobs, self.loss_inputs(indices)), len(indices)
        )
        return [self._per_pair(indices, logprobs) | own]

    def for_first_batch(self, indices: np.ndarray, score: Callable[[], np.ndarray]) -> "Preference":
        if self.reference is None or not self.rescores_first_batch:
            return self
        reference = self.reference.copy()
        reference[indices] = score()
        rescored = replace(self, reference=reference)
        vars(rescored)["loss"] = self.loss  # A user's function would be compiled again.
        return rescored

    def _per_pair(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, np.ndarray]:
        logprobs, inputs = logprobs.astype(float), self.loss_inputs(indices)
        pair = _pair(logprobs, inputs)
        with np.errstate(invalid="ignore"):  # the loop reports a diverged run itself
            losses = len(indices) * np.asarray(self.loss(logprobs, inputs), float)
            margins = {"dpo_margin_policy": pair.chosen - pair.rejected}
            if self.reference is None:
                chosen, rejected = self.beta * np.array(mean_logprobs(pair))
            else:
                chosen, rejected = self.beta * (logprobs - inputs["reference"]).T
                margins["dpo_margin_ref"] = pair.ref_chosen.astype(float) - pair.ref_rejected
            rewards = {"dpo_chosen_reward": chosen, "dpo_rejected_reward": rejected}
            return {"loss": losses, "dpo_accuracy": chosen > rejected, **rewards, **margins}


def _pair(logprobs: Any, inputs: LossInputs) -> Pair:
    def sides(values: Any) -> tuple[Any, Any]:
        return values[..., 0].reshape(-1), values[..., 1].reshape(-1)

    reference = sides(inputs["reference"]) if "reference" in inputs else (NoReference(), NoReference())
    shared = ("mean_chosen_length", "beta", "label_smoothing", "simpo_gamma")
    return Pair(
        *sides(logprobs),
        *sides(inputs["lengths"]),
        **{name: inputs[name].reshape(-1) for name in shared},
        ref_chosen=reference[0],
        ref_rejected=reference[1],
    )


@dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy in nats, as a mean over tokens. For plain text, also in bits per byte."""

    lengths: np.ndarray  # [examples]
    text_bytes: int = 0
    user_metrics: Sequence[Callable] = ()
    weights: np.ndarray | None = None  # [examples]. Each multiplies its example's share of the loss.

    def _weighted(self, values: np.ndarray, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        return values if self.weights is None else values * self.weights[indices]

    @staticmethod
    def loss(logprobs: Any, inputs: LossInputs) -> Any:
        return -inputs["weight"] * logprobs[..., 0]

    def loss_inputs(self, indices: np.ndarray) -> LossInputs:
        return {"weight": self._weighted(np.full(len(indices), 1 / self.lengths[indices].sum()), indices)}

    def metrics(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        nats = -self._weighted(logprobs[:, 0], indices).sum(dtype=float)
        return {"loss": float(nats / self.lengths[indices].sum())}

    def eval_metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        nats = float(-self._weighted(logprobs[:, 0]).sum(dtype=float))
        loss = {"loss": nats / int(self.lengths.sum())}
        if self.text_bytes:
            return loss | {"bpb": nats / math.log(2) / self.text_bytes}
        found = loss | {"pairs": len(logprobs)}  # here a prompt and its answer
        return user_functions.metrics(
            self.user_metrics, user_functions.Answer(logprobs[:, 0], self.lengths), found
        )

    def per_example(self, logprobs: np.ndarray) -> list[dict[str, np.ndarray]]:
        loss = -self._weighted(logprobs[:, 0].astype(float)) / np.maximum(self.lengths, 1)
        table = {"loss": loss, "weight": self.lengths}
        if self.text_bytes:
            return [table | {"bpb": loss * self.lengths.sum() / math.log(2) / self.text_bytes}]
        answers = user_functions.Answer(logprobs[:, 0], self.lengths)
        return [table, *filter(None, [user_functions.per_example(self.user_metrics, answers, len(loss))])]

    def for_first_batch(self, indices: np.ndarray, score: Callable[[], np.ndarray]) -> "CrossEntropy":
        return self
