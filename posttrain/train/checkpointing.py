"""Saves and loads sharded checkpoints.

Each host writes one file with its own shards, so hosts need no shared folder. Loading reads the files of all
hosts and reshards, so any number of hosts can resume. Keys are pytree paths: renaming a field of `TrainState`
or of the model breaks old checkpoints.
"""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from posttrain.nn.models import PyTree

_FILES = "state-*.safetensors"


class Mismatch(OSError):
    """The checkpoint has no array of a name and shape that is asked for."""


def exists(folder: Path) -> bool:
    return any(folder.glob(_FILES))


def save(tree: PyTree, folder: Path) -> None:
    shards = {
        " ".join([name, *(str(axis.start or 0) for axis in shard.index)]): np.asarray(shard.data, order="C")
        for name, array in _by_name(tree).items()
        for shard in array.addressable_shards
        if shard.replica_id == 0
    }
    save_file(shards, folder / f"state-{jax.process_index()}.safetensors")


def load(like: PyTree, folder: Path) -> PyTree:
    """Load a pytree sharded as `like` is. `like` is freed, one array at a time, to make room."""
    with ExitStack() as stack:
        shards = defaultdict(list)
        for path in folder.glob(_FILES):
            file = stack.enter_context(safe_open(path, framework="numpy"))
            for key in file.keys():  # noqa: SIM118  (not a dict)
                shards[key.split()[0]].append((file, key))
        arrays = [_reshard(array, shards[name], folder) for name, array in _by_name(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), arrays)


def _reshard(like: jax.Array, shards: list[tuple], folder: Path) -> jax.Array:
    whole, filled = np.empty(like.shape, like.dtype), 0
    for file, key in shards:
        piece = file.get_tensor(key)
        offsets = list(map(int, key.split()[1:]))
        if piece.ndim != like.ndim or np.any(np.add(offsets, piece.shape) > like.shape):
            raise Mismatch(f"The checkpoint in {folder} has another shape for {key}.")
        whole[tuple(slice(at, at + size) for at, size in zip(offsets, piece.shape, strict=True))] = piece
        filled += piece.size
    if filled != whole.size:
        raise Mismatch(f"The checkpoint in {folder} is missing a shard.")
    sharding = like.sharding
    like.delete()
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def _by_name(tree: PyTree) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
