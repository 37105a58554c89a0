"""LoRA's weights. The names of their fields are PEFT's, and are keys in checkpoints."""

from typing import Any

import equinox as eqx
import haliax as hax
from haliax import Axis, AxisSpec, NamedArray, nn

RANK = "lora_rank"


class LowRankLinear(eqx.Module):
    """An update to a weight matrix: `scale` times B·A."""

    lora_A: nn.Linear
    lora_B: nn.Linear
    scale: float = eqx.field(static=True)

    @staticmethod
    def blank(
        stack: AxisSpec, inputs: AxisSpec, outputs: AxisSpec, rank: int, scale: float
    ) -> "LowRankLinear":
        def factor(inputs: AxisSpec, outputs: AxisSpec) -> nn.Linear:
            axes = [axis for spec in (stack, outputs, inputs) for axis in hax.axis_spec_to_tuple(spec)]
            return nn.Linear(hax.zeros(tuple(axes)), None, inputs, outputs)

        narrow = Axis(RANK, rank)
        return LowRankLinear(factor(inputs, narrow), factor(narrow, outputs), scale)

    def merge(self) -> NamedArray:
        return hax.dot(self.lora_A.weight, self.lora_B.weight, axis=RANK) * self.scale


class LoraLinear(eqx.Module):
    """A layer and its adapter, which `linear.project` applies. In a tree of adapters, the layer is None."""

    wrapped: Any
    lora: LowRankLinear
