"""Blockwise (flash) attention over rows packed as prefix trees, in plain JAX.

Most blocks of a packed row pair one example's queries with another's keys, and are skipped. No array is
quadratic in the row's length, and the backward pass needs only the output and each query's log-sum-exp.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

SAVEABLE = "kept"  # tags the activations that are saved when activation checkpointing is off
_MASKED = -1e30


class Blocks(NamedTuple):
    """A micro-batch's block-sparse attention mask, which all layers share."""

    subtree_end: jax.Array  # [blocks, rows, block]
    positions: jax.Array
    window: jax.Array
    seen: jax.Array  # [blocks, blocks]: for each query block, the key blocks, visible ones first
    counts: jax.Array  # [blocks]: how many key blocks are visible

    @staticmethod
    def of(ends: jax.Array, positions: jax.Array, window: int | None, max_size: int) -> "Blocks":
        count = -(-ends.shape[1] // max_size)
        size = 8 * -(-ends.shape[1] // (8 * count))
        ends, positions = (_to_blocks(x, 1, count, size, count * size) for x in (ends, positions))
        numbers, window = jnp.arange(count), window or 2 * count * size
        reached = ends.max(axis=-1) > size * numbers[:, None, None]
        near = positions.min(axis=-1)[:, None] - positions.max(axis=-1) < window
        live = (reached & near).any(axis=-1) & (numbers <= numbers[:, None])
        return Blocks(ends, positions, jnp.asarray(window), jnp.argsort(~live), live.sum(axis=1))

    def visible(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """Return the mask [rows, 1, 1, block, block] between one block of queries and one of keys."""
        size = self.subtree_end.shape[-1]
        query, key = queries * size + jnp.arange(size)[:, None], keys * size + jnp.arange(size)
        near = self.positions[queries][:, :, None] - self.positions[keys][:, None, :] < self.window
        return ((key <= query) & (query < self.subtree_end[keys][:, None, :]) & near)[:, None, None]


class RunningSoftmax(NamedTuple):
    """Attention over the blocks of keys so far. The result is `out / total`."""

    peak: jax.Array
    total: jax.Array
    out: jax.Array

    @staticmethod
    def start(q: jax.Array) -> "RunningSoftmax":
        zeros = jnp.zeros((*q.shape[:-1], 1))
        return RunningSoftmax(zeros + _MASKED, zeros, jnp.zeros(q.shape))

    def add(
        self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, cap: float | None
    ) -> "RunningSoftmax":
        scores = jnp.where(visible, _scores(q, k, cap), _MASKED)
        peak = jnp.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        total = rescale * self.total + weights.sum(axis=-1, keepdims=True)
        return RunningSoftmax(peak, total, rescale * self.out + _einsum("rhgqk,rhkd->rhgqd", weights, v))


def attend(q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks, cap: float | None) -> jax.Array:
    """Compute attention. `q` is scaled, [rows, kv_heads, group, length, head]; `k` and `v` have no group."""
    count, _, size = blocks.subtree_end.shape
    out = _attend(*(_to_blocks(each, each.ndim - 2, count, size, 0) for each in (q, k, v)), blocks, cap)
    return jnp.moveaxis(out, 0, 3).reshape(*q.shape[:3], count * size, -1)[..., : q.shape[3], :]


@partial(jax.custom_vjp, nondiff_argnums=[4])
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks, cap: float | None) -> jax.Array:
    return _forward(q, k, v, blocks, cap)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks, cap: float | None) -> tuple:
    def query_block(block: tuple) -> tuple[jax.Array, jax.Array]:
        number, q = block

        def key_block(i: jax.Array, softmax: RunningSoftmax) -> RunningSoftmax:
            other = blocks.seen[number, i]
            return softmax.add(q, k[other], v[other], blocks.visible(number, other), cap)

        peak, total, out = jax.lax.fori_loop(0, blocks.counts[number], key_block, RunningSoftmax.start(q))
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, lse = checkpoint_name(jax.lax.map(query_block, (jnp.arange(len(q)), q)), SAVEABLE)
    return out, (q, k, v, blocks, out, lse)


def _backward(cap: float | None, saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, blocks, out, lse = saved
    delta = (d_out.astype(jnp.float32) * out).sum(axis=-1, keepdims=True)

    def query_block(d_kv: tuple, block: tuple) -> tuple[tuple, jax.Array]:
        number, q, d_out, lse, delta = block
        # Transposed once here, or the compiler would transpose each block of weights.
        q_t, d_out_t = (jnp.moveaxis(each, -1, 2) for each in (q, d_out))

        def key_block(i: jax.Array, carry: tuple) -> tuple:
            d_q, d_k, d_v = carry
            other = blocks.seen[number, i]
            scores = _scores(q, k[other], cap)
            weights = jnp.where(blocks.visible(number, other), jnp.exp(scores - lse), 0)
            d_scores = weights * (_einsum("rhgqd,rhkd->rhgqk", d_out, v[other]) - delta)
            d_scores = d_scores * (1 - (scores / cap) ** 2) if cap else d_scores
            return (
                d_q + _einsum("rhgqk,rhkd->rhgqd", d_scores, k[other]),
                _add_block(d_k, other, _einsum("rhdgq,rhgqk->rhdk", q_t, d_scores.astype(q.dtype))),
                _add_block(d_v, other, _einsum("rhdgq,rhgqk->rhdk", d_out_t, weights.astype(q.dtype))),
            )

        d_q, *rest = jax.lax.fori_loop(0, blocks.counts[number], key_block, (jnp.zeros(q.shape), *d_kv))
        return tuple(rest), d_q.astype(q.dtype)

    zeros = jnp.zeros(k.swapaxes(-1, -2).shape)
    d_kv, d_q = jax.lax.scan(query_block, (zeros, zeros), (jnp.arange(len(q)), q, d_out, lse, delta))
    return d_q, *(each.swapaxes(-1, -2).astype(k.dtype) for each in d_kv), None


_attend.defvjp(_forward, _backward)


def _scores(q: jax.Array, k: jax.Array, cap: float | None) -> jax.Array:
    scores = _einsum("rhgqd,rhkd->rhgqk", q, k)
    return cap * jnp.tanh(scores / cap) if cap else scores


def _einsum(axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(axes, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _add_block(blocks: jax.Array, number: jax.Array, more: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[number] + more, number, axis=0)


def _to_blocks(array: jax.Array, axis: int, count: int, size: int, filler: int) -> jax.Array:
    """Pad an axis to whole blocks, and move the block axis first."""
    padding = [(0, count * size - length if at == axis else 0) for at, length in enumerate(array.shape)]
    array = jnp.pad(array, padding, constant_values=filler)
    return jnp.moveaxis(array.reshape(*array.shape[:axis], count, size, *array.shape[axis + 1 :]), axis, 0)
