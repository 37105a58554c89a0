"""Linear layers, with or without LoRA."""

from typing import Any, NamedTuple

import haliax as hax
import jax
import jax.numpy as jnp
from haliax import AxisSpec, NamedArray
from jax.ad_checkpoint import checkpoint_name

from posttrain.nn.attention import AXES
from posttrain.nn.blockwise import SAVEABLE
from posttrain.nn.lora import RANK, LoraLinear
from posttrain.settings import PROJECTIONS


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


def blank_linear(inputs: AxisSpec, outputs: AxisSpec, bias: bool = False) -> hax.nn.Linear:
    weight = hax.zeros(hax.concat_axis_specs(outputs, inputs))
    return hax.nn.Linear(weight, hax.zeros(outputs) if bias else None, inputs, outputs)


def halves(x: NamedArray) -> list[NamedArray]:
    """Split a fused projection's output. The gradient of Haliax's `unbind` would be a scatter."""
    others = [name for name in x.axis_names if name != "half"]
    return [hax.named(each, others) for each in jnp.unstack(x.array, axis=x.axis_names.index("half"))]


def project(module: Any, name: str, x: NamedArray, dropout: Dropout | None) -> NamedArray:
    """Apply a module's linear layer `name`, and its adapter if it has one."""
    layer = getattr(module, name)
    if not isinstance(layer, LoraLinear):
        return checkpoint_name(layer(x), SAVEABLE)
    dropped = dropout.fold_in(PROJECTIONS.index(name))(x) if dropout else x
    narrow = checkpoint_name(layer.lora.lora_A(dropped), SAVEABLE)
    plain = layer.wrapped(x)
    factor = layer.lora.lora_B.weight.rearrange((*(axis.name for axis in plain.axes[2:]), RANK))
    change = _lora_up(narrow.array * layer.lora.scale, factor.array)
    return checkpoint_name(plain + hax.named(change, plain.axes), SAVEABLE)


@jax.custom_vjp
def unrounded_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Multiply by a matrix of [outputs, inputs], and leave the result in float32."""
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=jnp.float32)


def _product_backward(saved: tuple[jax.Array, jax.Array], wide: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Differentiate in the inputs' precision. JAX's rule would multiply in float32, which is slower."""
    x, weight = saved
    wide = wide.astype(x.dtype)
    return (wide @ weight).astype(x.dtype), jnp.einsum("...o,...i->oi", wide, x).astype(weight.dtype)


unrounded_product.defvjp(lambda *both: (unrounded_product(*both), both), _product_backward)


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
