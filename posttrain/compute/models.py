"""Models from Hugging Face folders, their adapters, and the way back to Hugging Face's names.

A policy is a pair of trees. With LoRA, `frozen` is the base model and `trained` holds the adapters. Without,
`frozen` is None and `trained` is the model.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import numpy as np
from haliax.state_dict import from_torch_compatible_state_dict, to_torch_compatible_state_dict
from jax.sharding import NamedSharding, PartitionSpec
from levanter.adaptor import lora

from executor import UsageError
from posttrain import folders
from posttrain.compute.architecture import Architecture, architecture
from posttrain.compute.decoder import Decoder
from posttrain.compute.devices import WEIGHTS, mesh
from posttrain.settings import Lora

type Tree = Any

_resident: dict[tuple, Tree] = {}


def load(folder: Path, attention: str, dtype: str, run: Path | None = None) -> Tree:
    """A model of the caller's own, which it may donate to a compiled function. `run` has other weights."""
    _resident.clear()
    described = architecture(folders.config_folder(folder, run), attention)
    if (width := described.attention.Embed.size) % jax.device_count():
        raise UsageError(f"The model's width, {width}, cannot be cut over {jax.device_count()} devices.")
    try:
        return _decoder_of(described, _on_devices(folders.read_weights(run or folder, dtype)))
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"The weights in {run or folder} do not fit the model's config.json: {error}"
        ) from error


def resident(folder: Path, attention: str, dtype: str) -> Tree:
    """A model that stays loaded for the worker's next step, which in a sweep wants the same one."""
    files = tuple((file, file.stat().st_ctime_ns) for file in sorted(folder.iterdir()))
    key = files, attention, dtype
    if key not in _resident:
        _resident[key] = load(folder, attention, dtype)
    return _resident[key]


def policy(base: Path, run: Path | None, attention: str, dtype: str) -> tuple[Tree, Tree]:
    """An adapter is not merged, as bfloat16 would round most of it away."""
    if run and not folders.adapter_in(run):
        return None, load(base, attention, dtype, run)
    model = resident(base, attention, dtype)
    if not (run and (adapter := folders.adapter_in(run))):
        return None, model
    blank, tensors = new_adapters(model, adapter, np.asarray(0, np.uint32)), folders.read_adapter(run)
    try:
        adapters = jax.tree.map_with_path(lambda path, like: _taken(tensors, path, like), blank)
        if tensors:
            raise ValueError(f"it has no layer for {min(tensors)}")
    except (KeyError, ValueError) as error:
        raise UsageError(f"The adapter in {run} is for another model than {base}: {error}") from error
    return model, adapters


@eqx.filter_jit
def new_adapters(base: Tree, adapter: Lora, seed: jax.typing.ArrayLike) -> Tree:
    """Starts as PEFT does, with A uniform and B zero, so that learning rates carry over."""
    key = jax.random.key(seed)
    alpha = adapter.alpha or adapter.rank
    config = lora.LoraConfig(list(adapter.target_modules), adapter.rank, alpha, zero_init_b=True)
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


def _on_devices(tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, jax.Array]:
    """One at a time, and cut where it can be, so that no host or device need hold a whole model."""

    def placed(tensor: np.ndarray) -> jax.Array:
        cut = (
            PartitionSpec("data")
            if tensor.ndim and len(tensor) % jax.device_count() == 0
            else PartitionSpec()
        )
        return jax.make_array_from_callback(tensor.shape, NamedSharding(mesh(), cut), tensor.__getitem__)

    return {name: placed(tensor) for name, tensor in tensors}


@eqx.filter_jit
def _decoder_of(described: Architecture, tensors: dict[str, jax.Array]) -> Tree:
    return hax.shard(
        from_torch_compatible_state_dict(eqx.filter_eval_shape(Decoder.init, described), tensors), WEIGHTS
    )


def _taken(tensors: folders.Tensors, path: tuple, like: jax.Array) -> jax.Array:
    """Removes one side of one adapter from PEFT's tensors, for all layers."""
    *_, part, projection, _, side, _, _ = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    layers = [tensors.pop(f"model.layers.{n}.{part}.{projection}.{side}.weight") for n in range(len(like))]
    whole = np.stack(layers).reshape(like.shape)
    return jax.make_array_from_callback(like.shape, like.sharding, whole.__getitem__)
