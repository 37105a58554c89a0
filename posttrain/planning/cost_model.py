"""The FLOPs and memory that running a model takes. Tests compare the memory with XLA's own analysis."""

from dataclasses import dataclass

from executor import Hardware
from posttrain.hf.dimensions import ModelDims
from posttrain.planning.bin_packing import Shape
from posttrain.settings import Lora, Precision

LOGITS_PER_CHUNK = 2**25  # on one device: 128 MB in float32


@dataclass(frozen=True)
class CostModel:
    """The cost of scoring with a model or training it. With no adapter, all weights are trained."""

    model: ModelDims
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
        layers, head = 2 * model.layers * model.layer_params * tokens, 2 * model.head_params * scored
        adapters = 2 * model.adapter_params(self.adapter) * tokens
        attention = 4 * model.layers * model.heads * model.head_size * attended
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
        queries, keys = model.projections["q_proj"][1], model.projections["k_proj"][1]
        activations = shape.length * size * (2 * model.mlp_size + 4 * hidden + 3 * queries)
        # The logits of one chunk, and their exponentials or their gradient.
        logits = 8 * min(shape.scored * model.vocab_size, LOGITS_PER_CHUNK) + size * shape.scored * hidden
        # A layer's weights are gathered or sliced out whole, and so is a head that is sharded or upcast.
        weights = size * (model.layer_params + (chips > 1 or size != self.dtype_bytes) * model.head_params)
        if not self.trains:
            return weights + activations + logits

        ranks = self.adapter.rank * len(self.adapter.target_modules) if self.adapter else 0
        kept = 0 if checkpointing else 2 * (model.mlp_size + queries + keys) + hidden + model.heads + ranks
        saved = shape.length * size * model.layers * (hidden + kept)
        backward = size * (shape.length * (2 * model.mlp_size + hidden) + 2 * model.layer_params)
        gradients = self._trained_bytes(hardware)
        if not self.adapter:  # A gradient is whole before it is sharded, and bfloat16 copies the weights.
            gradients += 4 * (model.layer_params + model.head_params)
            gradients += (4 - self.dtype_bytes) * self.trained_params // chips
        return weights + activations + logits + saved + backward + gradients

    def cache_bytes(self, length: int) -> int:
        """Return the bytes that a sampler caches for one sequence."""
        return 2 * self.model.layers * self.model.kv_heads * self.model.head_size * length * self.dtype_bytes

    def _trained_bytes(self, hardware: Hardware) -> int:
        """Return the bytes per chip of trained weights. Most LoRA factors have no hidden axis to shard."""
        return 4 * self.trained_params // (1 if self.adapter else hardware.chips)

    @property
    def dtype_bytes(self) -> int:
        return 2 if self.precision == "bfloat16" else 4
