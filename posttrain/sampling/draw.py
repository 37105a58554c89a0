"""Draws each row's next token from its logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posttrain.settings import Sampling


class Distribution(NamedTuple):
    """The settings that shape a draw. They are arrays, so that another value needs no compilation."""

    temperature: np.ndarray
    top_k: np.ndarray | None
    top_p: np.ndarray | None

    @staticmethod
    def of(sampling: Sampling) -> "Distribution":
        return Distribution(
            np.asarray(sampling.temperature, np.float32),
            None if sampling.top_k is None else np.asarray(sampling.top_k, np.float32),
            None if sampling.top_p == 1 else np.asarray(sampling.top_p, np.float32),
        )


class Draw(NamedTuple):
    token: jax.Array
    logprob: jax.Array
    entropy: jax.Array


def draw(logits: jax.Array, noise: jax.Array, distribution: Distribution) -> Draw:
    """Sample by the Gumbel-max trick, so that similar models, given the same noise, mostly agree."""
    temperature, top_k, top_p = distribution
    logprobs = jax.nn.log_softmax(logits / jnp.where(temperature > 0, temperature, 1))
    probs, scores = jnp.exp(logprobs), logits + temperature * noise
    entropy = -(probs * logprobs).sum(axis=-1)
    if top_k is not None:
        probs = _keep_likeliest(probs, jnp.ones_like(probs), top_k)
    if top_p is not None:
        probs = _keep_likeliest(probs, probs, top_p * probs.sum(axis=-1, keepdims=True))
    if top_k is not None or top_p is not None:
        scores = jnp.where(probs > 0, scores, -jnp.inf)
    token = _argmax(scores)
    return Draw(token, jnp.take_along_axis(logprobs, token[:, None], axis=-1)[:, 0], entropy)


def _keep_likeliest(probs: jax.Array, weights: jax.Array, enough: jax.typing.ArrayLike) -> jax.Array:
    """Zero all but the fewest likeliest tokens whose weights add up to `enough`, and any that tie with them.

    The threshold is found bit by bit, as positive floats order like their bits. A sort takes far longer.
    """
    bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

    def try_bit(number: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | 1 << 29 - number  # No probability has the top two bits.
        kept = jnp.where(bits >= higher, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(kept >= enough, higher, threshold)

    return jnp.where(bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[:, :1])), probs, 0)


def _argmax(scores: jax.Array) -> jax.Array:
    """Find each row's first maximum with two plain reductions, which XLA vectorizes, unlike `argmax`."""
    scores, size = jax.lax.optimization_barrier(scores), scores.shape[-1]
    is_best = scores == scores.max(axis=-1, keepdims=True)
    return jnp.where(is_best, jnp.arange(size, dtype=jnp.float32), size - 1).min(axis=-1).astype(jnp.int32)
