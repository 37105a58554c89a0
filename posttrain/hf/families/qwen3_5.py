"""Qwen3.5 and 3.6: three layers of Gated DeltaNet, then one of gated attention.

For text, their multimodal rotary embedding is the ordinary one.
"""

from posttrain.hf.architecture import Architecture
from posttrain.hf.families.common import alternate, attention, decoder, experts, mlp
from posttrain.hf.layers import DeltaNet, Experts, Mlp
from posttrain.hf.refusals import unsupported

_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def dense(config: dict) -> Architecture:
    return _hybrid(config, mlp(config))


def moe(config: dict) -> Architecture:
    shared = mlp(config | {"intermediate_size": config["shared_expert_intermediate_size"]})
    return _hybrid(config, experts(config, shared=shared))


def _hybrid(config: dict, feed_forward: Mlp | Experts) -> Architecture:
    if feed_forward.activation != "silu":  # In transformers, it also follows the convolution.
        raise unsupported(f"Gated DeltaNet with the activation {feed_forward.activation!r} is not supported.")
    config = _DEFAULTS | config
    full = attention(config, qk_norm="each_head", gated=True)
    linear = DeltaNet(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        conv_width=config["linear_conv_kernel_dim"],
    )
    mixers = alternate(config, full, linear, lambda n: (n + 1) % config["full_attention_interval"] > 0)
    return decoder(config, mixers, feed_forward, zero_centered_norms=True)
