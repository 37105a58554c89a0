"""Loads Hugging Face weights onto the devices, creates LoRA adapters, and converts both back.

A policy is two pytrees. With LoRA, `frozen` is the base model and `trained` holds the adapters. In full
fine-tuning, `frozen` is None and `trained` is the model. In low precision, a model that earlier stages merged
adapters into has an `Unmerged` as `frozen`.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding
from levanter.adaptor import lora

from executor import UsageError
from posttrain.hf import folders, stages
from posttrain.hf.dimensions import check_shardable
from posttrain.hf.weights import Weights
from posttrain.nn.architecture import architecture
from posttrain.nn.decoder import Decoder
from posttrain.nn.devices import FSDP_AXES, is_low_precision, mesh
from posttrain.nn.unmerged import UnmergedLinear
from posttrain.settings import Lora

type PyTree = Any

_MAX_GATHER_BYTES = 2**27  # bytes; a larger stack of layers might not fit on one chip
_loaded: dict[tuple, PyTree] = {}


class Unmerged(NamedTuple):
    """A model and the adapters of its earlier stages, which a cast of merged weights would round away."""

    model: PyTree  # without them; or None if it is trained, and then the trained weights include them
    adapters: PyTree


def load(folder: Path, dtype: str, run: Path | None = None, without: Path | None = None) -> PyTree:
    """Load a fresh model, to donate if need be: `run`'s weights if given, less the adapter `without`."""
    _loaded.clear()
    blank = _blank(folders.config_folder(folder, run))
    try:
        with stages.open_without(run or folder, without) as weights:
            return _load_sharded(blank, weights.read, dtype)
    except (KeyError, ValueError) as error:
        raise UsageError(f"The weights in {run or folder} do not match config.json: {error}") from error


def load_cached(folder: Path, dtype: str) -> PyTree:
    """Load a frozen model and keep it for the worker's next step, which in a sweep needs the same one."""
    files = tuple((file, file.stat().st_ctime_ns) for file in sorted(folder.iterdir()))
    key = files, dtype
    if key not in _loaded:
        _loaded[key] = _load_frozen(folder, dtype)
    return _loaded[key]


def load_earlier_stages(folder: Path, dtype: str) -> Unmerged | None:
    """Load `frozen` for training all the weights of this model."""
    earlier = stages.merged_adapters(folder) if is_low_precision(dtype) else None
    return Unmerged(None, load_adapters(earlier, folder)) if earlier else None


def load_policy(base: Path, run: Path | None, dtype: str) -> tuple[PyTree, PyTree]:
    """Load `frozen` and `trained`. An adapter stays unmerged, as bfloat16 would round most of it away."""
    if run and folders.read_lora_config(run):
        return load_cached(base, dtype), load_adapters(run, base)
    return _load_frozen(base, dtype, run) if run else load_cached(base, dtype), None


def _load_frozen(folder: Path, dtype: str, run: Path | None = None) -> PyTree:
    earlier = (run and stages.merged_adapters(run)) or stages.merged_adapters(folder)
    if not (earlier and is_low_precision(dtype)):
        return load(folder, dtype, run)
    return Unmerged(
        load(folder, dtype, run, earlier), load_adapters(earlier, folders.config_folder(folder, run))
    )


def _blank(folder: Path) -> PyTree:
    described = architecture(folder)
    check_shardable(described.attention.Embed.size, jax.device_count())
    return eqx.filter_eval_shape(Decoder.init, described)


def load_adapters(run: Path, base: Path) -> PyTree:
    """Load the adapter in `run` for the model in `base`."""
    adapter, tensors = folders.read_lora_config(run), folders.read_adapter(run)
    blank = eqx.filter_eval_shape(init_adapters, _blank(base), adapter, np.asarray(0, np.uint32))
    try:
        adapters = _load_sharded(blank, tensors.__getitem__, "float32")
        if unexpected := tensors.keys() - to_hf_weights(adapters).shapes.keys():
            raise ValueError(f"it has no layer for {min(unexpected)}")
    except (KeyError, ValueError) as error:
        raise UsageError(f"The adapter in {run} is for another model than {base}: {error}") from error
    return adapters


@eqx.filter_jit
def init_adapters(base: PyTree, adapter: Lora, seed: jax.typing.ArrayLike) -> PyTree:
    """Initialize LoRA as PEFT does, with A uniform and B zero, so that learning rates carry over."""
    key, base = jax.random.key(seed), base.model if isinstance(base, Unmerged) else base
    alpha = adapter.alpha or adapter.rank
    config = lora.LoraConfig(list(adapter.target_modules), adapter.rank, alpha, zero_init_b=True)
    adapters = lora.filter_lora_params(lora.loraize(base, config, key))
    nodes, structure = jax.tree.flatten(adapters, is_leaf=lora.is_lora_param)

    def initialized(node: PyTree, key: jax.Array) -> PyTree:
        bound = hax.axis_size(node.lora_A.In) ** -0.5
        weight = hax.random.uniform(key, node.lora_A.weight.axes, minval=-bound, maxval=bound)
        return eqx.tree_at(lambda node: node.lora_A.weight, node, weight)

    nodes = list(map(initialized, nodes, jax.random.split(key, len(nodes))))
    return hax.shard(eqx.filter(jax.tree.unflatten(structure, nodes), eqx.is_array), FSDP_AXES)


def assemble(frozen: PyTree, trained: PyTree, dtype: str) -> PyTree:
    """Combine `frozen` and `trained` into one model, cast to the compute precision."""

    def attach(layer: PyTree, adapter: PyTree) -> PyTree:
        return lora.LoraLinear(layer, adapter.lora) if isinstance(adapter, lora.LoraLinear) else layer

    def attach_earlier(layer: PyTree, adapter: PyTree) -> PyTree:
        if not isinstance(adapter, lora.LoraLinear):
            return layer
        if frozen is None:  # Trained weights are float32, so the adapter can be taken out before the cast.
            weight = layer.weight - adapter.lora.merge().rearrange(layer.weight.axes)
            layer = eqx.tree_at(lambda layer: layer.weight, layer, weight)
        return UnmergedLinear(layer, adapter.lora)

    def is_layer(node: PyTree) -> bool:
        return isinstance(node, hax.nn.Linear | hax.NamedArray | UnmergedLinear)

    frozen, earlier = frozen if isinstance(frozen, Unmerged) else (frozen, None)
    model, adapters = (trained, None) if frozen is None else (frozen, trained)
    if earlier is not None:
        model = jax.tree.map(attach_earlier, model, earlier, is_leaf=is_layer)
    if adapters is not None:
        model = jax.tree.map(attach, model, adapters, is_leaf=is_layer)
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, model)


def to_hf_weights(trained: PyTree) -> Weights:
    """Give weights transformers' names and shapes. All hosts must read them in the same order."""
    shapes: dict[str, tuple[int, ...]] = {}
    sources: dict[str, tuple[hax.NamedArray, int]] = {}
    for path, weight in jax.tree.leaves_with_path(trained, is_leaf=hax.is_named_array):
        names = _hf_names(path, weight)
        shapes |= dict.fromkeys(names, _hf_shape(weight, owner=_at(trained, path[:-1])))
        sources |= {name: (weight, number) for number, name in enumerate(names)}
    gathered: dict[int, np.ndarray] = {}

    def read(name: str) -> np.ndarray:
        weight, number = sources[name]
        if weight.array.nbytes > _MAX_GATHER_BYTES:
            array = weight.array[number] if weight.has_axis("layer") else weight.array
            return process_allgather(array, tiled=True).reshape(shapes[name])
        if id(weight) not in gathered:
            gathered[id(weight)] = process_allgather(weight.array, tiled=True)
        return gathered[id(weight)].reshape(-1, *shapes[name])[number]

    return Weights(shapes, read)


def to_hf_tensors(tree: PyTree) -> dict[str, jax.Array]:
    """Give weights transformers' names and shapes, inside a compiled function."""
    tensors: dict[str, jax.Array] = {}
    for path, weight in jax.tree.leaves_with_path(tree, is_leaf=hax.is_named_array):
        layers = weight.array.reshape(-1, *_hf_shape(weight, owner=_at(tree, path[:-1])))
        tensors |= zip(_hf_names(path, weight), jnp.unstack(layers), strict=True)
    return tensors


def from_hf_tensors(tensors: Any, like: PyTree) -> PyTree:
    """Undo `to_hf_tensors`."""

    def stacked(path: tuple, weight: hax.NamedArray) -> hax.NamedArray:
        layers = jnp.stack([tensors[name] for name in _hf_names(path, weight)])
        return hax.named(layers.reshape(weight.array.shape), weight.axes)

    return jax.tree.map_with_path(stacked, like, is_leaf=hax.is_named_array)


def _load_sharded(like: PyTree, read: Callable[[str], np.ndarray], dtype: str) -> PyTree:
    """Load weights shard by shard, so that no host or device holds the whole model.

    Levanter's conversion stacks the layers on the devices, which takes seconds and twice the memory.
    """

    def load_weight(path: tuple, weight: hax.NamedArray) -> hax.NamedArray:
        names, shape = _hf_names(path, weight), weight.array.shape
        inner, hf_shape = shape[weight.has_axis("layer") :], _hf_shape(weight, _at(like, path[:-1]))

        sharding = NamedSharding(mesh(), hax.partitioning.pspec_for_axis(weight.axes, FSDP_AXES))
        slices = set(sharding.addressable_devices_indices_map(shape).values())
        shards: dict[Any, np.ndarray] = {at: np.empty(sharding.shard_shape(shape), dtype) for at in slices}
        for number, name in enumerate(names):
            if (tensor := read(name)).shape != hf_shape:
                raise ValueError(f"{name} is {tensor.shape}, not {hf_shape}")
            for at, shard in shards.items():
                shard[number if weight.has_axis("layer") else ...] = tensor.reshape(inner)[at[-len(inner) :]]
        return hax.named(jax.make_array_from_callback(shape, sharding, shards.__getitem__), weight.axes)

    return jax.tree.map_with_path(load_weight, like, is_leaf=hax.is_named_array)


def _hf_names(path: tuple, weight: hax.NamedArray) -> list[str]:
    """Return a weight's names in transformers: one for each layer, if it is a stack of layers."""
    name = jax.tree_util.keystr(path, simple=True, separator=".").replace(".lora.", ".")
    layers = weight.axis_size("layer") if weight.has_axis("layer") else 1
    return [name.replace(".stacked.", f".{number}.") for number in range(layers)]


def _hf_shape(weight: hax.NamedArray, owner: PyTree) -> tuple[int, ...]:
    """Return a weight's shape in transformers, where a linear layer's heads are flattened."""
    shape = weight.array.shape[weight.has_axis("layer") :]
    if not isinstance(owner, hax.nn.Linear):
        return shape
    outputs = hax.axis_size(owner.Out)
    return (outputs,) if weight is owner.bias else (outputs, hax.axis_size(owner.In))


def _at(tree: PyTree, path: tuple) -> PyTree:
    return functools.reduce(lambda node, key: getattr(node, key.name), path, tree)
