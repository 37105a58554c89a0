"""Levanter models from Hugging Face folders, their adapters, and the way back to Hugging Face's names.

A policy is a pair of trees. With LoRA, `frozen` is the base model and `trained` holds the adapters. Without,
`frozen` is None and `trained` is the model.
"""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax.state_dict import to_torch_compatible_state_dict
from levanter.adaptor import lora
from levanter.compat.hf_checkpoints import HFCheckpointConverter
from levanter.layers.attention import AttentionBackend
from transformers import AutoConfig

from executor import UsageError
from posttrain import folders
from posttrain.compute.devices import WEIGHTS
from posttrain.compute.profile import KERNEL_BLOCK
from posttrain.config import Lora

type Tree = Any

_resident: dict[tuple, Tree] = {}


def load(folder: Path, attention: str, dtype: str) -> Tree:
    """A model of the caller's own, which it may donate to a compiled function."""
    _resident.clear()
    module, name = folders.family(folder).rsplit(".", 1)
    hf_config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if hf_config.hidden_size % jax.device_count():
        raise UsageError(
            f"The model's width, {hf_config.hidden_size}, cannot be cut over {jax.device_count()} devices."
        )
    config = dataclasses.replace(
        getattr(importlib.import_module(module), name).from_hf_config(hf_config),
        # Levanter's conversion forgets these two.
        head_dim=hf_config.head_dim,
        use_bias=hf_config.attention_bias,
        attn_backend=AttentionBackend(attention),
        flash_attention_block_size=KERNEL_BLOCK,
    )
    # Built by hand, because Levanter's own constructors trust remote code and fetch other tokenizers.
    # All that it asks of a tokenizer here is its length.
    converter = HFCheckpointConverter(
        type(config), str(folder.resolve()), type(hf_config), tokenizer=range(hf_config.vocab_size)
    )
    return converter.load_pretrained(
        config.model_type, config=config, axis_mapping=WEIGHTS, dtype=jnp.dtype(dtype)
    )


def resident(folder: Path, attention: str, dtype: str) -> Tree:
    """A model that stays loaded for the worker's next step, which in a sweep wants the same one."""
    files = tuple((file, file.stat().st_ctime_ns) for file in sorted(folder.iterdir()))
    key = files, attention, dtype
    if key not in _resident:
        _resident[key] = load(folder, attention, dtype)
    return _resident[key]


@eqx.filter_jit
def new_adapters(base: Tree, adapter: Lora, seed: jax.typing.ArrayLike) -> Tree:
    """Starts as PEFT does, with A uniform and B zero, so that learning rates carry over."""
    key = jax.random.key(seed)
    config = lora.LoraConfig(r=adapter.rank, alpha=adapter.alpha or adapter.rank, zero_init_b=True)
    adapters = lora.filter_lora_params(lora.loraize(base, config, key))
    nodes, structure = jax.tree.flatten(adapters, is_leaf=lora.is_lora_param)

    def started(node: Tree, key: jax.Array) -> Tree:
        bound = hax.axis_size(node.lora_A.In) ** -0.5
        weight = hax.random.uniform(key, node.lora_A.weight.axes, minval=-bound, maxval=bound)
        return eqx.tree_at(lambda node: node.lora_A.weight, node, weight)

    nodes = list(map(started, nodes, jax.random.split(key, len(nodes))))
    return hax.shard(eqx.filter(jax.tree.unflatten(structure, nodes), eqx.is_array), WEIGHTS)


def assemble(frozen: Tree, trained: Tree, dtype: str) -> Tree:
    """The model to run, with its weights in the type that is computed in."""

    def attach(layer: Tree, adapter: Tree) -> Tree:
        return lora.LoraLinear(layer, adapter.lora) if isinstance(adapter, lora.LoraLinear) else layer

    def is_layer(node: Tree) -> bool:
        return isinstance(node, hax.nn.Linear | hax.NamedArray)

    model = trained if frozen is None else jax.tree.map(attach, frozen, trained, is_leaf=is_layer)
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, model)


def to_tensors(frozen: Tree, trained: Tree) -> folders.Tensors:
    """What was trained, on the host, under PEFT's names or transformers'."""
    return to_torch_compatible_state_dict(trained) if frozen is None else lora.lora_state_dict(trained)
