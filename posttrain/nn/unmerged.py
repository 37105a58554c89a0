"""A linear layer that runs an earlier stage's adapter beside its weights."""

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from levanter.adaptor.lora import LowRankLinear


class UnmergedLinear(eqx.Module):
    """Adds the adapter's output before rounding. Added to a rounded output, most of it would be lost.

    The adapter gets no dropout, and one that is trained can wrap this layer.
    """

    wrapped: hax.nn.Linear
    lora: LowRankLinear

    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        narrow = self.lora.lora_A(x) * self.lora.scale
        return (_unrounded(self.wrapped, x) + _unrounded(self.lora.lora_B, narrow)).astype(x.dtype)


def _unrounded(layer: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
    """Apply a linear layer to [batch, position, ...], and leave its output in float32."""
    inputs, outputs = (hax.axis_spec_to_tuple(axes) for axes in (layer.In, layer.Out))
    x, size = x.rearrange((..., *inputs)), hax.axis_size(layer.In)
    weight = layer.weight.rearrange((*outputs, *inputs)).array.reshape(-1, size)
    product = _product(x.array.reshape(*x.array.shape[:2], size), weight)
    axes = (*x.axes[:2], *outputs)
    result = hax.named(product.reshape([axis.size for axis in axes]), axes)
    return result if layer.bias is None else result + layer.bias


@jax.custom_vjp
def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("bpi,oi->bpo", x, weight, preferred_element_type=jnp.float32)


def _product_backward(saved: tuple[jax.Array, jax.Array], wide: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Differentiate in the inputs' precision. JAX's rule would multiply in float32, which is slower."""
    x, weight = saved
    wide = wide.astype(x.dtype)
    return wide @ weight, jnp.einsum("bpo,bpi->oi", wide, x).astype(weight.dtype)


_product.defvjp(lambda *both: (_product(*both), both), _product_backward)
