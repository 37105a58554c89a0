"""One decoder for every supported family, made of Levanter's layers and named as transformers names them.

Levanter's own classes for these families pass over sliding windows, Gemma's head size and its caps, and
Mistral's tied head. Nor can they decode with a plain cache, or drop out alike in every layout of the rows.
"""

from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax import NamedArray, nn
from haliax.nn.normalization import LayerNormBase
from levanter.adaptor.lora import LoraLinear
from levanter.layers.attention import Attention, AttentionBackend, AttentionMask, dot_product_attention
from levanter.models.llama import LlamaMlp
from levanter.utils.activation import ActivationFunctionEnum

from posttrain.compute.architecture import Architecture
from posttrain.settings import LINEAR_LAYERS

AXES = "batch", "position"

type Memory = tuple[jax.Array, jax.Array]  # keys and values, [(layers,) batch, kv_head, places, head_size]


class View(NamedTuple):
    """Where each token stands and what it may attend to, in a layer without a window and in one with."""

    positions: jax.Array
    everything: AttentionMask
    window: AttentionMask | None
    write_at: jax.Array | int = 0  # the first place in the memory that these tokens take

    @staticmethod
    def explicit(positions: jax.Array, of_keys: jax.Array, visible: jax.Array, window: int | None) -> "View":
        """`visible` is [batch, queries, keys]."""

        def mask(array: jax.Array) -> AttentionMask:
            return AttentionMask.explicit(hax.named(array, (*AXES, "key_position")))

        near = mask(visible & (positions[:, :, None] - of_keys[:, None, :] < window)) if window else None
        return View(positions, mask(visible), near)


class Dropout(NamedTuple):
    """Of the adapters' inputs. A token's mask follows from its prefix, so packing does not change it."""

    rate: jax.Array
    key: jax.Array
    prefixes: jax.Array

    def of_part(self, number: jax.Array | int) -> "Dropout":
        return self._replace(key=jax.random.fold_in(self.key, number))

    def __call__(self, x: NamedArray) -> NamedArray:
        x = x.rearrange((*AXES, ...))

        def kept(prefix: jax.Array) -> jax.Array:
            return jax.random.uniform(jax.random.fold_in(self.key, prefix), x.array.shape[2:]) >= self.rate

        scaled = jnp.where(jax.vmap(jax.vmap(kept))(self.prefixes), x.array / (1 - self.rate), 0)
        return hax.named(scaled.astype(x.dtype), x.axes)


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
        embed, width = architecture.attention.Embed, hax.Axis("mlp", architecture.mlp_width)
        activation = ActivationFunctionEnum(architecture.activation)
        mlp = LlamaMlp.init(embed, width, activation, key=key, use_bias=architecture.mlp_bias)
        norm = architecture.norm.build(embed)
        extra = norm if architecture.norms_outputs else None
        return Layer(
            Attention.init(architecture.attention, key=key), mlp, norm, norm, extra, extra, architecture
        )

    def __call__(
        self, x: NamedArray, view: View, windowed: jax.Array, dropout: Dropout | None, memory: Memory | None
    ) -> tuple[NamedArray, Memory | None]:
        def project(name: str, x: NamedArray) -> NamedArray:
            layer = getattr(self.self_attn if hasattr(self.self_attn, name) else self.mlp, name)
            if not isinstance(layer, LoraLinear):
                return layer(x)
            dropped = dropout.of_part(LINEAR_LAYERS.index(name))(x) if dropout else x
            return layer.lora.lora_B(layer.lora.lora_A(dropped)) * layer.lora.scale + layer.wrapped(x)

        def feed_forward(x: NamedArray) -> NamedArray:
            return project("down_proj", self.mlp.act(project("gate_proj", x)) * project("up_proj", x))

        normed = self.input_layernorm(x)
        q, k, v = (project(name, normed) for name in ("q_proj", "k_proj", "v_proj"))
        if self.self_attn.q_norm is not None:
            q, k = self.self_attn.q_norm(q), self.self_attn.k_norm(k)
        mixed, memory = self._attend(q, k, v, view, windowed, memory)
        attended = project("o_proj", mixed.astype(x.dtype))
        if self.pre_feedforward_layernorm is None or self.post_feedforward_layernorm is None:
            x = x + attended
            return x + feed_forward(self.post_attention_layernorm(x)), memory
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(feed_forward(self.pre_feedforward_layernorm(x))), memory

    def _attend(
        self,
        q: NamedArray,
        k: NamedArray,
        v: NamedArray,
        view: View,
        windowed: jax.Array,
        memory: Memory | None,
    ) -> tuple[NamedArray, Memory | None]:
        config, kinds = self.architecture.attention, set(self.architecture.windowed)
        if config.attn_backend != AttentionBackend.SPLASH:  # the others sum in the type that they are given
            q, k, v = (each.astype(jnp.float32) for each in (q, k, v))

        def within(window: bool) -> tuple[NamedArray, Memory | None]:
            rotate = (self.architecture.rotary_in_window if window else config.rope).build(config.HeadSize)
            queries, keys = (rotate(each, hax.named(view.positions, AXES)) for each in (q, k))
            queries = queries.rearrange((..., "kv_head", "q_heads_per_group", "position", "head_size"))
            seen = [each.rearrange((..., "kv_head", "position", "head_size")).array for each in (keys, v)]
            if memory is not None:
                seen = [
                    jax.lax.dynamic_update_slice_in_dim(old, new, view.write_at, axis=2)
                    for old, new in zip(memory, seen, strict=True)
                ]
            mixed = dot_product_attention(
                "position",
                "key_position",
                "head_size",
                queries,
                *(hax.named(each, ("batch", "kv_head", "key_position", "head_size")) for each in seen),
                view.window if window else view.everything,
                attention_dtype=q.dtype,
                attn_backend=config.attn_backend,
                flash_block_size=config.flash_attention_block_size,
                scaling_factor=config.scaling_factor,
                logits_soft_cap=config.logits_soft_cap,
                inference=True,
            )
            return mixed.flatten_axes(("kv_head", "q_heads_per_group"), "heads"), memory and (
                seen[0],
                seen[1],
            )

        if len(kinds) == 1:
            return within(*kinds)
        return jax.lax.cond(windowed, lambda: within(True), lambda: within(False))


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
        """For its shapes alone."""
        key, embed = jax.random.key(0), architecture.attention.Embed
        vocabulary, depth = hax.Axis("vocab", architecture.vocabulary), len(architecture.windowed)
        stack = nn.Stacked.init(hax.Axis("layer", depth), Layer, gradient_checkpointing=True)
        layers = stack(architecture, key=jax.random.split(key, depth))
        body = Body(layers, architecture.norm.build(embed), nn.Embedding.init(vocabulary, embed, key=key))
        head = None if architecture.tied else nn.Linear.init(embed, vocabulary, key=key, use_bias=False)
        return Decoder(body, head, architecture)

    def __call__(
        self, tokens: jax.Array, view: View, dropout: Dropout | None = None, memory: Memory | None = None
    ) -> tuple[jax.Array, Memory | None]:
        """The last hidden states, [batch, position, embed], and the memory with these tokens in it."""

        def through(layer: Layer, x: NamedArray, own: tuple) -> tuple[NamedArray, Memory | None]:
            number, windowed, memory = own
            return layer(x, view, windowed, dropout and dropout.of_part(number), memory)

        x = self.model.embed_tokens(hax.named(tokens, AXES))
        if self.architecture.embedding_scale != 1:
            x = x * self.architecture.embedding_scale
        windowed = jnp.array(self.architecture.windowed)
        x, memory = self.model.layers.scan_via(through)(x, (jnp.arange(len(windowed)), windowed, memory))
        return self.model.norm(x).rearrange((*AXES, "embed")).array, memory

    def logits(self, hidden: jax.Array) -> jax.Array:
        """In float32, whatever the weights' type."""
        head = (self.model.embed_tokens if self.lm_head is None else self.lm_head).weight
        head = head.rearrange(("vocab", "embed")).array
        logits = jnp.einsum("...e,ve->...v", hidden, head, preferred_element_type=jnp.float32)
        cap = self.architecture.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def empty_memory(self, batch: int, places: int) -> Memory:
        config = self.architecture.attention
        shape = len(self.architecture.windowed), batch, config.num_kv_heads, places, config.head_size
        return jnp.zeros(shape), jnp.zeros(shape)
