"""The decoder that an `Architecture` describes, with transformers' names for its weights.

Layers of one kind are stacked, and compiled once. Where kinds alternate, each place in their pattern has a
stack of its own.

Levanter's own model classes ignore sliding windows, Gemma's head size and soft caps, and Mistral's tied head.
They also lack a plain KV cache, and dropout that is independent of packing.
"""

from functools import partial
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax import Axis, AxisSpec, NamedArray, nn
from haliax.nn.normalization import LayerNormBase

from posttrain.hf import layers
from posttrain.hf.architecture import Architecture
from posttrain.nn.attention import AXES, AttentionContext, is_saved
from posttrain.nn.call import Call
from posttrain.nn.deltanet import GatedDeltaNet
from posttrain.nn.experts import Mixture
from posttrain.nn.linear import Dropout, blank_linear, unrounded_product
from posttrain.nn.mlp import Mlp
from posttrain.nn.self_attention import SelfAttention

type Cache = Any  # See `kv_cache`.


class Layer(eqx.Module):
    self_attn: SelfAttention | None
    linear_attn: GatedDeltaNet | None
    mlp: Mlp | Mixture
    architecture: Architecture = eqx.field(static=True)
    numbers: range = eqx.field(static=True)  # of the layers in this stack
    input_layernorm: LayerNormBase | None = None
    post_attention_layernorm: LayerNormBase | None = None
    pre_feedforward_layernorm: LayerNormBase | None = None
    post_feedforward_layernorm: LayerNormBase | None = None

    @staticmethod
    def init(model: Architecture, numbers: range) -> "Layer":
        embed, first, norm = Axis("embed", model.hidden_size), model.layers[numbers[0]], partial(_norm, model)
        attention = linear = None
        if isinstance(first.mixer, layers.DeltaNet):
            linear = GatedDeltaNet.blank(first.mixer, len(numbers), embed, model.norm_eps)
        else:
            specs: Any = tuple(model.layers[number].mixer for number in numbers)
            attention = SelfAttention.blank(specs, embed, norm)
        mlp = (
            Mlp.blank(first.mlp, embed)
            if isinstance(first.mlp, layers.Mlp)
            else Mixture.blank(first.mlp, embed)
        )
        norms = {name: norm(embed) for name in model.norm_names if name}
        return Layer(attention, linear, mlp, model, numbers, **norms)

    @property
    def mixer(self) -> Any:
        return self.self_attn or self.linear_attn

    def __call__(self, x: NamedArray, call: Call, cache: Cache) -> tuple[NamedArray, Cache]:
        before_mixer, after_mixer, before_mlp, after_mlp = (
            getattr(self, name) if name else lambda x: x for name in self.architecture.norm_names
        )
        mixed, cache = self.mixer(before_mixer(x), call, cache)
        x += _scaled(after_mixer(mixed), self.architecture.residual_scale)
        x += _scaled(after_mlp(self.mlp(before_mlp(x), call)), self.architecture.residual_scale)
        return x, cache


class Body(eqx.Module):
    layers: nn.Stacked | tuple[nn.Stacked, ...]  # A lone stack is not in a tuple: checkpoints store its path.
    norm: LayerNormBase
    embed_tokens: nn.Embedding

    @property
    def stacks(self) -> list[Layer]:
        return [each.stacked for each in (self.layers if isinstance(self.layers, tuple) else [self.layers])]


class Decoder(eqx.Module):
    model: Body
    lm_head: nn.Linear | None
    architecture: Architecture = eqx.field(static=True)

    @staticmethod
    def init(model: Architecture) -> "Decoder":
        """Build a decoder for its shapes only; the weights are loaded afterwards."""
        embed, vocab = Axis("embed", model.hidden_size), Axis("vocab", model.vocab_size)
        stack = nn.Stacked.init(Axis("layer", len(model.layers) // model.period), Layer)
        stacks = tuple(stack(model, range(n, len(model.layers), model.period)) for n in range(model.period))
        embeddings = nn.Embedding(hax.zeros((vocab, embed)), vocab, embed)
        body = Body(stacks if model.period > 1 else stacks[0], _norm(model, embed), embeddings)
        return Decoder(body, None if model.tied else blank_linear(embed, vocab), model)

    def __call__(
        self,
        tokens: jax.Array,
        context: AttentionContext,
        dropout: Dropout | None = None,
        cache: Cache = None,
        activation_checkpointing: bool = True,
    ) -> tuple[jax.Array, Cache]:
        """Return the last hidden states, [batch, position, embed], and the updated cache.

        With `activation_checkpointing`, only each layer's input is saved for the backward pass. Without it,
        the outputs of its matrix products are saved too.
        """
        run = partial(self._run, tokens, context, dropout, activation_checkpointing)
        short_length = self.architecture.short_length
        if cache is None:
            # A packed sequence's last token is only a target, and has no position.
            is_long = _last_positions(context.positions) + 2 > short_length if short_length else False
            return run(is_long, [None] * self.architecture.period)[0], None
        hidden, short = run(False, cache[0])
        if not short_length or len(cache) == 1:
            return hidden, [short]
        # Once a sequence outgrows LongRoPE's short length, all of its earlier tokens are read differently.
        long_hidden, long = run(True, cache[1])
        return jnp.where(context.positions[..., None] >= short_length, long_hidden, hidden), [short, long]

    def _run(
        self,
        tokens: jax.Array,
        context: AttentionContext,
        dropout: Dropout | None,
        activation_checkpointing: bool,
        is_long: jax.Array | bool,
        caches: list[Cache],
    ) -> tuple[jax.Array, list[Cache]]:
        stacks, period = self.model.stacks, self.architecture.period
        repeats, frozen = len(self.architecture.layers) // period, jax.lax.stop_gradient(stacks)
        policy = None if activation_checkpointing else is_saved

        # Where a loop does not keep layers apart, XLA might recompute them all at once, or not at all.
        @partial(jax.checkpoint, policy=policy, prevent_cse=period > 1)
        def run_layer(
            layer: Layer, x: NamedArray, number: jax.Array, cache: Cache
        ) -> tuple[NamedArray, Cache]:
            seeded = dropout and dropout.fold_in(layer.numbers.start + period * number)
            return layer(x, Call(context, is_long, frozen[layer.numbers.start], number, seeded), cache)

        def run_pattern(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (x, caches), (weights, number) = carry, inputs  # As a carry, the cache is updated in place.
            updated = []
            for layer, cache in zip(jax.tree.unflatten(one_of_each, weights), caches, strict=True):
                x, cache = run_layer(layer, x, number, cache)
                updated.append(cache)
            return (x, updated), None

        # JAX's scan, since Haliax's would save a copy of the weights for the backward pass.
        one_of_each = jax.tree.structure(hax.tree_util.tree_map(lambda weight: weight["layer", 0], stacks))
        x = _scaled(self.model.embed_tokens(hax.named(tokens, AXES)), self.architecture.embedding_scale)
        (x, caches), _ = jax.lax.scan(
            run_pattern, (x, caches), (jax.tree.leaves(stacks), jnp.arange(repeats))
        )
        return self.model.norm(x).rearrange((*AXES, "embed")).array, caches

    @property
    def head(self) -> jax.Array:
        head = self.model.embed_tokens if self.lm_head is None else self.lm_head
        return head.weight.rearrange(("vocab", "embed")).array

    def logits(self, hidden: jax.Array, head: jax.Array | None = None) -> jax.Array:
        """Compute logits in float32. A caller with several chunks can gather `head` once and pass it."""
        head = self.head if head is None else head
        logits = unrounded_product(hidden, head)
        logits, cap = _scaled(logits, self.architecture.logit_scale), self.architecture.logit_soft_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def empty_cache(self, rows: int, length: int, dtype: str) -> Cache:
        return [
            [layer.mixer.empty_cache(rows, length, dtype) for layer in self.model.stacks]
            for _ in range(self.architecture.rope_regimes(length))
        ]


class _ZeroCenteredNorm(LayerNormBase):
    """An RMS norm whose weight is stored less one, as Gemma's is. It scales before it rounds."""

    def __call__(self, x: NamedArray) -> NamedArray:
        wide = x.astype(jnp.float32)
        normed = wide * hax.rsqrt(hax.mean(hax.square(wide), axis=self.axis) + self.eps)
        return (normed * (1.0 + self.weight)).astype(x.dtype)


def _norm(model: Architecture, axes: AxisSpec) -> LayerNormBase:
    kind = _ZeroCenteredNorm if model.zero_centered_norms else nn.RmsNorm
    return kind.init(axes, model.norm_eps, use_bias=False)


def _scaled(x: Any, scale: float) -> Any:
    return x if scale == 1 else x * scale


def _last_positions(positions: jax.Array) -> jax.Array:
    """For each token of packed rows, find the last position before the next sequence starts."""
    length = positions.shape[1]
    is_last = jnp.roll(positions, -1, axis=1) == 0
    ends = jax.lax.cummin(jnp.where(is_last, jnp.arange(length), length - 1), axis=1, reverse=True)
    return jnp.take_along_axis(positions, ends, axis=1)
