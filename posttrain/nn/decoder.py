"""The transformer decoder for all supported families, built from Levanter's layers with transformers' names.

Levanter's own model classes ignore sliding windows, Gemma's head size and soft caps, and Mistral's tied head.
They also lack a plain KV cache, and dropout that is independent of packing.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax import NamedArray, nn
from haliax.nn.normalization import LayerNormBase
from jax.ad_checkpoint import checkpoint_name
from levanter.adaptor.lora import LORA_R, LoraLinear
from levanter.layers.attention import Attention
from levanter.models.llama import LlamaMlp
from levanter.utils.activation import ActivationFunctionEnum

from posttrain.nn.architecture import Architecture
from posttrain.nn.attention import AXES, AttentionContext
from posttrain.nn.blockwise import SAVEABLE
from posttrain.nn.kv_cache import KVCache
from posttrain.settings import LINEAR_LAYERS


class Dropout(NamedTuple):
    """LoRA dropout. A token's mask is seeded by a hash of its prefix, so packing does not change it."""

    rate: jax.Array
    key: jax.Array
    prefix_hashes: jax.Array

    def fold_in(self, number: jax.Array | int) -> "Dropout":
        return self._replace(key=jax.random.fold_in(self.key, number))

    def __call__(self, x: NamedArray) -> NamedArray:
        x = x.rearrange((*AXES, ...))

        def kept(prefix: jax.Array) -> jax.Array:
            return jax.random.uniform(jax.random.fold_in(self.key, prefix), x.array.shape[2:]) >= self.rate

        scaled = jnp.where(jax.vmap(jax.vmap(kept))(self.prefix_hashes), x.array / (1 - self.rate), 0)
        return hax.named(scaled.astype(x.dtype), x.axes)


@jax.custom_vjp
def _lora_up(narrow: jax.Array, factor: jax.Array) -> jax.Array:
    """Apply LoRA's B matrix: [batch, position, rank] times [*outputs, rank]."""
    return jnp.einsum("bpr,...r->bp...", narrow, factor)


def _lora_up_backward(saved: tuple[jax.Array, jax.Array], wide: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Differentiate by transposing `narrow`. JAX's rule transposes `wide`: a quarter of a pass on a CPU."""
    narrow, factor = saved
    transposed = jax.lax.optimization_barrier(jnp.moveaxis(narrow, -1, 0))
    d_factor = jax.lax.optimization_barrier(jnp.tensordot(transposed, wide, 2))
    return jnp.tensordot(wide, factor, factor.ndim - 1), jnp.moveaxis(d_factor, 0, -1)


_lora_up.defvjp(lambda *both: (_lora_up(*both), both), _lora_up_backward)


class Layer(eqx.Module):
    self_attn: Attention
    mlp: LlamaMlp
    input_layernorm: LayerNormBase
    post_attention_layernorm: LayerNormBase
    pre_feedforward_layernorm: LayerNormBase | None
    post_feedforward_layernorm: LayerNormBase | None
    architecture: Architecture = eqx.field(static=True)

    @staticmethod
    def init(architecture: Architecture, key: jax.Array) -> "Layer":
        embed, mlp_axis = architecture.attention.Embed, hax.Axis("mlp", architecture.intermediate_size)
        activation = ActivationFunctionEnum(architecture.activation)
        mlp = LlamaMlp.init(embed, mlp_axis, activation, key=key, use_bias=architecture.mlp_bias)
        norm = architecture.norm.build(embed)
        extra = norm if architecture.post_norms else None
        attention = Attention.init(architecture.attention, key=key)
        return Layer(attention, mlp, norm, norm, extra, extra, architecture)

    def __call__(
        self,
        x: NamedArray,
        context: AttentionContext,
        number: jax.Array,
        dropout: Dropout | None,
        cache: KVCache | None,
    ) -> tuple[NamedArray, KVCache | None]:
        def project(name: str, x: NamedArray) -> NamedArray:
            layer = getattr(self.self_attn if hasattr(self.self_attn, name) else self.mlp, name)
            if not isinstance(layer, LoraLinear):
                return checkpoint_name(layer(x), SAVEABLE)
            dropped = dropout.fold_in(LINEAR_LAYERS.index(name))(x) if dropout else x
            narrow = checkpoint_name(layer.lora.lora_A(dropped), SAVEABLE)
            plain = layer.wrapped(x)
            factor = layer.lora.lora_B.weight.rearrange((*(axis.name for axis in plain.axes[2:]), LORA_R))
            change = _lora_up(narrow.array * layer.lora.scale, factor.array)
            return checkpoint_name(plain + hax.named(change, plain.axes), SAVEABLE)

        def feed_forward(x: NamedArray) -> NamedArray:
            return project("down_proj", self.mlp.act(project("gate_proj", x)) * project("up_proj", x))

        normed = self.input_layernorm(x)
        q, k, v = (project(name, normed) for name in ("q_proj", "k_proj", "v_proj"))
        if self.self_attn.q_norm is not None:
            q, k = self.self_attn.q_norm(q), self.self_attn.k_norm(k)
        out, cache = self._attend(q, k, v, context, number, cache)
        attended = project("o_proj", out.astype(x.dtype))
        if self.pre_feedforward_layernorm is None or self.post_feedforward_layernorm is None:
            x = x + attended
            return x + feed_forward(self.post_attention_layernorm(x)), cache
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(feed_forward(self.pre_feedforward_layernorm(x))), cache

    def _attend(
        self,
        q: NamedArray,
        k: NamedArray,
        v: NamedArray,
        context: AttentionContext,
        number: jax.Array,
        cache: KVCache | None,
    ) -> tuple[NamedArray, KVCache | None]:
        config, kinds = self.architecture.attention, set(self.architecture.windowed)
        windowed = jnp.array(self.architecture.windowed)[number]
        scale = config.scaling_factor or config.head_size**-0.5
        positions, last = hax.named(context.positions, AXES), ("position", "head_size")
        q = q.rearrange((..., "kv_head", "q_heads_per_group", *last))

        def rotated(window: bool) -> list[jax.Array]:
            rotate = (self.architecture.sliding_rope if window else config.rope).build(config.HeadSize)
            queries, keys = (rotate(x.astype(jnp.float32), positions) for x in (q, k))
            kv = [x.astype(v.dtype).rearrange((..., "kv_head", *last)).array for x in (keys, v)]
            return [(queries * scale).rearrange(q.axes).array.astype(v.dtype), *kv]

        def attend(window: bool) -> jax.Array:
            kernel = context.window if window else context.full
            assert kernel
            return kernel(*rotated(window))

        def by_kind[T](function: Callable[[bool], T]) -> T:
            if len(kinds) == 1:
                return function(*kinds)
            return jax.lax.cond(windowed, lambda: function(True), lambda: function(False))

        if cache is None:
            out = by_kind(attend)
        else:
            queries, *kv = by_kind(rotated)
            cache = cache.write(number, context.positions, *kv)
            window = jnp.where(windowed, self.architecture.window or 0, jnp.iinfo(jnp.int32).max)
            out = cache.attend(number, context.positions, queries, window, config.logits_soft_cap)
        return hax.named(out, q.axes).flatten_axes(("kv_head", "q_heads_per_group"), "heads"), cache


class Body(eqx.Module):
    layers: nn.Stacked
    norm: LayerNormBase
    embed_tokens: nn.Embedding


class Decoder(eqx.Module):
    model: Body
    lm_head: nn.Linear | None
    architecture: Architecture = eqx.field(static=True)

    @staticmethod
    def init(architecture: Architecture) -> "Decoder":
        """Build a decoder for its shapes only; the weights are loaded afterwards."""
        key, embed = jax.random.key(0), architecture.attention.Embed
        vocab, depth = hax.Axis("vocab", architecture.vocab_size), len(architecture.windowed)
        stack = nn.Stacked.init(hax.Axis("layer", depth), Layer)
        layers = stack(architecture, key=jax.random.split(key, depth))
        body = Body(layers, architecture.norm.build(embed), nn.Embedding.init(vocab, embed, key=key))
        head = None if architecture.tied else nn.Linear.init(embed, vocab, key=key, use_bias=False)
        return Decoder(body, head, architecture)

    def __call__(
        self,
        tokens: jax.Array,
        context: AttentionContext,
        dropout: Dropout | None = None,
        cache: KVCache | None = None,
        activation_checkpointing: bool = True,
    ) -> tuple[jax.Array, KVCache | None]:
        """Return the last hidden states, [batch, position, embed], and the updated KV cache.

        With `activation_checkpointing`, only each layer's input is saved for the backward pass. Without it,
        the outputs of its matrix products are saved too.
        """
        saved = [] if activation_checkpointing else [SAVEABLE]

        @partial(
            jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*saved), prevent_cse=False
        )
        def run_layer(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (x, cache), (weights, number) = carry, inputs  # As a carry, the cache is updated in place.
            layer = jax.tree.unflatten(one_layer, weights)
            return layer(x, context, number, dropout and dropout.fold_in(number), cache), None

        # JAX's scan, since Haliax's would save a copy of the weights for the backward pass.
        one_layer = jax.tree.structure(self.model.layers.get_layer(0))
        weights = jax.tree.leaves(self.model.layers)
        x = self.model.embed_tokens(hax.named(tokens, AXES))
        if self.architecture.embedding_scale != 1:
            x = x * self.architecture.embedding_scale
        numbers = jnp.arange(len(self.architecture.windowed))
        (x, cache), _ = jax.lax.scan(run_layer, (x, cache), (weights, numbers))
        return self.model.norm(x).rearrange((*AXES, "embed")).array, cache

    @property
    def head(self) -> jax.Array:
        head = self.model.embed_tokens if self.lm_head is None else self.lm_head
        return head.weight.rearrange(("vocab", "embed")).array

    def logits(self, hidden: jax.Array, head: jax.Array | None = None) -> jax.Array:
        """Compute logits in float32. A caller with several chunks can gather `head` once and pass it."""
        head = self.head if head is None else head
        logits = jnp.einsum("...e,ve->...v", hidden, head, preferred_element_type=jnp.float32)
        cap = self.architecture.logit_soft_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def empty_cache(self, rows: int, length: int, dtype: str) -> KVCache:
        return KVCache.empty(self.architecture, rows, length, dtype)
