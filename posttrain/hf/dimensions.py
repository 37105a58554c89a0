"""A model's dimensions and parameter counts, from its config.json alone."""

from dataclasses import dataclass

from executor import UsageError
from posttrain.settings import Lora


def check_shardable(hidden_size: int, chips: int) -> None:
    """Refuse a number of chips that does not divide the hidden size, along which weights are sharded."""
    if hidden_size % chips:
        fewer = max(count for count in range(1, chips) if hidden_size % count == 0)
        raise UsageError(
            f"The hidden size, {hidden_size}, cannot be sharded over {chips} chips. Give the step a number "
            f"that divides it, such as {fewer}, with resources.accelerator or CUDA_VISIBLE_DEVICES."
        )


@dataclass(frozen=True)
class ModelDims:
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    tied: bool
    window: int | None = None
    soft_capped: bool = False  # whether attention logits are soft-capped

    @staticmethod
    def from_config(config: dict) -> "ModelDims":
        family, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
        gemma = family.startswith("gemma")
        windowed = config.get("use_sliding_window") if "qwen" in family else family not in ("llama", "gemma")
        return ModelDims(
            layers=config["num_hidden_layers"],
            hidden_size=hidden,
            mlp_size=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim")
            or (256 if gemma else 128 if family == "qwen3" else hidden // heads),
            vocab_size=config["vocab_size"],
            tied=config.get("tie_word_embeddings", gemma),
            window=config.get("sliding_window", 4096) if windowed else None,
            soft_capped=family == "gemma2" and config.get("attn_logit_softcapping", True) is not None,
        )

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The input and output sizes of each linear layer in a decoder layer."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "q_proj": (self.hidden_size, queries),
            "k_proj": (self.hidden_size, keys),
            "v_proj": (self.hidden_size, keys),
            "o_proj": (queries, self.hidden_size),
            "gate_proj": (self.hidden_size, self.mlp_size),
            "up_proj": (self.hidden_size, self.mlp_size),
            "down_proj": (self.mlp_size, self.hidden_size),
        }

    @property
    def layer_params(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.projections.values())

    @property
    def head_params(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_params + self.head_params * (1 if self.tied else 2)

    def adapter_params(self, adapter: Lora | None) -> int:
        if adapter is None:
            return 0
        per_rank = sum(sum(self.projections[name]) for name in adapter.target_modules)
        return self.layers * adapter.rank * per_rank
