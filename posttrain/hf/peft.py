"""Reads and writes LoRA adapters in PEFT's format.

In memory, a layer's factors are `LAYER.lora_A.weight`, [rank, inputs], and `LAYER.lora_B.weight`, [outputs,
rank]. Those of routed experts have a leading axis of experts, and a rank of their own. PEFT flattens that
axis into the rank, and nests the two layers' names.
"""

import json
import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from executor import UsageError
from posttrain.hf.weights import Weights
from posttrain.settings import EXPERTS, Lora

type Tensors = dict[str, np.ndarray]

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "layers_to_transform")
_EXPERT_LAYERS = {"experts.gate_up_proj": "experts.base_layer", "experts.down_proj": "experts"}  # in PEFT
_ANY_EXPERT_LAYER = "experts.(gate_up_proj|down_proj)"


def read_lora_config(folder: Path) -> Lora | None:
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    variants = [name for name in _VARIANTS if config.get(name)]
    if _scales_experts_alike(config):
        variants = [name for name in variants if not name.endswith("_pattern")]
    if config.get("peft_type") != "LORA" or variants or not (folder / ADAPTER_WEIGHTS).exists():
        raise UsageError(
            f"The adapter in {folder} is not plain LoRA in safetensors format "
            f"({', '.join(variants) or config.get('peft_type')}). Merge it with PEFT, and use that model."
        )
    with safe_open(folder / ADAPTER_WEIGHTS, framework="numpy") as tensors:
        targets = _targets(tensors.keys())
    alpha = config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
    return Lora(config["r"], alpha, target_modules=tuple(targets))


def read_adapter(folder: Path) -> Tensors:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    rank = (config.get("rank_pattern") or {}).get(_ANY_EXPERT_LAYER, config["r"])
    factors = {}
    for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items():
        name, tensor = name.removeprefix(_PREFIX), tensor.astype(np.float32)
        for ours, theirs in _EXPERT_LAYERS.items():
            if name.endswith(f".{theirs}.lora_A.weight"):
                tensor = tensor.reshape(-1, rank, tensor.shape[1])
            elif name.endswith(f".{theirs}.lora_B.weight"):
                tensor = tensor.reshape(len(tensor), rank, -1).transpose(2, 0, 1)
            name = name.replace(f".{theirs}.lora_", f".{ours}.lora_")
        factors[name] = tensor
    return factors


def write_adapter(out: Path, factors: Weights, adapter: Lora) -> None:
    """Save an adapter. Each tensor is read once, in order of name."""
    tensors, alpha, expert_rank = {}, adapter.alpha or adapter.rank, None
    for name in sorted(factors.shapes):
        if (tensor := factors.read(name)).ndim == 3 and ".lora_A." in name:
            tensor, expert_rank = tensor.reshape(-1, tensor.shape[2]), tensor.shape[1]
        elif tensor.ndim == 3:
            tensor = tensor.transpose(1, 2, 0).reshape(tensor.shape[1], -1)
        for ours, theirs in _EXPERT_LAYERS.items():
            name = name.replace(f".{ours}.", f".{theirs}.")
        # safetensors writes an array's raw buffer, so a transposed view would come back scrambled.
        tensors[_PREFIX + name] = np.ascontiguousarray(tensor)
    save_file(tensors, out / ADAPTER_WEIGHTS, metadata={"format": "pt"})

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": adapter.rank,
        "lora_alpha": alpha,
        "lora_dropout": adapter.dropout,
        "bias": "none",
        "inference_mode": True,
        "target_modules": _target_modules(tensors),
    }
    if expert_rank:
        config |= {
            "target_parameters": list(_EXPERT_LAYERS),
            "rank_pattern": {_ANY_EXPERT_LAYER: expert_rank},
            "alpha_pattern": {_ANY_EXPERT_LAYER: alpha * expert_rank / adapter.rank},
            "lora_dropout": 0.0,  # PEFT refuses to load any other.
        }
    (out / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _scales_experts_alike(config: dict) -> bool:
    """Whether only the experts have a rank of their own, and alpha / rank is the same for them."""
    ranks, alphas = (config.get(name) or {} for name in ("rank_pattern", "alpha_pattern"))
    if config.get("use_rslora") or not ranks.keys() == alphas.keys() == {_ANY_EXPERT_LAYER}:
        return False
    return math.isclose(
        alphas[_ANY_EXPERT_LAYER] / ranks[_ANY_EXPERT_LAYER], config["lora_alpha"] / config["r"]
    )


def _targets(names: Collection[str]) -> list[str]:
    return sorted({EXPERTS if ".experts." in name else name.split(".")[-3] for name in names})


def _target_modules(names: Collection[str]) -> list[str] | str:
    """A vision tower may have projections of the same names, so there a pattern picks the text model's."""
    targets = [name for name in _targets(names) if name != EXPERTS]
    if targets and any(".language_model." in name for name in names):
        return rf".*language_model\..*\.({'|'.join(targets)})"
    return targets
