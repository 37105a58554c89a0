"""OLMo 2 and 3: a norm follows each part of a layer, and queries and keys are normalized over all heads."""

from dataclasses import replace

from posttrain.hf.architecture import Architecture
from posttrain.hf.families.common import alternate, attention, decoder, mlp
from posttrain.hf.rope import read_rope, rope_settings


def olmo2(config: dict) -> Architecture:
    config = {"rms_norm_eps": 1e-5} | config
    return decoder(config, attention(config, qk_norm="all_heads"), mlp(config), norms="after")


def olmo3(config: dict) -> Architecture:
    config = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096} | config
    full = attention(config, qk_norm="all_heads")
    # It was trained with YaRN on its full layers only, though some releases of transformers apply it to all.
    own = (config.get("rope_parameters") or {}).get("sliding_attention")
    local = {"rope_theta": rope_settings(config, "sliding_attention")["rope_theta"], "rope_parameters": own}
    local["max_position_embeddings"] = config.get("max_position_embeddings")
    sliding = replace(full, window=config["sliding_window"], rope=read_rope(local, full.head_size))
    return decoder(config, alternate(config, full, sliding, lambda n: n % 4 != 3), mlp(config), norms="after")
