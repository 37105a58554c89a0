"""The attention layer: projections, norms and rotary embeddings around a kernel, or around the KV cache."""

from collections.abc import Callable

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax import Axis, AxisSpec, NamedArray, nn
from haliax.nn.normalization import LayerNormBase

from posttrain.hf import layers
from posttrain.hf.rope import Rope
from posttrain.nn.attention import AXES
from posttrain.nn.call import Call
from posttrain.nn.kv_cache import KVCache
from posttrain.nn.linear import Dropout, blank_linear, halves, project

_GROUP = "kv_head", "q_heads_per_group"


class SelfAttention(eqx.Module):
    q_proj: nn.Linear | None
    k_proj: nn.Linear | None
    v_proj: nn.Linear | None
    qkv_proj: nn.Linear | None
    o_proj: nn.Linear
    q_norm: LayerNormBase | None
    k_norm: LayerNormBase | None
    # For each layer of the stack. They differ at most in their window and their rotary embedding.
    specs: tuple[layers.Attention, ...] = eqx.field(static=True)

    @staticmethod
    def blank(
        specs: tuple[layers.Attention, ...], embed: Axis, norm: Callable[[AxisSpec], LayerNormBase]
    ) -> "SelfAttention":
        spec = specs[0]
        kv, group, size = _axes(spec)
        gate = [Axis("half", 2)] if spec.gated else []
        q, k = (blank_linear(embed, axes, spec.bias) for axes in [(kv, group, *gate, size), (kv, size)])
        qkv = blank_linear(embed, (Axis("heads", spec.heads + 2 * spec.kv_heads), size), spec.bias)
        output = blank_linear((Axis("heads", spec.heads), size), embed, spec.output_bias)
        spans = ((kv, group, size), (kv, size)) if spec.qk_norm == "all_heads" else (size, size)
        q_norm, k_norm = (norm(axes) if spec.qk_norm else None for axes in spans)
        if spec.fused:
            return SelfAttention(None, None, None, qkv, output, q_norm, k_norm, specs)
        return SelfAttention(q, k, k, None, output, q_norm, k_norm, specs)

    def empty_cache(self, rows: int, length: int, dtype: str) -> KVCache:
        return KVCache.empty(self.specs[0], len(self.specs), rows, length, dtype)

    def __call__(self, x: NamedArray, call: Call, cache: KVCache | None) -> tuple[NamedArray, KVCache | None]:
        q, k, v = self._project(x, call.dropout)
        q, gate = halves(q) if self.specs[0].gated else (q, None)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q = q.rearrange(("batch", *_GROUP, "position", "head_size"))
        keys, values = (
            each.rearrange(("batch", "kv_head", "position", "head_size")).array for each in (k, v)
        )
        mixed, cache = self._attend(q.array, keys, values, call, cache)
        out = hax.named(mixed, q.axes).astype(x.dtype)
        out = out if gate is None else out * nn.sigmoid(gate)
        return project(self, "o_proj", out.flatten_axes(_GROUP, "heads"), call.dropout), cache

    def _project(self, x: NamedArray, dropout: Dropout | None) -> list[NamedArray]:
        if not (spec := self.specs[0]).fused:
            return [project(self, name, x, dropout) for name in ("q_proj", "k_proj", "v_proj")]
        kv, group, _ = _axes(spec)
        fused = project(self, "qkv_proj", x, dropout).rearrange((*AXES, "heads", "head_size"))
        q, k, v = jnp.split(fused.array, [spec.heads, spec.heads + spec.kv_heads], axis=2)
        queries = hax.named(q, (*AXES, "heads", "head_size")).unflatten_axis("heads", (kv, group))
        return [queries, *(hax.named(each, (*AXES, "kv_head", "head_size")) for each in (k, v))]

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, call: Call, cache: KVCache | None
    ) -> tuple[jax.Array, KVCache | None]:
        positions, variants = call.context.positions, list(dict.fromkeys(self.specs))

        def rotated(spec: layers.Attention) -> tuple[jax.Array, jax.Array]:
            queries, keys = (_rotate(x.astype(jnp.float32), spec.rope, call) for x in (q, k))
            return (queries * (spec.scale or spec.head_size**-0.5)).astype(v.dtype), keys.astype(v.dtype)

        def attend(spec: layers.Attention) -> jax.Array:
            kernel = call.context.window if spec.window else call.context.full
            assert kernel
            return kernel(*rotated(spec), v)

        def for_this_layer[T](function: Callable[[layers.Attention], T]) -> T:
            variant = jnp.array([variants.index(spec) for spec in self.specs])[call.number]
            return jax.lax.switch(variant, [lambda spec=spec: function(spec) for spec in variants])

        if cache is None:
            return for_this_layer(attend), None
        queries, keys = for_this_layer(rotated)
        cache = cache.write(call.number, positions, keys, v)
        window = jnp.array([spec.window or jnp.iinfo(jnp.int32).max for spec in self.specs])[call.number]
        return cache.attend(call.number, positions, queries, window, self.specs[0].soft_cap), cache


def _axes(spec: layers.Attention) -> tuple[Axis, Axis, Axis]:
    kv, group = map(Axis, _GROUP, (spec.kv_heads, spec.heads // spec.kv_heads))
    return kv, group, Axis("head_size", spec.head_size)


def _rotate(x: jax.Array, rope: Rope | None, call: Call) -> jax.Array:
    """Apply a rotary embedding to [batch, ..., position, head_size]."""
    if rope is None:
        return x
    frequencies = jnp.array(rope.frequencies)
    if rope.long_frequencies:
        is_long = jnp.asarray(call.is_long)[..., None]
        frequencies = jnp.where(is_long, jnp.array(rope.long_frequencies), frequencies)
    angles = jnp.expand_dims(call.context.positions[..., None] * frequencies, range(1, x.ndim - 2))
    cos, sin = rope.scale * jnp.cos(angles), rope.scale * jnp.sin(angles)
    first, second, rest = jnp.split(x, [len(rope.frequencies), 2 * len(rope.frequencies)], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
