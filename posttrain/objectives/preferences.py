"""The preference losses, each written once for training and for metrics.

A formula takes a `Pair` and returns one value for each pair. Training gives it JAX arrays, and metrics give
it NumPy's, so that evaluating saved log-probs needs no JAX.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from executor import UsageError

type Array = Any
type Formula = Callable[["Pair"], Array]

_LARGEST_LOGPROB = -1e-7  # The odds of a certain answer are infinite.


@dataclass(frozen=True)
class Pair:
    """A batch of preference pairs. Each field has one value per pair. Log-probs are summed over tokens."""

    chosen: Array
    rejected: Array
    chosen_length: Array
    rejected_length: Array
    mean_chosen_length: Array  # over the whole batch, of which these pairs may be a part
    beta: Array
    label_smoothing: Array
    simpo_gamma: Array
    ref_chosen: Array
    ref_rejected: Array


class NoReference:
    """Stands for the reference's log-probs in a run that has none."""

    def _refuse(self, *_: object, **__: object) -> Any:
        raise UsageError(
            "A function reads pair.ref_chosen or pair.ref_rejected, but this run has no reference. That is "
            "so with reference_free=true, and for the losses simpo, orpo and sft."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __lt__ = __gt__ = __array__ = __jax_array__ = _refuse


def sigmoid(pair: Pair) -> Array:
    """DPO (Rafailov et al., 2023): (1 − ε) ℓ(βΔ) + ε ℓ(−βΔ), where ℓ(x) = −log σ(x) and ε smooths labels."""
    return _smoothed(pair, pair.beta * _margin(pair))


def robust(pair: Pair) -> Array:
    """Robust DPO (Chowdhury et al., 2024): [(1 − ε) ℓ(βΔ) − ε ℓ(−βΔ)] / (1 − 2ε), for label noise ε."""
    logits, flipped = pair.beta * _margin(pair), pair.label_smoothing
    return ((1 - flipped) * _logistic(logits) - flipped * _logistic(-logits)) / (1 - 2 * flipped)


def hinge(pair: Pair) -> Array:
    """SLiC (Zhao et al., 2023): max(0, 1 − βΔ)."""
    shortfall = 1 - pair.beta * _margin(pair)
    return (shortfall > 0) * shortfall


def ipo(pair: Pair) -> Array:
    """IPO (Azar et al., 2023): (Δ − 1 / 2β)², with Δ per token."""
    return (_margin_per_token(pair) - 1 / (2 * pair.beta)) ** 2


def sigmoid_norm(pair: Pair) -> Array:
    """Length-normalized DPO: `sigmoid`, with Δ per token."""
    return _smoothed(pair, pair.beta * _margin_per_token(pair))


def apo_zero(pair: Pair) -> Array:
    """APO-zero (D'Oosterlinck et al., 2024): σ(−βw) + σ(βl), for the answers' log-ratios w and l."""
    chosen, rejected = _log_ratios(pair)
    return _sigmoid(-pair.beta * chosen) + _sigmoid(pair.beta * rejected)


def sft(pair: Pair) -> Array:
    """The cross-entropy of the chosen answers, as a mean over the batch's tokens."""
    return -pair.chosen / pair.mean_chosen_length


def simpo(pair: Pair) -> Array:
    """SimPO (Meng et al., 2024): ℓ(β (chosen − rejected mean log-prob) − gamma), smoothed as `sigmoid` is."""
    chosen, rejected = mean_logprobs(pair)
    return _smoothed(pair, pair.beta * (chosen - rejected) - pair.simpo_gamma)


def orpo(pair: Pair) -> Array:
    """ORPO (Hong et al., 2024): `sft` + β ℓ(chosen − rejected log-odds), of the mean log-probs."""
    chosen, rejected = map(_log_odds, mean_logprobs(pair))
    return sft(pair) + pair.beta * _logistic(chosen - rejected)


FORMULAS: dict[str, Formula] = {
    each.__name__: each for each in (sigmoid, robust, hinge, ipo, sigmoid_norm, apo_zero, sft, simpo, orpo)
}


def mean_logprobs(pair: Pair) -> tuple[Array, Array]:
    return pair.chosen / pair.chosen_length, pair.rejected / pair.rejected_length


def _log_ratios(pair: Pair) -> tuple[Array, Array]:
    return pair.chosen - pair.ref_chosen, pair.rejected - pair.ref_rejected


def _margin(pair: Pair) -> Array:
    """Δ: how much more the chosen answer has gained on the reference than the rejected one."""
    chosen, rejected = _log_ratios(pair)
    return chosen - rejected


def _margin_per_token(pair: Pair) -> Array:
    chosen, rejected = _log_ratios(pair)
    return chosen / pair.chosen_length - rejected / pair.rejected_length


def _smoothed(pair: Pair, logits: Array) -> Array:
    return _logistic(logits) + pair.label_smoothing * logits  # since ℓ(−x) = ℓ(x) + x


def _logistic(x: Array) -> Array:
    return x.__array_namespace__().logaddexp(0.0, -x)


def _sigmoid(x: Array) -> Array:
    return x.__array_namespace__().exp(-_logistic(x))


def _log_odds(logprob: Array) -> Array:
    xp = logprob.__array_namespace__()
    return logprob - xp.log(-xp.expm1(xp.minimum(logprob, _LARGEST_LOGPROB)))
