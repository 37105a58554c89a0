"""The Gated DeltaNet layer. Its convolution and its state both restart wherever a position is 0."""

from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax import Axis, NamedArray, nn

from posttrain.hf import layers
from posttrain.nn.attention import AXES
from posttrain.nn.call import Call
from posttrain.nn.delta_rule import gated_delta_rule
from posttrain.nn.linear import blank_linear, project


class RecurrentCache(NamedTuple):
    """What a stack of DeltaNet layers remembers. Its size does not depend on the number of tokens."""

    state: jax.Array  # [rows, layers, key_heads, group, key_size, value_size], in float32
    recent: jax.Array  # [rows, layers, conv_width - 1, channels]: the convolution's last inputs


class Convolution(eqx.Module):
    """A causal depthwise convolution."""

    weight: NamedArray

    def __call__(self, recent: jax.Array, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Convolve [rows, tokens, channels]. Also returns the last inputs before any padding."""
        taps = self.weight.array[:, 0].T.astype(jnp.float32)
        last = (positions >= 0).sum(axis=1)[:, None] + jnp.arange(recent.shape[1])
        inputs = jnp.concatenate([recent, x], axis=1)
        return _convolve(inputs, taps, positions), jnp.take_along_axis(inputs, last[..., None], axis=1)


class GatedDeltaNet(eqx.Module):
    in_proj_qkv: nn.Linear
    in_proj_z: nn.Linear
    in_proj_a: nn.Linear
    in_proj_b: nn.Linear
    out_proj: nn.Linear
    conv1d: Convolution
    A_log: NamedArray
    dt_bias: NamedArray
    norm: nn.RmsNorm
    spec: layers.DeltaNet = eqx.field(static=True)
    depth: int = eqx.field(static=True)  # of the stack

    @staticmethod
    def blank(spec: layers.DeltaNet, depth: int, embed: Axis, norm_eps: float) -> "GatedDeltaNet":
        channels, heads = Axis("channel", spec.channels), Axis("heads", spec.value_heads)
        size, values = Axis("head_size", spec.value_size), Axis("value", spec.value_heads * spec.value_size)
        return GatedDeltaNet(
            in_proj_qkv=blank_linear(embed, channels),
            in_proj_z=blank_linear(embed, values),
            in_proj_a=blank_linear(embed, heads),
            in_proj_b=blank_linear(embed, heads),
            out_proj=blank_linear(values, embed),
            conv1d=Convolution(hax.zeros((channels, Axis("input", 1), Axis("tap", spec.conv_width)))),
            A_log=hax.zeros(heads),
            dt_bias=hax.zeros(heads),
            norm=nn.RmsNorm.init(size, norm_eps, use_bias=False),
            spec=spec,
            depth=depth,
        )

    def empty_cache(self, rows: int, length: int, dtype: str) -> RecurrentCache:
        spec, group = self.spec, self.spec.value_heads // self.spec.key_heads
        state = jnp.zeros((rows, self.depth, spec.key_heads, group, spec.key_size, spec.value_size))
        return RecurrentCache(state, jnp.zeros((rows, self.depth, spec.conv_width - 1, spec.channels), dtype))

    def __call__(
        self, x: NamedArray, call: Call, cache: RecurrentCache | None
    ) -> tuple[NamedArray, RecurrentCache | None]:
        spec, positions = self.spec, call.context.positions
        qkv, z, a, b = (project(self, f"in_proj_{name}", x, call.dropout) for name in ("qkv", "z", "a", "b"))
        if cache is None:
            blank = jax.eval_shape(lambda: self.empty_cache(len(positions), 0, x.dtype))
            state, recent = (jnp.zeros(each.shape[:1] + each.shape[2:], each.dtype) for each in blank)
        else:
            state, recent = (each[:, call.number] for each in cache)

        def by_head(values: jax.Array, *inner: int) -> jax.Array:
            return values.astype(jnp.float32).reshape(*positions.shape, spec.key_heads, -1, *inner)

        convolved, recent = self.conv1d(recent, qkv.array, positions)
        keys = spec.key_heads * spec.key_size
        q, k, v = jnp.split(jax.nn.silu(convolved), [keys, 2 * keys], axis=-1)
        q, k = _normalized(by_head(q)) * spec.key_size**-0.5, _normalized(by_head(k))
        rate, bias = (each.array.astype(jnp.float32) for each in (self.A_log, self.dt_bias))
        g = -jnp.exp(rate) * jax.nn.softplus(a.array + bias)
        beta = jax.nn.sigmoid(b.array.astype(jnp.float32))
        g, beta = (by_head(jnp.where(positions[..., None] >= 0, each, 0)) for each in (g, beta))
        out, state = gated_delta_rule(q, k, by_head(v, spec.value_size), g, beta, positions == 0, state)

        if cache is not None:
            cache = RecurrentCache(
                cache.state.at[:, call.number].set(state), cache.recent.at[:, call.number].set(recent)
            )
        normed = self.norm(hax.named(out, (*AXES, "key_head", "group", "head_size"))).array
        gated = hax.named(normed.reshape(z.array.shape), z.axes) * nn.silu(z.astype(jnp.float32))
        return project(self, "out_proj", gated.astype(x.dtype), call.dropout), cache


def _normalized(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)


def _shifted(inputs: jax.Array, positions: jax.Array) -> list[jax.Array]:
    """Return what each tap sees. It sees nothing from before its sequence's start."""
    tokens = positions.shape[1]
    reach = inputs.shape[1] - tokens
    return [inputs[:, n : n + tokens] * (positions[..., None] >= reach - n) for n in range(reach + 1)]


@jax.custom_vjp
def _convolve(inputs: jax.Array, taps: jax.Array, positions: jax.Array) -> jax.Array:
    out = sum(seen * tap for seen, tap in zip(_shifted(inputs, positions), taps, strict=True))
    return jax.lax.optimization_barrier(out)  # or XLA would compute it again for each of its readers


def _convolve_backward(saved: tuple, d_out: jax.Array) -> tuple:
    """Differentiate in one pass. JAX's rule would make an array of this size for each tap."""
    inputs, taps, positions = saved
    reach, length = len(taps) - 1, inputs.shape[1]
    later, at = (jnp.pad(x, [(0, 0), (reach, reach), (0, 0)]) for x in (d_out, positions[..., None]))
    later = jax.lax.optimization_barrier(later)
    d_inputs = sum(
        later[:, n : n + length] * (at[:, n : n + length] >= n) * taps[reach - n] for n in range(reach + 1)
    )
    d_taps = jnp.stack([(seen * d_out).sum(axis=(0, 1)) for seen in _shifted(inputs, positions)])
    return jnp.asarray(d_inputs, inputs.dtype), d_taps, None


_convolve.defvjp(lambda *inputs: (_convolve(*inputs), inputs), _convolve_backward)
