"""Qwen2 and 2.5, with biased queries, keys and values; and Qwen3, which normalizes each head instead."""

from dataclasses import replace

from posttrain.hf.architecture import Architecture
from posttrain.hf.families.common import alternate, attention, decoder, experts, mlp
from posttrain.hf.layers import Attention


def qwen2(config: dict) -> Architecture:
    full = attention(config, bias=True, output_bias=False)
    return decoder(config, _upper_layers_slide(config, full), mlp(config))


def qwen3(config: dict) -> Architecture:
    config = {"head_dim": 128} | config
    return decoder(config, _upper_layers_slide(config, attention(config, qk_norm="each_head")), mlp(config))


def qwen3_moe(config: dict) -> Architecture:
    mixture = experts(config, renormalized=bool(config.get("norm_topk_prob")))
    dense, step = config.get("mlp_only_layers") or [], config.get("decoder_sparse_step", 1)
    mlps = [
        mlp(config) if n in dense or (n + 1) % step else mixture for n in range(config["num_hidden_layers"])
    ]
    return decoder(config, attention(config, qk_norm="each_head", window=_window(config)), mlps)


def _upper_layers_slide(config: dict, full: Attention) -> list[Attention]:
    first = config.get("max_window_layers", 28)
    return alternate(config, full, replace(full, window=_window(config)), lambda number: number >= first)


def _window(config: dict) -> int | None:
    return config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
