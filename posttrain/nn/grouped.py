"""Grouped matrix products: each run of rows is multiplied by a matrix of its own, and by no other.

JAX's `ragged_dot` would multiply every row by every matrix on a CPU or a GPU, and mask the results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from haliax.nn.ragged_dot import ragged_dot

_TILES = 8, 32, 64, 96, 128, 192, 256  # A group's last rows are padded to one of these.
_NARROWEST = 16


class Matrices(NamedTuple):
    """Each group's matrix, as `values`, [groups, outputs, inputs], and again as `stack[layer]`.

    The gradient goes to `values`, but tiles read the stack. XLA can then skip slicing out the layer, which on
    a CPU takes longer than the products do.
    """

    values: jax.Array
    stack: jax.Array
    layer: jax.Array | int

    @staticmethod
    def of(values: jax.Array) -> "Matrices":
        return Matrices(values, jax.lax.stop_gradient(values)[None], 0)


def grouped_product(x: jax.Array, matrices: Matrices, sizes: jax.Array) -> jax.Array:
    """Multiply [rows, inputs], sorted into groups of these sizes, by each group's matrix."""
    if kernel := _accelerator_kernel():
        weights = matrices.values
        _, outputs, inputs = weights.shape  # An expert's adapter may be narrower than a kernel's block.
        more_outputs, more_inputs = ((0, max(0, _NARROWEST - size)) for size in (outputs, inputs))
        x, weights = jnp.pad(x, [(0, 0), more_inputs]), jnp.pad(weights, [(0, 0), more_outputs, more_inputs])
        return ragged_dot(x, weights.mT, sizes, implementation=kernel)[:, :outputs]
    return _tiled(x, *matrices, sizes)


def _accelerator_kernel() -> str | None:
    device = jax.local_devices()[0]
    if device.platform == "gpu":  # Triton needs Ampere or later.
        return "triton" if str(device.compute_capability).partition(".")[0] not in "567" else None
    return "megablox" if device.platform == "tpu" else None


@jax.custom_vjp
def _tiled(x: jax.Array, values: jax.Array, stack: jax.Array, layer: Any, sizes: jax.Array) -> jax.Array:
    return _map_tiles(lambda rows, group: jnp.inner(rows, stack[layer, group]), x, sizes, stack.shape[2])


def _tiled_backward(saved: tuple, d_out: jax.Array) -> tuple:
    x, stack, layer, sizes = saved
    d_x = _map_tiles(lambda rows, group: rows @ stack[layer, group], d_out, sizes, x.shape[1])
    x, d_out = _padded(x), _padded(d_out)

    def add_tile(
        size: int, total: jax.Array, group: jax.Array, start: jax.Array, count: jax.Array
    ) -> jax.Array:
        inputs, d_rows = (jax.lax.dynamic_slice_in_dim(each, start, size) for each in (x, d_out))
        more = jnp.where(jnp.arange(size) < count, d_rows.T, 0) @ inputs
        return jax.lax.dynamic_update_index_in_dim(total, total[group] + more, group, 0)

    return (
        d_x,
        _fold_tiles(add_tile, jnp.zeros(stack.shape[1:], stack.dtype), sizes, len(d_x)),
        None,
        None,
        None,
    )


_tiled.defvjp(lambda x, values, *rest: (_tiled(x, values, *rest), (x, *rest)), _tiled_backward)


def _map_tiles(
    function: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, sizes: jax.Array, width: int
) -> jax.Array:
    rows, x = len(x), _padded(x)

    def write_tile(size: int, out: jax.Array, group: jax.Array, start: jax.Array, _: jax.Array) -> jax.Array:
        # A tile may run into the next groups, which then overwrite those rows.
        tile = function(jax.lax.dynamic_slice_in_dim(x, start, size), group)
        return jax.lax.dynamic_update_slice_in_dim(out, tile, start, 0)

    return _fold_tiles(write_tile, jnp.zeros((len(x), width), x.dtype), sizes, rows)[:rows]


def _fold_tiles(step: Callable[..., jax.Array], carry: jax.Array, sizes: jax.Array, rows: int) -> jax.Array:
    """Call `step(tile size, carry, group, first row, rows in use)` on each tile, from first to last."""
    tiles = [size for size, smaller in zip(_TILES, (0, *_TILES), strict=False) if smaller < rows]
    ends = jnp.cumsum(sizes)

    def next_tile(state: tuple) -> tuple:
        start, carry = state
        group = (ends <= start).sum()
        count = jnp.minimum(ends[group] - start, tiles[-1])
        choices = [partial(step, size) for size in tiles]
        return start + count, jax.lax.switch(
            (jnp.array(tiles) < count).sum(), choices, carry, group, start, count
        )

    return jax.lax.while_loop(lambda state: state[0] < ends[-1], next_tile, (0, carry))[1]


def _padded(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, _TILES[-1]), (0, 0)])
