"""Attention masks and kernels. The execution plan chooses the kernel.

A kernel that cannot run raises an error. None falls back on another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import haliax as hax
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from posttrain.hf.architecture import Architecture
from posttrain.nn import blockwise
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
    cap = model.soft_cap

    def within(window: int | None) -> Attend:
        match kernel:
            case Kernel.SPLASH:
                return lambda q, k, v: _splash(q, k, v, subtree_end, window, cap)
            case Kernel.FUSED:  # chosen only in bfloat16, and with no soft cap
                return lambda q, k, v: _cudnn(q, k, v, positions, subtree_end, window)
            case Kernel.SMALL_BLOCKS | Kernel.LARGE_BLOCKS:
                blocks = blockwise.Blocks.of(subtree_end, positions, window, kernel.block)
                return lambda q, k, v: blockwise.attend(q, k, v, blocks, cap)

    return AttentionContext(positions, within(None), within(model.window))


def explicit(
    positions: jax.Array, keys_at: jax.Array, visible: jax.Array, model: Architecture
) -> AttentionContext:
    """Build the context of plain attention, in float32, from a mask: `visible` is [batch, queries, keys]."""

    def within(window: int | None) -> Attend:
        near = positions[:, :, None] - keys_at[:, None, :] < window if window else True
        mask, cap = (visible & near)[:, None, None], model.soft_cap

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            scores = jnp.einsum("rhgqd,rhkd->rhgqk", q, k, preferred_element_type=jnp.float32)
            weights = jax.nn.softmax(cap * jnp.tanh(scores / cap) if cap else scores, where=mask)
            return jnp.einsum("rhgqk,rhkd->rhgqd", weights, v)

        return attend

    return AttentionContext(positions, within(None), within(model.window))


def is_saved(primitive: Any, *_: object, **params: object) -> bool:
    """The policy of `jax.checkpoint` without activation checkpointing. cuDNN's outputs cannot be tagged."""
    is_tagged = primitive.name == "name" and params["name"] == blockwise.SAVEABLE
    return is_tagged or primitive.name.startswith("dot_product_attention_fwd")


def _splash(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, window: int | None, cap: float | None
) -> jax.Array:
    from levanter.layers import attention as levanter  # It takes seconds to import, and only a TPU needs it.

    mask = levanter.AttentionMask.causal().with_segment_ids(hax.named(segments, AXES))
    out = levanter.dot_product_attention(
        "position",
        "key_position",
        "head_size",
        hax.named(q, _QUERIES),
        hax.named(k, _KEYS),
        hax.named(v, _KEYS),
        mask.with_sliding_window(window),
        attention_dtype=q.dtype,
        attn_backend=levanter.AttentionBackend.SPLASH,
        scaling_factor=1.0,
        logits_soft_cap=cap,
        inference=True,
    )
    return out.rearrange(_QUERIES).array


def _cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array, subtree_end: jax.Array, window: int | None
) -> jax.Array:
    """Run cuDNN's flash attention, with the prefix tree as a mask that all heads share.

    It skips no masked block but those above the diagonal. cuDNN's packed layout does, but it cannot share a
    prompt, needs Hopper, and has no public interface in JAX.
    """

    def per_device(q: jax.Array, k: jax.Array, v: jax.Array, at: jax.Array, ends: jax.Array) -> jax.Array:
        rows, kv_heads, group, length, head = q.shape
        visible = jnp.arange(length)[:, None] < ends[:, None, :]
        if window:
            visible &= at[:, :, None] - at[:, None, :] < window
        q, k, v = (each.reshape(rows, -1, length, head).swapaxes(1, 2) for each in (q, k, v))
        out = jax.nn.dot_product_attention(
            q, k, v, mask=visible[:, None], scale=1.0, is_causal=True, implementation="cudnn"
        )
        return out.swapaxes(1, 2).reshape(rows, kv_heads, group, length, head)

    by_row = PartitionSpec("data")
    sharded = jax.shard_map(per_device, in_specs=by_row, out_specs=by_row, check_vma=False)
    return sharded(q, k, v, positions, subtree_end)
