"""The parts that a decoder layer is made of. Each knows its weights, by transformers' names.

A layer has a mixer, which moves information between tokens, and a feed-forward part. `nn/` computes them, and
`planning/` counts their cost.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from posttrain.hf.rope import Rope

type Shapes = dict[str, tuple[int, ...]]

ACTIVATIONS = ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh")


class Projection(NamedTuple):
    """A linear layer."""

    inputs: int
    outputs: int
    bias: bool = False
    adapted: bool = True  # whether LoRA targets it by default


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    window: int | None = None
    scale: float | None = None  # of the scores; by default, 1 / sqrt(head_size)
    soft_cap: float | None = None
    qk_norm: Literal["each_head", "all_heads"] | None = None
    bias: bool = False  # of the queries, keys and values
    output_bias: bool = False
    gated: bool = False  # q_proj also gives each head a gate for its output
    fused: bool = False  # one qkv_proj

    name: ClassVar = "self_attn"

    def projections(self, hidden: int) -> dict[str, Projection]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        sizes = {"q_proj": queries * (1 + self.gated), "k_proj": keys, "v_proj": keys}
        sizes = {"qkv_proj": sum(sizes.values())} if self.fused else sizes
        inputs = {name: Projection(hidden, size, self.bias) for name, size in sizes.items()}
        return inputs | {"o_proj": Projection(queries, hidden, self.output_bias)}

    def other_weights(self, hidden: int) -> Shapes:
        queries, keys = (self.heads, self.kv_heads) if self.qk_norm == "all_heads" else (1, 1)
        norms = {"q_norm.weight": queries, "k_norm.weight": keys} if self.qk_norm else {}
        return {name: (heads * self.head_size,) for name, heads in norms.items()}


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet (Yang et al., 2024): a short convolution, then a recurrent state for each head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    name: ClassVar = "linear_attn"

    @property
    def channels(self) -> int:
        """The size of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_size(self) -> int:
        return self.value_heads * self.key_size * self.value_size

    def projections(self, hidden: int) -> dict[str, Projection]:
        values = self.value_heads * self.value_size
        one_for_each_head = Projection(hidden, self.value_heads, adapted=False)  # narrower than an adapter
        return {
            "in_proj_qkv": Projection(hidden, self.channels),
            "in_proj_z": Projection(hidden, values),
            "in_proj_a": one_for_each_head,
            "in_proj_b": one_for_each_head,
            "out_proj": Projection(values, hidden),
        }

    def other_weights(self, hidden: int) -> Shapes:
        return {
            "conv1d.weight": (self.channels, 1, self.conv_width),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_size,),
        }


@dataclass(frozen=True)
class Mlp:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    size: int
    activation: str = "silu"
    bias: bool = False
    fused: bool = False  # one gate_up_proj

    name: ClassVar = "mlp"

    def projections(self, hidden: int) -> dict[str, Projection]:
        sizes = {"gate_proj": self.size, "up_proj": self.size}
        sizes = {"gate_up_proj": 2 * self.size} if self.fused else sizes
        inputs = {name: Projection(hidden, size, self.bias) for name, size in sizes.items()}
        return inputs | {"down_proj": Projection(self.size, hidden, self.bias)}

    def other_weights(self, hidden: int) -> Shapes:
        return {}


@dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs. A softmax router gives each token to the `chosen` likeliest of them."""

    count: int
    chosen: int
    size: int
    activation: str = "silu"
    renormalized: bool = True  # whether the chosen experts' probabilities are scaled to add up to 1
    shared: Mlp | None = None  # one more expert, for every token, behind a sigmoid gate

    name: ClassVar = "mlp"

    def projections(self, hidden: int) -> dict[str, Projection]:
        shared = self.shared.projections(hidden) if self.shared else {}
        return {f"shared_expert.{name}": each for name, each in shared.items()}

    def other_weights(self, hidden: int) -> Shapes:
        return {
            "gate.weight": (self.count, hidden),
            "experts.gate_up_proj": (self.count, 2 * self.size, hidden),
            "experts.down_proj": (self.count, hidden, self.size),
            **({"shared_expert_gate.weight": (1, hidden)} if self.shared else {}),
        }

    def lora_rank(self, rank: int) -> int:
        """Return each expert's rank, so that a token's experts have about `rank` together."""
        return max(1, rank // self.chosen)

    def adapter_params(self, hidden: int, rank: int) -> int:
        """Count the weights of one expert's adapters."""
        return self.lora_rank(rank) * (2 * hidden + 3 * self.size)

    def idle_params(self, hidden: int) -> int:
        """Count the weights of the experts that a token is not given to."""
        return (self.count - self.chosen) * 3 * self.size * hidden


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet
    mlp: Mlp | Experts

    @property
    def kind(self) -> "Layer":
        """This layer without the settings that may vary among layers whose weights are stacked."""
        if isinstance(self.mixer, Attention):
            return replace(self, mixer=replace(self.mixer, rope=None, window=None))
        return self

    def projections(self, hidden: int) -> dict[str, Projection]:
        parts = self.mixer, self.mlp
        return {f"{p.name}.{name}": each for p in parts for name, each in p.projections(hidden).items()}

    def other_weights(self, hidden: int) -> Shapes:
        parts = self.mixer, self.mlp
        return {f"{p.name}.{name}": shape for p in parts for name, shape in p.other_weights(hidden).items()}
