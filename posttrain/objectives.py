"""Losses, as functions of each answer's log-probability. The training loop knows only `Objective`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

type Terms = dict[str, Any]
type Loss = Callable[[Any, Terms], Any]


class Objective(Protocol):
    """A loss over one set of examples. `members` index that set, and log-probs are [..., answers]."""

    @property
    def loss(self) -> Loss:
        """A module-level JAX function of log-probs and terms. It gives each example's share of the loss."""

    def terms(self, members: np.ndarray) -> Terms:
        """What the loss needs to know of each example in a batch. Padding gets zeros, and must cost 0.

        Settings travel here as data, so that changing one compiles nothing.
        """

    def metrics(self, members: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        """Means over a batch, with `loss` among them."""

    def evaluation(self, logprobs: np.ndarray) -> dict[str, float]:
        """The metrics of the whole set."""

    def for_first_batch(self, members: np.ndarray, score: Callable[[], np.ndarray]) -> "Objective":
        """`score` gives the starting model's log-probs of that batch, rounded just as training's will be."""


def _dpo_loss(logprobs: Any, terms: Terms) -> Any:
    import jax

    gain = logprobs - terms["reference"]
    return -terms["weight"] * jax.nn.log_sigmoid(terms["beta"] * (gain[..., 0] - gain[..., 1]))


@dataclass(frozen=True)
class Dpo:
    reference: np.ndarray  # [pairs, 2]
    beta: float
    rescores_first_batch: bool = False

    @property
    def loss(self) -> Loss:
        return _dpo_loss

    def terms(self, members: np.ndarray) -> Terms:
        ones = np.ones(len(members))
        return {"reference": self.reference[members], "beta": self.beta * ones, "weight": ones / len(members)}

    def metrics(self, members: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self._of_each_pair(members, logprobs).items()}

    def evaluation(self, logprobs: np.ndarray) -> dict[str, float]:
        everyone = np.arange(len(logprobs))
        losses = self._of_each_pair(everyone, logprobs)["loss"]
        stderr = float(losses.std(ddof=1) / np.sqrt(len(losses))) if len(losses) > 1 else float("nan")
        return {**self.metrics(everyone, logprobs), "loss_stderr": stderr, "pairs": len(losses)}

    def for_first_batch(self, members: np.ndarray, score: Callable[[], np.ndarray]) -> "Dpo":
        if not self.rescores_first_batch:
            return self
        reference = self.reference.copy()
        reference[members] = score()
        return Dpo(reference, self.beta)

    def _of_each_pair(self, members: np.ndarray, logprobs: np.ndarray) -> dict[str, np.ndarray]:
        policy, reference = logprobs.astype(float).T, self.reference[members].astype(float).T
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


def _likelihood_loss(logprobs: Any, terms: Terms) -> Any:
    return -terms["weight"] * logprobs[..., 0]


@dataclass(frozen=True)
class Likelihood:
    """Cross-entropy in nats, as a mean over tokens. For plain text, also in bits for each of its bytes."""

    lengths: np.ndarray  # [examples]
    text_bytes: int = 0

    @property
    def loss(self) -> Loss:
        return _likelihood_loss

    def terms(self, members: np.ndarray) -> Terms:
        return {"weight": np.full(len(members), 1 / self.lengths[members].sum())}

    def metrics(self, members: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        return {"loss": float(-logprobs.sum(dtype=float) / self.lengths[members].sum())}

    def evaluation(self, logprobs: np.ndarray) -> dict[str, float]:
        nats = float(-logprobs.sum(dtype=float))
        loss = {"loss": nats / int(self.lengths.sum())}
        if self.text_bytes:
            return loss | {"bpb": nats / math.log(2) / self.text_bytes}
        return loss | {"pairs": len(logprobs)}  # of a prompt and its answer

    def for_first_batch(self, members: np.ndarray, score: Callable[[], np.ndarray]) -> "Likelihood":
        return self
