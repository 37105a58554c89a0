"""Reads the architecture of a decoder from its Hugging Face config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haliax import Axis
from levanter.layers.attention import AttentionConfig
from levanter.layers.normalization import LayerNormConfigBase, RmsNormConfig
from levanter.layers.rotary import RotaryEmbeddingsConfig
from levanter.models.gemma import GemmaNormConfig
from transformers import AutoConfig

from posttrain.hf import folders
from posttrain.hf.dimensions import ModelDims
from posttrain.hf.families import ACTIVATIONS, check_family


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    intermediate_size: int
    mlp_bias: bool
    activation: str
    attention: AttentionConfig
    norm: LayerNormConfigBase
    post_norms: bool  # whether the outputs of attention and the MLP are normalized too
    tied: bool
    embedding_scale: float
    logit_soft_cap: float | None
    windowed: tuple[bool, ...]  # for each layer
    window: int | None
    sliding_rope: RotaryEmbeddingsConfig


def read_dimensions(folder: Path) -> ModelDims:
    """Read a model's dimensions, with transformers' defaults for what config.json leaves out."""
    return ModelDims.from_config(_hf_config(folder).to_dict())


def architecture(folder: Path) -> Architecture:
    hf = _hf_config(folder)
    family = hf.model_type
    gemma, later_gemma = family.startswith("gemma"), family in ("gemma2", "gemma3_text")
    norm = (GemmaNormConfig if gemma else RmsNormConfig)(eps=hf.rms_norm_eps)
    biased = family not in ("mistral", "ministral", "qwen2") and hf.attention_bias
    return Architecture(
        vocab_size=hf.vocab_size,
        intermediate_size=hf.intermediate_size,
        mlp_bias=family == "llama" and hf.mlp_bias,
        activation=ACTIVATIONS[hf.hidden_activation if later_gemma else hf.hidden_act],
        attention=AttentionConfig(
            Embed=Axis("embed", hf.hidden_size),
            num_heads=hf.num_attention_heads,
            num_kv_heads=hf.num_key_value_heads,
            head_dim=getattr(hf, "head_dim", None),
            use_bias=biased or family == "qwen2",
            use_output_bias=biased,
            rope=_rope(hf, "full_attention"),
            scaling_factor=hf.query_pre_attn_scalar**-0.5 if later_gemma else None,
            logits_soft_cap=hf.attn_logit_softcapping if family == "gemma2" else None,
            qk_norm=norm if family in ("qwen3", "gemma3_text") else None,
        ),
        norm=norm,
        post_norms=later_gemma,
        tied=hf.tie_word_embeddings,
        embedding_scale=hf.hidden_size**0.5 if gemma else 1.0,
        logit_soft_cap=hf.final_logit_softcapping if later_gemma else None,
        windowed=_windowed(hf),
        window=getattr(hf, "sliding_window", None),
        sliding_rope=_rope(hf, "sliding_attention"),
    )


def _hf_config(folder: Path) -> Any:
    check_family(folders.read_json(folder / "config.json"))
    return AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _windowed(hf: Any) -> tuple[bool, ...]:
    if hf.model_type in ("llama", "gemma") or not hf.sliding_window:
        return (False,) * hf.num_hidden_layers
    kinds = getattr(hf, "layer_types", None) or ["sliding_attention"] * hf.num_hidden_layers
    return tuple(kind == "sliding_attention" for kind in kinds)


def _rope(hf: Any, layer_type: str) -> RotaryEmbeddingsConfig:
    settings = hf.rope_parameters
    if "rope_theta" not in settings:  # Gemma 3 has RoPE settings for each type of layer
        settings = settings.get(layer_type) or next(iter(settings.values()))
    scaled = settings.get("rope_type", "default") != "default"
    return RotaryEmbeddingsConfig.from_hf_config(float(settings["rope_theta"]), settings if scaled else None)
