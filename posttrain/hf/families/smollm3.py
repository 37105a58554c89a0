"""SmolLM3: a Llama in which every fourth layer has no rotary embedding."""

from dataclasses import replace

from posttrain.hf.architecture import Architecture
from posttrain.hf.families.common import alternate, attention, decoder, mlp

_DEFAULTS = {
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}


def smollm3(config: dict) -> Architecture:
    config = _DEFAULTS | config
    numbers = range(1, config["num_hidden_layers"] + 1)
    # Despite its name, this list has a 1 for each layer that does rotate.
    rotates = config.get("no_rope_layers") or [n % config["no_rope_layer_interval"] for n in numbers]
    full = attention(config)
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    mixers = alternate(config, full, replace(full, window=window), lambda number: not rotates[number])
    mixers = [each if rotates[number] else replace(each, rope=None) for number, each in enumerate(mixers)]
    return decoder(config, mixers, mlp(config, bias=bool(config.get("mlp_bias"))))
