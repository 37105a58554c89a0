"""Loads Hugging Face weights onto the devices, creates LoRA adapters, and converts both back.

A policy is two pytrees. With LoRA, `frozen` is the base model and `trained` holds the adapters. In full
fine-tuning, `frozen` is None and `trained` is the model. In low precision, a model that earlier stages merged
adapters into has an `Unmerged` as `frozen`.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from haliax.nn.normalization import LayerNormBase
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding

from executor import UsageError
from posttrain.hf import folders, peft, stages
from posttrain.hf.tensor_names import check_tied_head, standard_name, standardized
from posttrain.hf.weights import Weights
from posttrain.nn.decoder import Decoder
from posttrain.nn.devices import FSDP_AXES, is_low_precision, mesh
from posttrain.nn.experts import Experts
from posttrain.nn.lora import LoraLinear, LowRankLinear
from posttrain.nn.unmerged import UnmergedLinear
from posttrain.planning.execution_plan import check_shardable
from posttrain.settings import EXPERTS, Lora

type PyTree = Any

_MAX_GATHER_BYTES = 2**27  # bytes; a larger stack of layers might not fit on one chip
_MAX_STAGED_BYTES = 2**27  # A larger stack goes to the devices one layer at a time.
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
            weights = standardized(weights)
            check_tied_head(blank.architecture, weights)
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
    if run and peft.read_lora_config(run):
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
    described = folders.read_architecture(folder)
    check_shardable(described.hidden_size, jax.device_count())
    return eqx.filter_eval_shape(Decoder.init, described)


def load_adapters(run: Path, base: Path) -> PyTree:
    """Load the adapter in `run` for the model in `base`."""
    adapter, tensors = peft.read_lora_config(run), peft.read_adapter(run)
    tensors = {standard_name(name): tensor for name, tensor in tensors.items()}
    expert_rank = next((x.shape[1] for name, x in tensors.items() if x.ndim == 3 and "lora_A" in name), None)
    blank = eqx.filter_eval_shape(_blank_adapters, _blank(base), adapter, expert_rank)
    try:
        adapters = _load_sharded(blank, tensors.__getitem__, "float32")
        if unexpected := tensors.keys() - set(map(standard_name, to_hf_weights(adapters).shapes)):
            raise ValueError(f"it has no layer for {min(unexpected)}")
    except (KeyError, ValueError) as error:
        raise UsageError(f"The adapter in {run} is for another model than {base}: {error}") from error
    return adapters


@eqx.filter_jit
def init_adapters(base: PyTree, adapter: Lora, seed: jax.typing.ArrayLike) -> PyTree:
    """Initialize LoRA as PEFT does, with A uniform and B zero, so that learning rates carry over."""
    key, base = jax.random.key(seed), base.model if isinstance(base, Unmerged) else base
    adapters = _blank_adapters(base, base.architecture.resolve(adapter))
    nodes, structure = jax.tree.flatten(adapters, is_leaf=lambda node: isinstance(node, LowRankLinear))

    keys, factors = jax.random.split(key, len(nodes)), [node.lora_A for node in nodes]
    for size in {factor.weight.size for factor in factors}:  # Each draw is slow to compile, so few are made.
        alike = [number for number, factor in enumerate(factors) if factor.weight.size == size]
        bounds = np.array([hax.axis_size(factors[number].In) ** -0.5 for number in alike], np.float32)
        draw = jax.vmap(functools.partial(jax.random.uniform, shape=(size,)))
        for number, values in zip(
            alike, draw(keys[np.array(alike)], minval=-bounds, maxval=bounds), strict=True
        ):
            blank = factors[number].weight
            weight = hax.named(values.reshape(blank.array.shape), blank.axes)
            nodes[number] = eqx.tree_at(lambda node: node.lora_A.weight, nodes[number], weight)
    return hax.shard(jax.tree.unflatten(structure, nodes), FSDP_AXES)


def _blank_adapters(base: Decoder, adapter: Lora, expert_rank: int | None = None) -> PyTree:
    targets, scale = adapter.target_modules, (adapter.alpha or adapter.rank) / adapter.rank

    def adapter_of(path: tuple, layer: PyTree) -> LoraLinear | None:
        if isinstance(owner := _at(base, path[:-1]), Experts) and EXPERTS in targets:
            *stack, outputs, inputs = layer.axes
            rank = expert_rank or owner.spec.lora_rank(adapter.rank)
            return LoraLinear(None, LowRankLinear.blank(tuple(stack), inputs, outputs, rank, scale))
        if isinstance(layer, hax.nn.Linear) and path[-1].name in targets:
            stack = layer.weight.resolve_axis("layer")
            return LoraLinear(None, LowRankLinear.blank(stack, layer.In, layer.Out, adapter.rank, scale))
        return None

    return jax.tree.map_with_path(adapter_of, base, is_leaf=_is_layer)


def _is_layer(node: PyTree) -> bool:
    return isinstance(node, hax.nn.Linear | hax.NamedArray | UnmergedLinear)


def assemble(frozen: PyTree, trained: PyTree, dtype: str) -> PyTree:
    """Combine `frozen` and `trained` into one model, cast to the compute precision."""

    def attach(layer: PyTree, adapter: PyTree) -> PyTree:
        return LoraLinear(layer, adapter.lora) if isinstance(adapter, LoraLinear) else layer

    def attach_earlier(layer: PyTree, adapter: PyTree) -> PyTree:
        if not isinstance(adapter, LoraLinear):
            return layer
        if frozen is None:  # Trained weights are float32, so the adapter can be taken out before the cast.
            merged = layer if hax.is_named_array(layer) else layer.weight
            weight = merged - adapter.lora.merge().rearrange(merged.axes)
            layer = weight if layer is merged else eqx.tree_at(lambda layer: layer.weight, layer, weight)
        return UnmergedLinear(layer, adapter.lora)

    frozen, earlier = frozen if isinstance(frozen, Unmerged) else (frozen, None)
    model, adapters = (trained, None) if frozen is None else (frozen, trained)
    if earlier is not None:
        model = jax.tree.map(attach_earlier, model, earlier, is_leaf=_is_layer)
    if adapters is not None:
        model = jax.tree.map(attach, model, adapters, is_leaf=_is_layer)
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, model)


def to_hf_weights(trained: PyTree) -> Weights:
    """Give weights transformers' names and shapes. All hosts must read them in the same order."""
    shapes: dict[str, tuple[int, ...]] = {}
    sources: dict[str, tuple[hax.NamedArray, int]] = {}
    for path, weight in jax.tree.leaves_with_path(trained, is_leaf=hax.is_named_array):
        names = _hf_names(trained, path)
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
        tensors |= zip(_hf_names(tree, path), jnp.unstack(layers), strict=True)
    return tensors


def from_hf_tensors(tensors: Any, like: PyTree) -> PyTree:
    """Undo `to_hf_tensors`."""

    def stacked(path: tuple, weight: hax.NamedArray) -> hax.NamedArray:
        layers = jnp.stack([tensors[name] for name in _hf_names(like, path)])
        return hax.named(layers.reshape(weight.array.shape), weight.axes)

    return jax.tree.map_with_path(stacked, like, is_leaf=hax.is_named_array)


def _load_sharded(like: PyTree, read: Callable[[str], np.ndarray], dtype: str) -> PyTree:
    """Stream weights to their shards, so that no host holds more than one large tensor.

    Levanter's conversion stacks the layers on the devices, which takes seconds and twice the memory.
    """

    def load_weight(path: tuple, weight: hax.NamedArray) -> hax.NamedArray:
        names, shape = _hf_names(like, path), weight.array.shape
        hf_shape = _hf_shape(weight, _at(like, path[:-1]))
        sharding = NamedSharding(mesh(), hax.partitioning.pspec_for_axis(weight.axes, FSDP_AXES))

        def checked(name: str) -> np.ndarray:
            if (tensor := read(standard_name(name))).shape != hf_shape:
                raise ValueError(f"{name} is {tensor.shape}, not {hf_shape}")
            return tensor.astype(dtype, copy=False)

        def on_devices(names: list[str]) -> jax.Array:
            tensors = np.stack(list(map(checked, names))) if len(names) > 1 else checked(*names)
            tensors = tensors.reshape(-1, *shape[1:])
            return jax.make_array_from_callback(tensors.shape, sharding, tensors.__getitem__)

        if len(names) == 1 or weight.size * jnp.dtype(dtype).itemsize <= _MAX_STAGED_BYTES:
            return hax.named(on_devices(names), weight.axes)
        stack = jnp.zeros(shape, dtype, device=sharding)
        for number, name in enumerate(names):
            stack = _set_layer(stack, on_devices([name]), number).block_until_ready()
        return hax.named(stack, weight.axes)

    return jax.tree.map_with_path(load_weight, like, is_leaf=hax.is_named_array)


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: jax.Array, layer: jax.Array, number: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, layer, number, axis=0)


def _hf_names(model: Decoder, path: tuple) -> list[str]:
    """Return a weight's names in transformers: one for each layer, if it is a stack of layers."""
    parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
    names = [".".join(parts)]
    if "stacked" in parts:
        depth = parts.index("stacked") + 1
        inner = ".".join(part for part in parts[depth:] if part != "lora")
        names = [f"model.layers.{number}.{inner}" for number in _at(model, path[:depth]).numbers]
    return list(map(model.architecture.hf_name, names))


def _hf_shape(weight: hax.NamedArray, owner: PyTree) -> tuple[int, ...]:
    """Return a weight's shape in transformers, where heads are flattened."""
    shape = weight.array.shape[weight.has_axis("layer") :]
    if isinstance(owner, LayerNormBase):
        return (math.prod(shape),)
    if not isinstance(owner, hax.nn.Linear) or weight.has_axis("expert"):
        return shape
    outputs = hax.axis_size(owner.Out)
    return (outputs,) if weight is owner.bias else (outputs, hax.axis_size(owner.In))


def _at(tree: PyTree, path: tuple) -> PyTree:
    for key in path:
        tree = tree[key.idx] if isinstance(tree, tuple) else getattr(tree, key.name)
    return tree
