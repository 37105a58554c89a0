"""Mistral, a Llama with a sliding window, and Mixtral, its mixture of experts."""

from dataclasses import replace

from posttrain.hf.architecture import Architecture
from posttrain.hf.families.common import alternate, attention, decoder, experts, mlp


def mistral(config: dict) -> Architecture:
    config = {"num_key_value_heads": 8, "sliding_window": 4096} | config | {"attention_bias": False}
    full = attention(config)
    mixers = alternate(config, full, replace(full, window=config["sliding_window"]), lambda number: True)
    return decoder(config, mixers, mlp(config))


def mixtral(config: dict) -> Architecture:
    config = {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5} | config
    mixer = attention(config, window=config.get("sliding_window"), bias=False, output_bias=False)
    return decoder(config, mixer, experts(config))
