"""The gated delta rule, computed a chunk of tokens at a time (Yang et al., 2024).

Each head has a state S, from keys to values. Token by token, the rule is

    S ← exp(g)·S;    S ← S + k·uᵀ, where u = β·(v - Sᵀk);    o = Sᵀq.

Within a chunk, each u depends linearly on the earlier ones, so one triangular system gives them all. Only the
state passes from chunk to chunk. Levanter's rule cannot restart in the middle of a row, as packing needs.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    restarts: jax.Array,
    state: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return each token's output, shaped like `v`, and the last state. All are float32.

    Each key head serves a group of value heads. `q` and `k` are [rows, tokens, heads, key], `v` is [rows,
    tokens, heads, group, value], `g` and `beta` are [rows, tokens, heads, group], and `state` is [rows,
    heads, group, key, value]. The state is zeroed before each token of `restarts`, [rows, tokens].
    """
    tokens = q.shape[1]
    size = min(tokens, 32 if jax.default_backend() == "cpu" else 64)

    def in_chunks(x: jax.Array, to: int) -> jax.Array:
        """Make [chunks, rows, ...], with a chunk's tokens on axis `to`. Padding leaves the state as it is."""
        x = jnp.pad(x, [(0, -tokens % size * (axis == 1)) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), (1, 2), (0, to))

    q, k, v = (in_chunks(x, -2) for x in (q, k, v))
    g, beta, restarts = (in_chunks(x, -1) for x in (g, beta, restarts[..., None, None]))

    # Restarts are masks. As a decay of -inf, they would make NaN of the differences below.
    sequence, total = jnp.cumsum(restarts, axis=-1), jnp.cumsum(g, axis=-1)
    reaches = (sequence[..., :, None] == sequence[..., None, :]) & np.tri(size, dtype=bool)
    between = jnp.exp(jnp.where(reaches, total[..., :, None] - total[..., None, :], -jnp.inf))
    since_start, until_end = jnp.where(sequence == 0, jnp.exp(total), 0)[..., None], between[..., -1, :, None]

    def decayed_products(x: jax.Array) -> jax.Array:
        return jnp.einsum("...ik,...jk->...ij", x, k)[..., None, :, :] * between

    solver = _unit_lower_inverse(beta[..., None] * decayed_products(k)) * beta[..., None, :]

    @partial(jax.checkpoint, prevent_cse=False)  # Only the state is saved. The rest is quicker to recompute.
    def next_chunk(state: jax.Array, chunk: tuple) -> tuple[jax.Array, jax.Array]:
        q, k, v, solver, scores, since_start, until_end = chunk
        q, k = q[:, :, None], k[:, :, None]
        updates = solver @ (v - (since_start * k) @ state)
        out = (since_start * q) @ state + scores @ updates
        return since_start[..., -1:, :] * state + (until_end * k).mT @ updates, out

    chunks = q, k, v, solver, decayed_products(q), since_start, until_end
    state, out = jax.lax.scan(next_chunk, state, chunks)
    out = jnp.moveaxis(out, (0, -2), (1, 2))
    return out.reshape(len(out), -1, *out.shape[3:])[:, :tokens], state


@jax.custom_vjp
def _unit_lower_inverse(matrix: jax.Array) -> jax.Array:
    """Invert the identity plus the part of `matrix` below its diagonal.

    Inverted diagonal blocks are joined in pairs, which takes only matrix products. A power series would too,
    but its terms overflow when keys repeat.
    """
    size = matrix.shape[-1]
    row, column = np.indices((size, size))

    def joining(block: int) -> jax.Array:
        return jnp.where((row // block == column // block + 1) & (row // block % 2 == 1), matrix, 0)

    inverse = jnp.eye(size) - joining(1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _sandwich(inverse, joining(2**level))
    return inverse


def _inverse_backward(inverse: jax.Array, d_inverse: jax.Array) -> tuple[jax.Array]:
    return (-jnp.tril(_sandwich(inverse.mT, d_inverse), -1),)


def _sandwich(outer: jax.Array, inner: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return outer @ inner @ outer


_unit_lower_inverse.defvjp(lambda matrix: (_unit_lower_inverse(matrix),) * 2, _inverse_backward)
