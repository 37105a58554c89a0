"""The losses, as functions of each answer's log-prob. The trainer knows only `Objective`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

type LossInputs = dict[str, Any]
type Loss = Callable[[Any, LossInputs], Any]


class Objective(Protocol):
    """A loss over one dataset. `indices` are a batch's examples, and log-probs are [..., answers]."""

    @staticmethod
    def loss(logprobs: Any, inputs: LossInputs) -> Any:
        """Return each example's share of the loss, in JAX. It is static, so that it compiles once."""

    def loss_inputs(self, indices: np.ndarray) -> LossInputs:
        """Return what the loss needs for each example of a batch. Padding gets zeros, and must cost 0.

        Hyperparameters are passed here as data, so that changing one recompiles nothing.
        """

    def metrics(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        """Return a batch's mean metrics, including `loss`."""

    def eval_metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        """Return the metrics of the whole dataset."""

    def for_first_batch(self, indices: np.ndarray, score: Callable[[], np.ndarray]) -> "Objective":
        """Return the objective for step 1. `score` gives that batch's log-probs, rounded as in training."""


@dataclass(frozen=True)
class Dpo:
    """Direct preference optimization: −log sigmoid(beta × (chosen − rejected log-ratio to the reference))."""

    reference: np.ndarray  # [pairs, 2]
    beta: float
    rescores_first_batch: bool = False

    @staticmethod
    def loss(logprobs: Any, inputs: LossInputs) -> Any:
        import jax

        gain = logprobs - inputs["reference"]
        return -inputs["weight"] * jax.nn.log_sigmoid(inputs["beta"] * (gain[..., 0] - gain[..., 1]))

    def loss_inputs(self, indices: np.ndarray) -> LossInputs:
        ones = np.ones(len(indices))
        return {"reference": self.reference[indices], "beta": self.beta * ones, "weight": ones / len(indices)}

    def metrics(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self._per_pair(indices, logprobs).items()}

    def eval_metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        indices = np.arange(len(logprobs))
        losses = self._per_pair(indices, logprobs)["loss"]
        stderr = float(losses.std(ddof=1) / np.sqrt(len(losses))) if len(losses) > 1 else float("nan")
        return {**self.metrics(indices, logprobs), "loss_stderr": stderr, "pairs": len(losses)}

    def for_first_batch(self, indices: np.ndarray, score: Callable[[], np.ndarray]) -> "Dpo":
        if not self.rescores_first_batch:
            return self
        reference = self.reference.copy()
        reference[indices] = score()
        return Dpo(reference, self.beta)

    def _per_pair(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, np.ndarray]:
        policy, reference = logprobs.astype(float).T, self.reference[indices].astype(float).T
        with np.errstate(invalid="ignore"):  # the loop reports a diverged run itself
            chosen, rejected = self.beta * (policy - reference)
            return {
                "loss": np.logaddexp(0, rejected - chosen),
                "dpo_accuracy": chosen > rejected,
                "dpo_chosen_reward": chosen,
                "dpo_rejected_reward": rejected,
                "dpo_margin_policy": policy[0] - policy[1],
                "dpo_margin_ref": reference[0] - reference[1],
            }


@dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy in nats, as a mean over tokens. For plain text, also in bits per byte."""

    lengths: np.ndarray  # [examples]
    text_bytes: int = 0

    @staticmethod
    def loss(logprobs: Any, inputs: LossInputs) -> Any:
        return -inputs["weight"] * logprobs[..., 0]

    def loss_inputs(self, indices: np.ndarray) -> LossInputs:
        return {"weight": np.full(len(indices), 1 / self.lengths[indices].sum())}

    def metrics(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        return {"loss": float(-logprobs.sum(dtype=float) / self.lengths[indices].sum())}

    def eval_metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        nats = float(-logprobs.sum(dtype=float))
        loss = {"loss": nats / int(self.lengths.sum())}
        if self.text_bytes:
            return loss | {"bpb": nats / math.log(2) / self.text_bytes}
        return loss | {"pairs": len(logprobs)}  # here a prompt and its answer

    def for_first_batch(self, indices: np.ndarray, score: Callable[[], np.ndarray]) -> "CrossEntropy":
        return self
