"""Phi-3, 3.5, 4 and 4-mini: a Llama with fused projections, and often LongRoPE."""

from posttrain.hf.architecture import Architecture
from posttrain.hf.families.common import attention, decoder, mlp
from posttrain.hf.rope import rope_settings


def phi3(config: dict) -> Architecture:
    config = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096} | config
    if (rope := rope_settings(config))["rope_type"] in ("su", "yarn"):  # its first names for LongRoPE
        config |= {"rope_scaling": rope | {"rope_type": "longrope"}}
    mixer = attention(config, fused=True, window=config.get("sliding_window"), bias=False, output_bias=False)
    return decoder(config, mixer, mlp(config, fused=True))
