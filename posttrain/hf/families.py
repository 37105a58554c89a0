"""The supported model families. Only config.json is checked, so a refusal comes before any download."""

from executor import UsageError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")
ROPE_TYPES = ("default", "linear", "llama3")
# From transformers' names to Levanter's.
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_new": "gelu_new", "gelu_pytorch_tanh": "gelu_new"}


def check_family(config: dict) -> None:
    if (name := config.get("model_type")) not in FAMILIES:
        raise UsageError(f"The architecture {name!r} is not supported. Use one of {', '.join(FAMILIES)}.")
    if config.get("quantization_config"):
        raise UsageError("The model is quantized. Use the unquantized model.")
    if config.get("use_bidirectional_attention"):
        raise UsageError("The model uses bidirectional attention, so it is not a causal language model.")
    activation = config.get("hidden_activation") or config.get("hidden_act") or "silu"
    if activation not in ACTIVATIONS:
        raise UsageError(f"The activation {activation!r} is not supported, only {', '.join(ACTIVATIONS)}.")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if (kind := each.get("rope_type") or each.get("type") or "default") not in ROPE_TYPES:
            raise UsageError(f"The rotary scaling {kind!r} is not supported, only {', '.join(ROPE_TYPES)}.")
