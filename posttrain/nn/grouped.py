"""Grouped matrix products: each run of rows is multiplied by a matrix of its own, and by no other.

A TPU has a kernel for this. On a CPU or a GPU, JAX's `ragged_dot` would multiply every row by every matrix
and mask the results, and Haliax's kernel needs JAX's deprecated Triton backend. So a CPU loops over tiles of
rows, and a GPU, where each turn of a loop waits for the host, pads the groups into one batched product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from haliax.nn.ragged_dot import ragged_dot

_SMALLEST_TILE, _LARGEST_TILE = 8, 256  # rows
_NARROW = 32  # Padding costs matrices this narrow less than compiling another size of tile would.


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
    match jax.default_backend():
        case "tpu":
            return _megablox(x, matrices.values, sizes)
        case "gpu":
            return _batched(x, matrices.values, sizes)
    return _tiled(x, *matrices, sizes)


def _megablox(x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    _, outputs, inputs = matrices.shape  # The kernel does not compile for an adapter of rank 1.
    more_outputs, more_inputs = ((0, max(0, 16 - size)) for size in (outputs, inputs))
    x, matrices = jnp.pad(x, [(0, 0), more_inputs]), jnp.pad(matrices, [(0, 0), more_outputs, more_inputs])
    return ragged_dot(x, matrices.mT, sizes, implementation="megablox")[:, :outputs]


@jax.custom_vjp
def _batched(x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    blocks = _Blocks.of(sizes, len(x))
    return blocks.unpack(jnp.einsum("nri,noi->nro", blocks.pack(x), matrices[blocks.groups]))


def _batched_backward(saved: tuple, d_out: jax.Array) -> tuple:
    """Differentiate with no scatter, which a deterministic GPU would run row by row."""
    x, matrices, sizes = saved
    blocks = _Blocks.of(sizes, len(x))
    x, d_out = blocks.pack(x), blocks.pack(d_out)
    d_x = blocks.unpack(jnp.einsum("nro,noi->nri", d_out, matrices[blocks.groups]))
    owners = jax.nn.one_hot(blocks.groups, len(sizes), dtype=x.dtype)
    return d_x, jnp.einsum("ng,noi->goi", owners, jnp.einsum("nro,nri->noi", d_out, x)), None


_batched.defvjp(lambda *inputs: (_batched(*inputs), inputs), _batched_backward)


class _Blocks(NamedTuple):
    """Pads each group to whole blocks of the mean group's size. That at most doubles the rows."""

    groups: jax.Array  # of each block
    sources: jax.Array  # [blocks, block size]: the row in each place, or one past the last row for padding
    places: jax.Array  # of each row

    @staticmethod
    def of(sizes: jax.Array, rows: int) -> "_Blocks":
        size = -(-rows // len(sizes))
        counts, ends = -(-sizes // size), jnp.cumsum(sizes)
        numbers = jnp.arange(min(rows, rows // size + len(sizes)))
        groups = (jnp.cumsum(counts)[:-1] <= numbers[:, None]).sum(axis=1)
        shifts = size * (jnp.cumsum(counts) - counts) - (
            ends - sizes
        )  # from a row of each group to its place
        sources = size * numbers[:, None] + jnp.arange(size) - shifts[groups, None]
        places = jnp.arange(rows) + shifts[(ends <= jnp.arange(rows)[:, None]).sum(axis=1)]
        return _Blocks(groups, jnp.where(sources < ends[groups, None], sources, rows), places)

    def pack(self, x: jax.Array) -> jax.Array:
        return x.at[self.sources].get(mode="fill", fill_value=0)

    def unpack(self, blocks: jax.Array) -> jax.Array:
        return blocks.reshape(-1, blocks.shape[-1])[self.places]


@jax.custom_vjp
def _tiled(x: jax.Array, values: jax.Array, stack: jax.Array, layer: Any, sizes: jax.Array) -> jax.Array:
    tiling = _Tiling.of(sizes, len(x), stack)
    return tiling.map(lambda rows, group: jnp.inner(rows, stack[layer, group]), x, stack.shape[2])


def _tiled_backward(saved: tuple, d_out: jax.Array) -> tuple:
    x, stack, layer, sizes = saved
    tiling = _Tiling.of(sizes, len(x), stack)
    d_x = tiling.map(lambda rows, group: rows @ stack[layer, group], d_out, x.shape[1])
    padded = tiling.pad(x), tiling.pad(d_out)

    def add_tile(size: int, total: jax.Array, group: Any, start: Any, count: Any) -> jax.Array:
        inputs, d_rows = (jax.lax.dynamic_slice_in_dim(each, start, size) for each in padded)
        more = jnp.where(jnp.arange(size) < count, d_rows.T, 0) @ inputs
        return jax.lax.dynamic_update_index_in_dim(total, total[group] + more, group, 0)

    return d_x, tiling.fold(add_tile, jnp.zeros(stack.shape[1:], stack.dtype)), None, None, None


_tiled.defvjp(lambda x, values, *rest: (_tiled(x, values, *rest), (x, *rest)), _tiled_backward)


class _Tiling(NamedTuple):
    """Cuts each group into tiles of a few fixed sizes. A group's last tile runs on into the next groups."""

    ends: jax.Array  # of the groups
    tile_sizes: list[int]

    @staticmethod
    def of(sizes: jax.Array, rows: int, stack: jax.Array) -> "_Tiling":
        usual = min(_LARGEST_TILE // 2, 1 << (rows // len(sizes)).bit_length() >> 1)
        choices = [2 * usual] if min(stack.shape[2:]) <= _NARROW else [usual, 2 * usual, 4 * usual]
        clipped = {min(max(size, _SMALLEST_TILE), _LARGEST_TILE) for size in choices}
        return _Tiling(jnp.cumsum(sizes), sorted(clipped))

    def pad(self, x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, self.tile_sizes[-1]), (0, 0)])

    def map(self, function: Callable[[jax.Array, Any], jax.Array], x: jax.Array, width: int) -> jax.Array:
        """Apply `function(rows, group)` to each tile. Later tiles overwrite the rows of other groups."""
        padded = self.pad(x)

        def write_tile(size: int, out: jax.Array, group: Any, start: Any, count: Any) -> jax.Array:
            tile = function(jax.lax.dynamic_slice_in_dim(padded, start, size), group)
            return jax.lax.dynamic_update_slice_in_dim(out, tile, start, 0)

        return self.fold(write_tile, jnp.zeros((len(padded), width), x.dtype))[: len(x)]

    def fold(self, step: Callable[..., jax.Array], carry: jax.Array) -> jax.Array:
        """Call `step(tile size, carry, group, first row, rows in use)` on each tile, from first to last."""
        steps = [partial(step, size) for size in self.tile_sizes]

        def next_tile(state: tuple) -> tuple:
            start, carry = state
            group = (self.ends <= start).sum()
            count = jnp.minimum(self.ends[group] - start, self.tile_sizes[-1])
            smallest_that_fits = (jnp.array(self.tile_sizes) < count).sum()
            return start + count, jax.lax.switch(smallest_that_fits, steps, carry, group, start, count)

        return jax.lax.while_loop(lambda state: state[0] < self.ends[-1], next_tile, (0, carry))[1]
