"""Gemma. From Gemma 2 on, each part of a layer is normalized on both sides, and windows alternate."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from posttrain.hf.architecture import Architecture
from posttrain.hf.families.common import alternate, attention, decoder, mlp
from posttrain.hf.layers import Attention
from posttrain.hf.rope import read_rope

_GEMMA: dict = {"head_dim": 256, "tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"}
_LATER: dict = _GEMMA | {
    "hidden_activation": "gelu_pytorch_tanh",
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2: dict = _LATER | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3: dict = _LATER | {  # A multimodal checkpoint leaves out even its sizes, where they are these.
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}


def gemma(config: dict) -> Architecture:
    config = _GEMMA | config
    activation = "gelu_pytorch_tanh" if misnames_gelu(config) else config["hidden_act"]
    return _decoder(config, attention(config), activation)


def misnames_gelu(config: dict) -> bool:
    """Whether this is a Gemma 1 that says "gelu". It was trained with the tanh approximation, not that."""
    return (config.get("model_type"), config.get("hidden_act")) == ("gemma", "gelu")


def gemma2(config: dict) -> Architecture:
    config = _GEMMA2 | config
    full = attention(config, scale=_scale(config), soft_cap=config["attn_logit_softcapping"])
    mixers = alternate(config, full, replace(full, window=config["sliding_window"]), lambda n: n % 2 == 0)
    return _later_decoder(config, mixers)


def gemma3(config: dict) -> Architecture:
    config = _GEMMA3 | config
    full = attention(config, scale=_scale(config), qk_norm="each_head")
    local = config | {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}
    rope = read_rope(local, full.head_size, "sliding_attention")
    sliding = replace(full, window=config["sliding_window"], rope=rope)
    mixers = alternate(config, full, sliding, lambda n: (n + 1) % config["sliding_window_pattern"] > 0)
    return _later_decoder(config, mixers)


def _scale(config: dict) -> float:
    return config["query_pre_attn_scalar"] ** -0.5


def _later_decoder(config: dict, mixers: Iterable[Attention]) -> Architecture:
    cap = config.get("final_logit_softcapping")
    return _decoder(config, mixers, config["hidden_activation"], norms="both", logit_soft_cap=cap)


def _decoder(
    config: dict, mixers: Attention | Iterable[Attention], activation: str, **more: Any
) -> Architecture:
    feed_forward, scale = mlp(config, activation=activation), config["hidden_size"] ** 0.5
    return decoder(config, mixers, feed_forward, zero_centered_norms=True, embedding_scale=scale, **more)
