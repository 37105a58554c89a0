"""A linear layer that runs an earlier stage's adapter beside its weights."""

import equinox as eqx
import haliax as hax

from posttrain.nn.linear import unrounded_product
from posttrain.nn.lora import LowRankLinear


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
    product = unrounded_product(x.array.reshape(*x.array.shape[:2], size), weight)
    axes = (*x.axes[:2], *outputs)
    result = hax.named(product.reshape([axis.size for axis in axes]), axes)
    return result if layer.bias is None else result + layer.bias
