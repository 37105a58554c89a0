"""The sampler's random numbers: Threefry-2x32 (Salmon et al., 2011), with the same bits as `jax.random`.

They are written out because on a CPU JAX makes a pass over memory for each round, which is a quarter of a
small model's decoding step. This also keeps a seed's answers the same if JAX changes its generator.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def key_of(seed: Sequence[int]) -> np.ndarray:
    """Make a key from some numbers, as `jax.random.key` of the first and `fold_in` of the others would."""
    first, *others = np.asarray(seed, np.uint32)[:, None]
    key = np.zeros_like(first), first
    for number in others:
        key = _threefry(key, number)
    return np.concatenate(key)


def gumbel(keys: jax.Array, positions: jax.Array, size: int) -> jax.Array:
    """Return Gumbel noise, [rows, size], which depends on a row's key and position alone."""
    key = _threefry((keys[:, :1], keys[:, 1:]), positions[:, None].astype(jnp.uint32))
    high, low = _threefry(jax.lax.optimization_barrier(key), jnp.arange(size, dtype=jnp.uint32))
    uniform = ((high ^ low) >> 9).astype(jnp.int32) * 2.0**-23
    return -jnp.log(-jnp.log(jnp.maximum(uniform, np.finfo(np.float32).tiny)))


def _threefry(key: tuple[Any, Any], counter: Any) -> tuple[Any, Any]:
    """Encrypt a counter. The arguments are uint32 arrays, of NumPy or of JAX."""
    schedule = *key, key[0] ^ key[1] ^ _PARITY
    x, y = key[0], counter + key[1]
    for number in range(1, 6):
        for bits in _ROTATIONS[(number - 1) % 2]:
            x = x + y
            y = x ^ (y << bits | y >> 32 - bits)
        x, y = x + schedule[number % 3], y + schedule[(number + 1) % 3] + number
    return x, y
