"""The supported families. Each is a function from a model's config.json to its `Architecture`.

A family's defaults are those of its config class in transformers, which is too slow to import for a quote.
"""

from collections.abc import Callable

from executor import CannotRun, UsageError
from posttrain.hf import custom
from posttrain.hf.architecture import Architecture
from posttrain.hf.families import gemma, llama, mistral, olmo, phi3, qwen, qwen3_5, smollm3
from posttrain.hf.families.common import multimodal
from posttrain.hf.refusals import unsupported

type Family = Callable[[dict], Architecture]

FAMILIES: dict[str, Family] = {  # by `model_type`
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": multimodal(gemma.gemma3),
    "gemma3_text": gemma.gemma3,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5": multimodal(qwen3_5.dense),
    "qwen3_5_text": qwen3_5.dense,
    "qwen3_5_moe": multimodal(qwen3_5.moe),
    "qwen3_5_moe_text": qwen3_5.moe,
    "smollm3": smollm3.smollm3,
}


def describe(config: dict, family: Family | None = None) -> Architecture:
    """Describe the model that has this config.json, or refuse it. By default its `model_type` decides."""
    if family is None and custom.KEY in config:
        return custom.from_json(config[custom.KEY])
    if (family := family or FAMILIES.get(config.get("model_type", ""))) is None:
        raise unsupported(
            f"The architecture {config.get('model_type')!r} is not supported, only {', '.join(FAMILIES)}. "
            "If it is a variant of one of these, describe it with `custom_model`."
        )
    if config.get("quantization_config"):
        raise unsupported("The model is quantized. Use the unquantized model.")
    try:
        architecture = family(config)
    except KeyError as error:
        raise UsageError(f"The model's config.json has no {error}.") from error
    if not isinstance(architecture, Architecture):
        raise CannotRun(
            f"A family must return an Architecture, such as `decoder` gives, not {architecture!r}."
        )
    return architecture
