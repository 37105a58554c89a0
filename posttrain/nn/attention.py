"""Attention masks and kernels. The execution plan chooses the kernel.

A kernel that cannot run raises an error. None falls back on another.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import haliax as hax
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from levanter.layers.attention import AttentionBackend, AttentionMask, dot_product_attention

from posttrain.nn import blockwise
from posttrain.nn.architecture import Architecture
from posttrain.planning.execution_plan import Kernel

AXES = "batch", "position"
_QUERIES = "batch", "kv_head", "q_heads_per_group", "position", "head_size"
_KEYS = "batch", "kv_head", "key_position", "head_size"

type Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # scaled _QUERIES, then _KEYS twice


class AttentionContext(NamedTuple):
    """The tokens' positions, and the attention functions of full and of sliding-window layers."""

    positions: jax.Array
    full: Attend | None
    window: Attend | None


def cached(positions: jax.Array) -> AttentionContext:
    """Build the context of tokens that attend to a cache, which has its own kernel. Padding is at -1."""
    return AttentionContext(positions, None, None)


def packed(positions: Any, subtree_end: Any, kernel: Kernel, model: Architecture) -> AttentionContext:
    """Build the attention context of packed rows."""
    cap = model.attention.logits_soft_cap

    def within(window: int | None) -> Attend:
        match kernel:
            case Kernel.SPLASH:
                mask = AttentionMask.causal().with_segment_ids(hax.named(subtree_end, AXES))
                return _levanter(AttentionBackend.SPLASH, mask.with_sliding_window(window), cap)
            case Kernel.FUSED:  # chosen only with no soft cap, and no sequence longer than a window
                return lambda q, k, v: _fused(q, k, v, subtree_end)
            case Kernel.SMALL_BLOCKS | Kernel.LARGE_BLOCKS:
                blocks = blockwise.Blocks.of(subtree_end, positions, window, kernel.block)
                return lambda q, k, v: blockwise.attend(q, k, v, blocks, cap)

    return AttentionContext(positions, within(None), within(model.window))


def explicit(
    positions: jax.Array, keys_at: jax.Array, visible: jax.Array, model: Architecture
) -> AttentionContext:
    """Build an attention context from a mask: `visible` is [batch, queries, keys]."""

    def within(window: int | None) -> Attend:
        near = positions[:, :, None] - keys_at[:, None, :] < window if window else True
        mask = AttentionMask.explicit(hax.named(visible & near, (*AXES, "key_position")))
        attend = _levanter(AttentionBackend.VANILLA, mask, model.attention.logits_soft_cap)
        return lambda *qkv: attend(*(each.astype(jnp.float32) for each in qkv))  # It sums in their dtype.

    return AttentionContext(positions, within(None), within(model.window))


def _levanter(backend: AttentionBackend, mask: AttentionMask, cap: float | None) -> Attend:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        out = dot_product_attention(
            "position",
            "key_position",
            "head_size",
            hax.named(q, _QUERIES),
            hax.named(k, _KEYS),
            hax.named(v, _KEYS),
            mask,
            attention_dtype=q.dtype,
            attn_backend=backend,
            scaling_factor=1.0,
            logits_soft_cap=cap,
            inference=True,
        )
        return out.rearrange(_QUERIES).array

    return attend


def _fused(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
    """Run JAX's Triton flash attention. cuDNN's would need the segments as a [length, length] mask."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        from jax.experimental.pallas.ops.gpu.attention import BlockSizes, mha

    block = 128 // q.dtype.itemsize  # Two stages of keys and values then fit any GPU's shared memory.
    sizes = BlockSizes(block, block, 32, 32, 32, 32)

    def per_device(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
        rows, kv_heads, group, length, head = q.shape
        flat = (jnp.broadcast_to(each, q.shape) for each in (q, k[:, :, None], v[:, :, None]))
        q, k, v = (each.reshape(rows, kv_heads * group, length, head).swapaxes(1, 2) for each in flat)
        out = mha(q, k, v, segments, causal=True, block_sizes=sizes)
        return out.swapaxes(1, 2).reshape(rows, kv_heads, group, length, head)

    by_row = PartitionSpec("data")
    return jax.shard_map(per_device, in_specs=by_row, out_specs=by_row, check_vma=False)(q, k, v, segments)
