"""Checkpoints of arrays that are cut over devices and hosts.

Each host writes one file with the pieces that it holds, and needs to see no other host's folder. Reading
takes the files of all hosts and cuts the arrays anew, so any number of hosts can resume.
"""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from posttrain.compute.models import Tree


def save(tree: Tree, folder: Path) -> None:
    pieces = {
        " ".join([name, *(str(cut.start or 0) for cut in shard.index)]): np.asarray(shard.data, order="C")
        for name, array in _by_name(tree).items()
        for shard in array.addressable_shards
        if shard.replica_id == 0
    }
    save_file(pieces, folder / f"state-{jax.process_index()}.safetensors")


def load(like: Tree, folder: Path) -> Tree:
    """The saved tree, cut as `like` is. That gives up its devices' memory, one array at a time."""
    with ExitStack() as stack:
        pieces = defaultdict(list)
        for path in folder.glob("state-*.safetensors"):
            file = stack.enter_context(safe_open(path, framework="numpy"))
            for key in file.keys():  # noqa: SIM118  (it is no dict)
                pieces[key.split()[0]].append((file, key))
        arrays = [_joined(array, pieces[name], folder) for name, array in _by_name(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), arrays)


def _joined(like: jax.Array, pieces: list[tuple], folder: Path) -> jax.Array:
    whole, filled = np.empty(like.shape, like.dtype), 0
    for file, key in pieces:
        piece = file.get_tensor(key)
        corner = map(int, key.split()[1:])
        whole[tuple(slice(at, at + size) for at, size in zip(corner, piece.shape, strict=True))] = piece
        filled += piece.size
    if filled != whole.size:
        raise OSError(f"The checkpoint in {folder} lacks part of an array.")
    sharding = like.sharding
    like.delete()
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def _by_name(tree: Tree) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
