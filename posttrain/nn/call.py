"""What the decoder gives each part of a layer, besides its input."""

from typing import Any, NamedTuple

import jax

from posttrain.nn.attention import AttentionContext
from posttrain.nn.linear import Dropout


class Call(NamedTuple):
    context: AttentionContext
    is_long: jax.Array | bool  # for each token, whether its sequence is long enough to change LongRoPE
    stack: Any  # the weights of all layers of this kind, with no gradient
    number: jax.Array  # the layer's place in that stack, and in the stack's cache
    dropout: Dropout | None
