"""The description of a model, from which `nn/` builds the decoder and `planning/` estimates its cost."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from executor import CannotRun
from posttrain.hf.layers import ACTIVATIONS, Attention, DeltaNet, Experts, Layer, Projection, Shapes
from posttrain.hf.refusals import unsupported
from posttrain.settings import EXPERTS, LINEAR_LAYERS, Lora

# The names of the norms before and after the mixer, then before and after the feed-forward part.
_NORMS: dict[str, tuple[str | None, ...]] = {
    "before": ("input_layernorm", None, "post_attention_layernorm", None),
    "after": (None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    "both": (
        *("input_layernorm", "post_attention_layernorm"),
        *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    ),
}


@dataclass(frozen=True)
class Architecture:
    """A causal decoder with RMSNorm."""

    hidden_size: int
    vocab_size: int
    layers: tuple[Layer, ...]
    tied: bool = False  # whether the embeddings are also the output head
    context: int | None = None  # the most tokens in a sequence
    norm_eps: float = 1e-6
    norms: Literal["before", "after", "both"] = "before"  # each part of a layer
    zero_centered_norms: bool = False  # whether they scale by 1 + weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each part of a layer adds
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    # Where transformers' names for the weights are not Llama's: patterns, and their replacements.
    renames: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        for activation in {layer.mlp.activation for layer in self.layers} - set(ACTIVATIONS):
            raise unsupported(
                f"The activation {activation!r} is not supported, only {', '.join(ACTIVATIONS)}."
            )
        windows = {each.window for each in self.attention} - {None}
        if len(windows) > 1 or len({each.soft_cap for each in self.attention}) > 1:
            raise unsupported("Layers with different soft caps or sizes of window are not supported.")
        if any(each.gated and each.fused for each in self.attention):
            raise unsupported("Attention that is both gated and fused is not supported.")

    @cached_property
    def attention(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @cached_property
    def mixtures(self) -> list[Experts]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)]

    @property
    def window(self) -> int | None:
        """The window of the layers that have one."""
        return next((each.window for each in self.attention if each.window), None)

    @property
    def soft_cap(self) -> float | None:
        return next((each.soft_cap for each in self.attention), None)

    @property
    def head_size(self) -> int:
        return max((each.head_size for each in self.attention), default=0)

    @property
    def short_length(self) -> int | None:
        """The length beyond which LongRoPE changes its frequencies."""
        return next((each.rope.short_length for each in self.attention if each.rope), None)

    @property
    def norm_names(self) -> tuple[str | None, ...]:
        return _NORMS[self.norms]

    @cached_property
    def period(self) -> int:
        """The length of the pattern in which the kinds of layer repeat."""
        kinds = [layer.kind for layer in self.layers]
        return next(n for n in range(1, len(kinds) + 1) if kinds[:n] * (len(kinds) // n) == kinds)

    def shares_prefixes(self, longest: int) -> bool:
        """Whether sequences of up to this length can share one copy of a common prefix, in a packed row.

        A recurrent state would run on from one branch into the next. And under LongRoPE, a prefix depends on
        the length of what follows it.
        """
        is_recurrent = any(isinstance(layer.mixer, DeltaNet) for layer in self.layers)
        return not is_recurrent and self.rope_regimes(longest) == 1

    def rope_regimes(self, length: int) -> int:
        """Count the sets of rotary frequencies that a sequence goes through as it grows to this length."""
        return 1 + (length > (self.short_length or math.inf))

    def hf_name(self, name: str) -> str:
        """Turn a weight's name in a Llama into its name in this model."""
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def weights(self) -> Shapes:
        """Return the name and shape of every weight."""
        table = self.vocab_size, self.hidden_size
        shapes = {
            f"model.layers.{number}.{name}": shape
            for number, layer in enumerate(self.layers)
            for name, shape in self._layer_weights(layer).items()
        }
        shapes |= {"model.embed_tokens.weight": table, "model.norm.weight": (self.hidden_size,)}
        shapes |= {} if self.tied else {"lm_head.weight": table}
        return {self.hf_name(name): shape for name, shape in shapes.items()}

    def _layer_weights(self, layer: Layer) -> Shapes:
        projections = layer.projections(self.hidden_size).items()
        return {
            **{f"{name}.weight": (each.outputs, each.inputs) for name, each in projections},
            **{f"{name}.weight": (self.hidden_size,) for name in self.norm_names if name},
            **layer.other_weights(self.hidden_size),
            **{f"{name}.bias": (each.outputs,) for name, each in projections if each.bias},
        }

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.weights().values()))

    @cached_property
    def layer_params(self) -> list[int]:
        return [sum(map(math.prod, self._layer_weights(layer).values())) for layer in self.layers]

    @cached_property
    def active_params(self) -> int:
        """The weights that one token passes through in the layers."""
        return sum(self.layer_params) - sum(each.idle_params(self.hidden_size) for each in self.mixtures)

    @property
    def head_params(self) -> int:
        return self.vocab_size * self.hidden_size

    def resolve(self, adapter: Lora) -> Lora:
        """Name the projections that an adapter targets here. The default stands for this model's own."""
        experts = [EXPERTS] if self.mixtures else []
        if set(adapter.target_modules) == set(LINEAR_LAYERS):
            usual = (name for name, each in self._projections.items() if each[0].adapted)
            return replace(adapter, target_modules=(*usual, *experts))
        if missing := set(adapter.target_modules) - {*self._projections, *experts}:
            raise CannotRun(
                f"The model has no {min(missing)} for LoRA to target. Leave target_modules out, or choose "
                f"among {', '.join([*self._projections, *experts])}."
            )
        return adapter

    def adapter_params(self, adapter: Lora | None, active: bool = False) -> int:
        """Count an adapter's weights, or only the `active` ones that one token passes through."""
        if adapter is None:
            return 0
        targets, rank = self.resolve(adapter).target_modules, adapter.rank
        per_rank = sum(p.inputs + p.outputs for name in targets for p in self._projections.get(name, ()))
        return rank * per_rank + sum(
            (each.chosen if active else each.count) * each.adapter_params(self.hidden_size, rank)
            for each in self.mixtures
            if EXPERTS in targets
        )

    @cached_property
    def _projections(self) -> dict[str, list[Projection]]:
        """The projections of all layers, by the last part of their names."""
        found: dict[str, list[Projection]] = {}
        for layer in self.layers:
            for path, each in layer.projections(self.hidden_size).items():
                found.setdefault(path.rpartition(".")[2], []).append(each)
        return found
