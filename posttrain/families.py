"""Which models can be run, as told by config.json alone, so that a refusal comes before any weights do."""

from executor import UsageError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")
ROTARY_KINDS = ("default", "linear", "llama3")
# transformers' names, and Levanter's.
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_new": "gelu_new", "gelu_pytorch_tanh": "gelu_new"}


def check_family(config: dict) -> None:
    if (name := config.get("model_type")) not in FAMILIES:
        raise UsageError(f"The architecture {name!r} is not supported. Use one of {', '.join(FAMILIES)}.")
    if config.get("quantization_config"):
        raise UsageError("The model is quantized. Use the model that it was made from.")
    if config.get("use_bidirectional_attention"):
        raise UsageError("The model attends in both directions, and so does not predict the next token.")
    activation = config.get("hidden_activation") or config.get("hidden_act") or "silu"
    if activation not in ACTIVATIONS:
        raise UsageError(f"The activation {activation!r} is not supported, only {', '.join(ACTIVATIONS)}.")
    rotary = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for each in [rotary, *(value for value in rotary.values() if isinstance(value, dict))]:
        if (kind := each.get("rope_type") or each.get("type") or "default") not in ROTARY_KINDS:
            raise UsageError(f"The rotary scaling {kind!r} is not supported, only {', '.join(ROTARY_KINDS)}.")
