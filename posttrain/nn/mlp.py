"""The gated MLP."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import haliax as hax
import jax
from haliax import Axis, NamedArray, nn

from posttrain.hf import layers
from posttrain.nn.call import Call
from posttrain.nn.linear import blank_linear, halves, project

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class Mlp(eqx.Module):
    gate_proj: nn.Linear | None
    up_proj: nn.Linear | None
    gate_up_proj: nn.Linear | None
    down_proj: nn.Linear
    spec: layers.Mlp = eqx.field(static=True)

    @staticmethod
    def blank(spec: layers.Mlp, embed: Axis) -> "Mlp":
        inner = Axis("mlp", spec.size)
        down = blank_linear(inner, embed, spec.bias)
        if spec.fused:
            return Mlp(None, None, blank_linear(embed, (Axis("half", 2), inner), spec.bias), down, spec)
        up = blank_linear(embed, inner, spec.bias)
        return Mlp(up, up, None, down, spec)

    def __call__(self, x: NamedArray, call: Call) -> NamedArray:
        if self.spec.fused:
            gate, up = halves(project(self, "gate_up_proj", x, call.dropout))
        else:
            gate, up = (project(self, name, x, call.dropout) for name in ("gate_proj", "up_proj"))
        activated = hax.named(ACTIVATIONS[self.spec.activation](gate.array), gate.axes)
        return project(self, "down_proj", activated * up, call.dropout)
