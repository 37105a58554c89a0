"""The loss of GRPO and of on-policy distillation, which differ only in their advantages.

A token costs −w min(rA, clip(r, 1 − ε, 1 + ε_high) A) + β r (e^d − d − 1) (Shao et al., 2024), where r is its
probability over that before the rollout's first update, and d is the reference's log-prob less its own. w is
the trainer's probability over the sampler's, up to 2. They differ by rounding, which matters in bfloat16.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from posttrain.objectives.losses import LossInputs
from posttrain.settings import Normalization, PolicyLoss, RewardScale

_MAX_CORRECTION = 2.0
_SMALLEST_DEVIATION = 1e-4


def group_advantages(rewards: np.ndarray, scale: RewardScale) -> np.ndarray:
    """Centre rewards, [prompts, answers], within each group. NaN is no reward, and gets no advantage."""
    advantages = np.zeros_like(rewards)
    for group, into in zip(rewards, advantages, strict=True):
        if not is_flat(group):  # The mean of equal rewards may be rounded, and leave noise.
            into[:] = np.nan_to_num(group - np.nanmean(group))
            if scale != "none":
                into /= np.nanstd(group if scale == "group" else rewards, ddof=1) + _SMALLEST_DEVIATION
    return advantages


def is_flat(group: np.ndarray) -> bool:
    return len(set(group[~np.isnan(group)].tolist())) < 2


def answer_weights(lengths: np.ndarray, normalization: Normalization, limit: int) -> np.ndarray:
    """Return the weight of each answer's tokens. `lengths` covers the whole update, with 0 where masked."""
    divisors = {"dapo": lengths.sum(), "dr_grpo": len(lengths) * limit, "grpo": len(lengths) * lengths}
    return (lengths > 0) / np.maximum(divisors[normalization], 1)


@dataclass(frozen=True)
class PolicyGradient:
    """A loss whose examples are distinct tokens: answers that begin alike have those tokens in common.

    Such a token has one r. So its costs add up to two terms, for the advantages above and below 0.
    """

    settings: PolicyLoss
    merged: np.ndarray  # For each token of each answer: its number among the distinct tokens,
    advantages: np.ndarray
    weights: np.ndarray
    sampled: np.ndarray  # and the sampler's log-prob.
    reference: np.ndarray | None = None  # For each distinct token: the reference's log-prob,
    old: np.ndarray | None = None  # and the trainer's, before the first update on these tokens.

    @staticmethod
    def loss(logprobs: Any, inputs: LossInputs) -> Any:
        from jax.lax import stop_gradient

        return _terms(logprobs, stop_gradient(logprobs), inputs)["loss"]

    def loss_inputs(self, indices: np.ndarray) -> LossInputs:
        settings, ones = self.settings, np.ones(len(indices))

        def total(values: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(self.merged, values)[indices]

        inputs = {
            "above": total(self.weights * np.maximum(self.advantages, 0)),
            "below": total(self.weights * np.minimum(self.advantages, 0)),
            "sampled": total(self.sampled) / total(),
            "old": 0 * ones if self.old is None else self.old[indices],
            "is_reused": (self.old is not None) * ones,
            "lowest": (1 - settings.epsilon) * ones,
            "highest": (1 + settings.epsilon_high) * ones,
        }
        if self.reference is not None:
            inputs |= {"reference": self.reference[indices], "beta": settings.beta * total(self.weights)}
        return inputs

    def metrics(self, indices: np.ndarray, logprobs: np.ndarray) -> dict[str, float]:
        if not len(indices):
            return {"loss": 0.0}
        logprobs = logprobs.astype(float)
        terms = _terms(logprobs, logprobs, self.loss_inputs(indices))
        by_token = {name: values[self.merged] for name, values in terms.items()}
        low, high = by_token["low"] & (self.advantages < 0), by_token["high"] & (self.advantages > 0)
        gap = np.abs(by_token["old"] - self.sampled)
        found = {
            "loss": terms["loss"].sum(),
            "clip_ratio/low_mean": low.mean(),
            "clip_ratio/high_mean": high.mean(),
            "clip_ratio/region_mean": (low | high).mean(),
            "sampling/sampling_logp_difference/mean": gap.mean(),
            "sampling/sampling_logp_difference/max": gap.max(),
        } | ({"kl": by_token["kl"].mean()} if "kl" in terms else {})
        return {name: float(value) for name, value in found.items()}

    def for_first_batch(self, indices: np.ndarray, score: Callable[[], np.ndarray]) -> "PolicyGradient":
        return self

    def reused(self, old: np.ndarray) -> "PolicyGradient":
        return replace(self, old=old)


def _terms(logprobs: Any, constant: Any, inputs: LossInputs) -> dict[str, Any]:
    """Compute each token's loss and metrics, in JAX or NumPy. `constant` is `logprobs` with no gradient."""
    xp = logprobs.__array_namespace__()
    old = xp.where(inputs["is_reused"] > 0, inputs["old"], constant)
    ratio = xp.exp(logprobs - old)
    low, high = ratio < inputs["lowest"], ratio > inputs["highest"]
    above, below = xp.where(high, inputs["highest"], ratio), xp.where(low, inputs["lowest"], ratio)
    correction = xp.minimum(xp.exp(old - inputs["sampled"]), _MAX_CORRECTION)
    loss = -correction * (above * inputs["above"] + below * inputs["below"])
    terms = {"loss": loss, "old": old, "low": low, "high": high}
    if "reference" in inputs:
        distance = xp.where(inputs["beta"] > 0, inputs["reference"] - logprobs, 0)  # Padding may overflow.
        terms["kl"] = ratio * (xp.expm1(distance) - distance)
        terms["loss"] = loss + inputs["beta"] * terms["kl"]
    return terms
