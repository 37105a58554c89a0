"""What the decoder's layers remember of the tokens so far.

To a sampler, a cache is any pytree whose arrays have one row for each sequence on their first axis. It copies
rows, and never looks inside one. A token at position -1 is padding, and must leave the cache as it was.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from posttrain.hf.layers import Attention
from posttrain.nn import blockwise


class KVCache(NamedTuple):
    keys: jax.Array  # [rows, layers, kv_heads, length, head_size]
    values: jax.Array
    shared: jax.Array | None = None  # See `in_groups`.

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
        return self._replace(
            keys=write(self.keys, positions, keys), values=write(self.values, positions, values)
        )

    def attend(
        self, layer: jax.Array, positions: jax.Array, q: jax.Array, window: jax.Array, cap: float | None
    ) -> jax.Array:
        """Attend to one layer's cache, block by block, so that the cost follows the part that is in use."""
        rows, _, heads, length, head_size = self.keys.shape

        def read(cache: jax.Array, groups: int, start: jax.Array, size: int) -> jax.Array:
            """Read a block of the first row of each group."""
            corner, shape = (layer, 0, start, 0), (1, heads, size, head_size)
            if groups == rows:  # XLA would copy the whole cache to give it an axis of length 1.
                return jax.lax.dynamic_slice(cache, (0, *corner), (rows, *shape))[:, 0]
            grouped = cache.reshape(groups, -1, *cache.shape[1:])
            return jax.lax.dynamic_slice(grouped, (0, 0, *corner), (groups, 1, *shape))[:, 0, 0]

        def add_keys(
            first: Any, end: Any, size: int, q: jax.Array, positions: jax.Array, softmax: Any
        ) -> Any:
            def add_block(number: jax.Array, softmax: blockwise.RunningSoftmax) -> blockwise.RunningSoftmax:
                start = jnp.minimum(wanted := first + number * size, length - size)
                k, v = (read(each, len(q), start, size) for each in (self.keys, self.values))
                keys_at = start + jnp.arange(size)
                distance = positions[:, None, None, :, None] - keys_at
                visible = (keys_at >= wanted) & (keys_at < end) & (distance >= 0) & (distance < window)
                return softmax.add(q, k, v, visible, cap)

            return jax.lax.fori_loop(0, -((first - end) // size), add_block, softmax)

        softmax, shared, block = blockwise.RunningSoftmax.start(q), jnp.zeros((), int), _block_size()
        if self.shared is not None:  # A group's rows have one query each, which are taken as one row's.
            groups, shared = len(self.shared), self.shared.min()
            size = block * min(4, max(1, length // (3 * block)))  # Fewer rows are read, so more of each.
            shared -= jnp.where(shared % size < block // 2, shared % size, 0)  # These are not worth a block.
            queries = q.reshape(groups, -1, *q.shape[1:3], head_size).transpose(0, 2, 3, 1, 4)
            start = blockwise.RunningSoftmax.start(queries)
            softmax = jax.tree.map(
                lambda x: x.transpose(0, 3, 1, 2, 4).reshape(*q.shape[:4], -1),
                add_keys(0, shared, size, queries, positions.reshape(groups, -1), start),
            )
        softmax = add_keys(shared, jnp.maximum(positions.max(), 0) + 1, block, q, positions, softmax)
        return softmax.out / softmax.total


def in_groups(cache: Any, shared: jax.typing.ArrayLike | None) -> Any:
    """Split the rows into equal groups, of which each begins with as many equal tokens as `shared` says.

    Attention reads those once for a group. With long prompts, reading them is most of a decoding step.
    """

    def is_kv(node: Any) -> bool:
        return isinstance(node, KVCache)

    return jax.tree.map(lambda x: x._replace(shared=shared) if is_kv(x) else x, cache, is_leaf=is_kv)


def _block_size() -> int:
    return 32 if jax.default_backend() == "cpu" else 512
