"""The FLOPs and memory that running a model takes. Tests compare the memory with XLA's own analysis."""

from dataclasses import dataclass
from typing import NamedTuple

from executor import Hardware
from posttrain.hf.architecture import Architecture
from posttrain.hf.layers import Attention, DeltaNet, Experts, Layer, Mlp
from posttrain.planning.bin_packing import Shape
from posttrain.settings import Lora, Precision

LOGITS_PER_CHUNK = 2**25  # on one device: 128 MB in float32
_LAYERS_IN_FLIGHT = 4  # Where kinds of layer alternate, XLA may fetch the weights of several at once.


@dataclass(frozen=True)
class CostModel:
    """The cost of scoring with a model or training it. With no adapter, all weights are trained."""

    model: Architecture
    precision: Precision
    trains: bool = False
    adapter: Lora | None = None
    resident_bytes: int = 0  # what else stays on the chips, all together: a KV cache, or a teacher

    @property
    def trained_params(self) -> int:
        return (self.model.adapter_params(self.adapter) or self.model.parameters) if self.trains else 0

    def flops(self, tokens: float, scored: float, attended: float, checkpointing: bool = False) -> float:
        """Count the FLOPs of matrix products. `attended` is the number of visible query-key pairs."""
        model = self.model
        layers, head = 2 * model.active_params * tokens, 2 * model.head_params * scored
        adapters = 2 * model.adapter_params(self.adapter, active=True) * tokens
        attention = sum(_mixing_flops(layer.mixer, tokens, attended) for layer in model.layers)
        if not self.trains:
            return layers + head + adapters + attention
        # The backward pass has a product for each input's gradient, and one for a trained weight's.
        once = (2 if self.adapter else 3) * (layers + head) + 3 * (adapters + attention)
        return once + checkpointing * (layers + adapters + attention)

    def state_bytes(self, hardware: Hardware, lanes: int = 1) -> int:
        """Return the bytes per chip of the weights, Adam's two moments and each lane's gradient."""
        frozen = self.model.parameters if self.adapter or not self.trains else 0
        sharded = frozen * self.dtype_bytes + self.resident_bytes
        return sharded // hardware.chips + (3 + lanes) * self._trained_bytes(hardware)

    def micro_batch_bytes(self, hardware: Hardware, shape: Shape, checkpointing: bool = True) -> int:
        """Return the peak bytes per chip that one micro-batch adds to `state_bytes`."""
        model, chips, hidden = self.model, hardware.chips, self.model.hidden_size
        size = 4 if hardware.device == "cpu" else self.dtype_bytes  # A CPU upcasts bfloat16.
        widths, layer_params = (
            [_widths(layer, hidden, size) for layer in model.layers],
            max(model.layer_params),
        )
        activations = shape.length * size * max(each.forward for each in widths)
        # The logits of one chunk, and their exponentials or their gradient.
        logits = 8 * min(shape.scored * model.vocab_size, LOGITS_PER_CHUNK) + size * shape.scored * hidden
        # A layer's weights are gathered or sliced out whole, and so is a head that is sharded or upcast.
        head = (chips > 1 or size != self.dtype_bytes) * model.head_params
        weights = size * (min(model.period, _LAYERS_IN_FLIGHT) * layer_params + head)
        if hardware.device == "gpu" and model.mixtures:  # Its grouped products copy each expert twice.
            weights += 2 * size * layer_params
        if not self.trains:
            return weights + activations + logits

        ranks = self.adapter.rank * len(model.resolve(self.adapter).target_modules) if self.adapter else 0
        kept = sum(hidden + (0 if checkpointing else each.kept + ranks) for each in widths)
        saved = shape.length * size * kept
        backward = size * (shape.length * max(each.backward for each in widths) + 2 * layer_params)
        gradients = self._trained_bytes(hardware)
        if not self.adapter:  # A gradient is whole before it is sharded, and bfloat16 copies the weights.
            gradients += 4 * (layer_params + model.head_params)
            gradients += (4 - self.dtype_bytes) * self.trained_params // chips
        return weights + activations + logits + saved + backward + gradients

    def cache_bytes(self, length: int) -> int:
        """Return the bytes that a sampler caches for one sequence."""
        one = sum(_cached_bytes(layer.mixer, length, self.dtype_bytes) for layer in self.model.layers)
        return one * self.model.rope_regimes(length)

    def _trained_bytes(self, hardware: Hardware) -> int:
        """Return the bytes per chip of trained weights. Most LoRA factors have no hidden axis to shard."""
        return 4 * self.trained_params // (1 if self.adapter else hardware.chips)

    @property
    def dtype_bytes(self) -> int:
        return 2 if self.precision == "bfloat16" else 4


class _Widths(NamedTuple):
    """How many activations a layer holds for each token, in units of `size` bytes."""

    forward: int  # at the peak of its forward pass
    backward: int  # and how many more in its backward pass
    kept: int  # between the two, if there is no activation checkpointing


def _widths(layer: Layer, hidden: int, size: int) -> _Widths:
    parts = _part_widths(layer.mixer, hidden, size), _part_widths(layer.mlp, hidden, size)
    return _Widths(*map(sum, zip(_Widths(4 * hidden, hidden, hidden), *parts, strict=True)))


def _part_widths(part: Attention | DeltaNet | Mlp | Experts, hidden: int, size: int) -> _Widths:
    match part:
        case Attention():
            queries, keys = part.heads * part.head_size, part.kv_heads * part.head_size
            gates = part.gated * queries
            return _Widths(3 * queries + gates, gates, 2 * (queries + keys) + gates + part.heads)
        case DeltaNet():  # It works in float32, and its backward pass needs the state of every chunk.
            backward = 18 * part.channels + part.state_size // 16
            kept = part.channels + part.value_heads * part.value_size
            return _Widths(6 * part.channels * 4 // size, backward * 4 // size, kept)
        case Mlp():
            return _Widths(2 * part.size, 2 * part.size, 2 * part.size)
        case Experts():  # Each token is copied for each of its experts.
            inner = 2 * (part.chosen * part.size + (part.shared.size if part.shared else 0))
            copies = 2 * part.chosen * hidden
            return _Widths(inner + copies, 2 * inner + 3 * copies, inner + part.count + hidden)


def _mixing_flops(mixer: Attention | DeltaNet, tokens: float, attended: float) -> float:
    if isinstance(mixer, DeltaNet):  # Two reads and a write of the state, and about as much within a chunk.
        return 12 * mixer.state_size * tokens
    return 4 * mixer.heads * mixer.head_size * attended


def _cached_bytes(mixer: Attention | DeltaNet, length: int, dtype_bytes: int) -> int:
    if isinstance(mixer, DeltaNet):
        return 4 * mixer.state_size + (mixer.conv_width - 1) * mixer.channels * dtype_bytes
    return 2 * mixer.kv_heads * mixer.head_size * length * dtype_bytes
