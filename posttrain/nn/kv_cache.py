"""What the decoder's layers remember of the tokens so far.

To a sampler, a cache is any pytree whose arrays have one row for each sequence on their first axis. It copies
rows, and never looks inside one. A token at position -1 is padding, and must leave the cache as it was.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from posttrain.hf.layers import Attention
from posttrain.nn import blockwise


class KVCache(NamedTuple):
    keys: jax.Array  # [rows, layers, kv_heads, length, head_size]
    values: jax.Array

    @staticmethod
    def empty(spec: Attention, layers: int, rows: int, length: int, dtype: str) -> "KVCache":
        shape = rows, layers, spec.kv_heads, length + -length % _block_size(), spec.head_size
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def write(self, layer: jax.Array, positions: jax.Array, keys: jax.Array, values: jax.Array) -> "KVCache":
        """Store one layer's keys and values, [rows, kv_heads, tokens, head_size], at `positions`."""

        def write_row(old: jax.Array, positions: jax.Array, new: jax.Array) -> jax.Array:
            at = old.at[layer, jnp.arange(len(new))[:, None], positions]
            return at.set(new.astype(old.dtype), mode="drop", wrap_negative_indices=False)

        write = jax.vmap(write_row)
        return KVCache(write(self.keys, positions, keys), write(self.values, positions, values))

    def attend(
        self, layer: jax.Array, positions: jax.Array, q: jax.Array, window: jax.Array, cap: float | None
    ) -> jax.Array:
        """Attend to one layer's cache, block by block, so that the cost follows the part that is in use."""
        size, (rows, _, heads, _, head_size) = _block_size(), self.keys.shape

        def key_block(number: jax.Array, softmax: blockwise.RunningSoftmax) -> blockwise.RunningSoftmax:
            start, shape = (0, layer, 0, number * size, 0), (rows, 1, heads, size, head_size)
            k, v = (jax.lax.dynamic_slice(each, start, shape)[:, 0] for each in self)
            distance = positions[:, None, None, :, None] - (number * size + jnp.arange(size))
            return softmax.add(q, k, v, (distance >= 0) & (distance < window), cap)

        blocks = jnp.maximum(positions.max(), 0) // size + 1
        softmax = jax.lax.fori_loop(0, blocks, key_block, blockwise.RunningSoftmax.start(q))
        return softmax.out / softmax.total


def _block_size() -> int:
    return 32 if jax.default_backend() == "cpu" else 512
