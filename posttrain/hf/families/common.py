"""Reads the settings that most families spell alike. Each function's `changes` override what it reads."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from executor import CannotRun
from posttrain.hf.architecture import Architecture
from posttrain.hf.layers import Attention, DeltaNet, Experts, Layer, Mlp
from posttrain.hf.refusals import unsupported
from posttrain.hf.rope import read_rope, rope_settings


def attention(config: dict, **changes: Any) -> Attention:
    heads, bias = config["num_attention_heads"], bool(config.get("attention_bias"))
    size = config.get("head_dim") or config["hidden_size"] // heads
    kv_heads = config.get("num_key_value_heads") or heads
    usual = Attention(heads, kv_heads, size, read_rope(config, size), bias=bias, output_bias=bias)
    return replace(usual, **changes)


def mlp(config: dict, **changes: Any) -> Mlp:
    return replace(Mlp(config["intermediate_size"], config.get("hidden_act") or "silu"), **changes)


def experts(config: dict, **changes: Any) -> Experts:
    count = config.get("num_local_experts") or config["num_experts"]
    size = config.get("moe_intermediate_size") or config["intermediate_size"]
    usual = Experts(count, config["num_experts_per_tok"], size, config.get("hidden_act") or "silu")
    return replace(usual, **changes)


def alternate[T](
    config: dict, full: Attention, other: T, is_other: Callable[[int], bool]
) -> list[Attention | T]:
    """Give each layer `full` or `other`: by the config's `layer_types`, or else by the layer's number."""
    if types := config.get("layer_types"):
        other_type = "linear_attention" if isinstance(other, DeltaNet) else "sliding_attention"
        if unknown := set(types) - {"full_attention", other_type}:
            raise unsupported(f"Layers of the type {min(unknown)!r} are not supported in this family.")
        return [full if each == "full_attention" else other for each in types]
    return [other if is_other(number) else full for number in range(config["num_hidden_layers"])]


def decoder(
    config: dict,
    mixers: Attention | Iterable[Attention | DeltaNet],
    mlps: Mlp | Experts | Iterable[Mlp | Experts],
    **changes: Any,
) -> Architecture:
    """Describe a whole model. Give one mixer and one MLP for all layers, or a list with one for each."""
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise unsupported("The model uses bidirectional attention, so it is not a causal language model.")
    count = config["num_hidden_layers"]
    parts = (each if isinstance(each, Iterable) else [each] * count for each in (mixers, mlps))
    layers = tuple(Layer(*both) for both in zip(*parts, strict=False))[:count]
    if len(layers) < count:
        raise CannotRun(
            f"The model has {count} layers, but only {len(layers)} are described. Give `layer_types`, or a "
            "family's list of layers, an entry for each."
        )
    usual = Architecture(
        config["hidden_size"],
        config["vocab_size"],
        layers,
        tied=bool(config.get("tie_word_embeddings")),
        context=_context(config),
        norm_eps=config.get("rms_norm_eps", 1e-6),
    )
    return replace(usual, **changes)


def multimodal(family: Callable[[dict], Architecture]) -> Callable[[dict], Architecture]:
    """Make the family of the checkpoints that hold a text model of `family` beside a vision tower."""

    def text_model(config: dict) -> Architecture:
        tying = {name: config[name] for name in config.keys() & {"tie_word_embeddings"}}
        text = family(config["text_config"] | tying)
        return replace(text, renames=(*text.renames, (r"^model\.", "model.language_model.")))

    return text_model


def _context(config: dict) -> int | None:
    """Qwen's instructions for switching YaRN on leave `max_position_embeddings` as it was."""
    context, rope = config.get("max_position_embeddings"), rope_settings(config)
    if context and rope["rope_type"] == "yarn":
        return max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return context
