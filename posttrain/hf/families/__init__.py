"""The supported families. Each is a function from a model's config.json to its `Architecture`.

A family's defaults are those of its config class in transformers, which is too slow to import for a quote.
"""

from collections.abc import Callable

from executor import CannotRun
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
_PARTLY_ROTARY = "phi3", "qwen3_5"  # the families in which transformers reads `partial_rotary_factor`


def describe(config: dict, family: Family | None = None) -> Architecture:
    """Describe the model that has this config.json, or refuse it. By default its `model_type` decides."""
    if family is None and custom.KEY in config:
        return custom.from_json(config[custom.KEY])
    is_built_in = family is None
    if (family := family or FAMILIES.get(config.get("model_type", ""))) is None:
        raise unsupported(
            f"The architecture {config.get('model_type')!r} is not supported, only {', '.join(FAMILIES)}. "
            "If it is a variant of one of these, describe it with `custom_model`."
        )
    for part in (config, config.get("text_config") or {}):
        if part.get("quantization_config"):
            raise unsupported("The model is quantized. Use the unquantized model.")
        if is_built_in and part.get("per_layer_config"):
            raise unsupported("`per_layer_config` is not supported, except through `custom_model`.")
    try:
        architecture = family(config)
    except KeyError as error:
        raise CannotRun(f"The model's config.json has no {error}.") from error
    if not isinstance(architecture, Architecture):
        raise CannotRun(
            f"A family must return an Architecture, such as `decoder` gives, not {architecture!r}."
        )
    if is_built_in and not config["model_type"].startswith(_PARTLY_ROTARY):
        _check_rotates_whole_heads(architecture, config["model_type"])
    return architecture


def _check_rotates_whole_heads(architecture: Architecture, model_type: str) -> None:
    if any(each.rope and 2 * len(each.rope.frequencies) < each.head_size for each in architecture.attention):
        raise CannotRun(
            f"The model's config.json has a partial_rotary_factor, which transformers ignores in a "
            f"{model_type}. Remove it, or apply it by describing the model with `custom_model`."
        )
