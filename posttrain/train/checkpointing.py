"""Saves and loads sharded checkpoints.

Each host writes its own shards in pieces, with an index, so hosts need no shared folder and no disk need hold
them all. Loading reads only the pieces that overlap this host's shards, so any number of hosts can resume.
A key is a pytree path and the offsets of its block: renaming a field of `TrainState` or of the model breaks
old checkpoints. Version 0.1.0 wrote one piece for each host, and no index.
"""

import contextlib
import fnmatch
import functools
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import psutil
from safetensors import safe_open

from executor import Checkpoint, Context
from posttrain.hf.weights import STATE_FILES, write_safetensors
from posttrain.nn.models import PyTree

type Box = tuple[tuple[int, int], ...]  # A block's start and end on each axis.
type Block = tuple[jax.Array, slice | None]  # A shard, and which of its rows.

_INDEXES = "state-*.json"
_PIECE_BYTES = 2**28
_PIECES_AT_ONCE = 8


class Mismatch(OSError):
    """The checkpoint has no array of a name and shape that is asked for."""


def exists(folder: Path) -> bool:
    return any(folder.glob(STATE_FILES))


def save(ctx: Context, tree: PyTree, folder: Path) -> None:
    """Write this host's shards. If its memory can hold a copy, that is written while training goes on."""
    host, pieces = jax.process_index(), list(_pieces(tree))
    size = sum(math.prod(_shape(block)) * block[0].itemsize for each in pieces for block in each.values())
    is_behind = _has_room_for_a_copy(size)
    index, writes = {}, []
    for number, blocks in enumerate(pieces):
        name = f"state-{host}-{number:05}.safetensors"
        index[name] = {key: _shape(block) for key, block in blocks.items()}
        writes.append(ctx.write_in_background(folder / name, _writer(blocks, is_behind)))
    (folder / f"state-{host}.json").write_text(json.dumps(index))
    for write in () if is_behind else writes:  # The next update overwrites the arrays.
        write.result()


def _has_room_for_a_copy(size: int) -> bool:
    # On a CPU, the execution plan has given the host's memory to training.
    return jax.default_backend() != "cpu" and size < _free_host_memory() / 2


def _free_host_memory() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, IndexError):  # A container or a Slurm job may have less.
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        for group in (Path("/sys/fs/cgroup", each) for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):
                free = min(free, int((group / "memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def _pieces(tree: PyTree) -> Iterator[dict[str, Block]]:
    """Cut this host's shards along their first axis, and group the blocks into files."""
    piece: dict[str, Block] = {}
    size = 0
    for name, array in _by_name(tree).items():
        for shard in (each for each in array.addressable_shards if each.replica_id == 0):
            data, starts = shard.data, [axis.start or 0 for axis in shard.index]
            length = len(data) if data.ndim else 1
            row_bytes = max(1, data.nbytes // max(1, length))
            for first in range(0, max(1, length), step := max(1, _PIECE_BYTES // row_bytes)):
                if piece and size + row_bytes * min(step, length - first) > _PIECE_BYTES:
                    yield piece
                    piece, size = {}, 0
                key = " ".join(map(str, [name, *(at + first for at in starts[:1]), *starts[1:]]))
                piece[key] = data, slice(first, min(first + step, length)) if data.ndim else None
                size += row_bytes * min(step, length - first)
    if piece:
        yield piece


def _shape(block: Block) -> tuple[int, ...]:
    data, rows = block
    return (rows.stop - rows.start, *data.shape[1:]) if rows else ()


def _writer(blocks: dict[str, Block], copy_now: bool) -> functools.partial[None]:
    layout = {key: (_shape(block), np.dtype(block[0].dtype)) for key, block in blocks.items()}

    is_in_host_memory = jax.default_backend() == "cpu"

    def read(key: str) -> np.ndarray:
        data, rows = blocks[key]
        # JAX keeps the host's copy of a shard, so where memory is short only the block leaves the device.
        return (
            np.asarray(data)[rows or ...] if copy_now or is_in_host_memory else np.asarray(data[rows or ...])
        )

    if not copy_now:
        return functools.partial(write_safetensors, layout=layout, read=read)
    for data, _ in blocks.values():
        data.copy_to_host_async()
    copies = {key: read(key).copy() if is_in_host_memory else read(key) for key in blocks}
    return functools.partial(write_safetensors, layout=layout, read=copies.pop)


@contextlib.contextmanager
def metadata(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield a folder with a checkpoint's small files."""
    with checkpoint.open([name for name in checkpoint.names if not name.endswith(".safetensors")]) as folder:
        yield folder


def load(like: PyTree, checkpoint: Checkpoint) -> PyTree:
    """Load a pytree sharded as `like` is. `like` is freed, one array at a time, to make room."""
    arrays = {name: _Array(name, array) for name, array in _by_name(like).items()}
    names = [name for name in checkpoint.names if "/" not in name]
    with checkpoint.open(indexes := fnmatch.filter(names, _INDEXES)) as folder:
        index = {
            name: keys for it in indexes for name, keys in json.loads((folder / it).read_bytes()).items()
        }

    def is_wanted(key: str, shape: list[int]) -> bool:
        return (array := arrays.get(key.split()[0])) is not None and bool(array.overlaps(key, shape))

    pieces = fnmatch.filter(names, STATE_FILES)
    wanted = [it for it in pieces if it not in index or any(itertools.starmap(is_wanted, index[it].items()))]
    # All hosts' first pieces come first, so that few arrays are incomplete at once.
    for batch in itertools.batched(sorted(wanted, key=lambda it: it.rpartition("-")[2]), _PIECES_AT_ONCE):
        with checkpoint.open(batch) as folder:
            for name in batch:
                with safe_open(folder / name, framework="numpy") as file:
                    for key in file.keys():  # noqa: SIM118  (not a dict)
                        if is_wanted(key, file.get_slice(key).get_shape()):
                            arrays[key.split()[0]].fill(key, file.get_tensor(key))
    leaves, structure = jax.tree.flatten(like)
    loaded = [
        jax.random.wrap_key_data(array.result(), impl=jax.random.key_impl(leaf))
        if _is_key(leaf)
        else array.result()
        for leaf, array in zip(leaves, arrays.values(), strict=True)
    ]
    return jax.tree.unflatten(structure, loaded)


class _Array:
    """Gathers this host's shards of one array, and puts them on its devices as soon as they are whole."""

    def __init__(self, name: str, like: jax.Array) -> None:
        self._name, self._like = name, like
        self._boxes = set(map(self._box, like.sharding.addressable_devices_indices_map(like.shape).values()))
        self._missing = sum(math.prod(_lengths(box)) for box in self._boxes)
        self._shards: dict[Box, np.ndarray] = {}

    def overlaps(self, key: str, shape: list[int]) -> list[tuple[Box, Box, Box]]:
        """List each shard that a block overlaps, with the block and what they have in common."""
        starts = list(map(int, key.split()[1:]))
        if len(shape) != self._like.ndim or np.any(np.add(starts, shape) > self._like.shape):
            raise Mismatch(f"The checkpoint has another shape for {self._name}.")
        block = tuple((at, at + length) for at, length in zip(starts, shape, strict=True))
        common = {
            box: tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(box, block, strict=True))
            for box in self._boxes
        }
        return [(box, block, both) for box, both in common.items() if all(n > 0 for n in _lengths(both))]

    def fill(self, key: str, values: np.ndarray) -> None:
        for box, block, both in self.overlaps(key, list(values.shape)):
            if box not in self._shards:
                self._shards[box] = np.empty(_lengths(box), self._like.dtype)
            self._shards[box][_within(box, both)] = values[_within(block, both)]
            self._missing -= math.prod(_lengths(both))
        if self._missing == 0:
            shape, sharding, shards, self._shards = self._like.shape, self._like.sharding, self._shards, {}
            self._like.delete()
            self._like = jax.make_array_from_callback(shape, sharding, lambda at: shards[self._box(at)])

    def result(self) -> jax.Array:
        if self._missing:
            raise Mismatch(f"The checkpoint is missing a shard of {self._name}.")
        return self._like

    def _box(self, index: tuple[slice, ...] | None) -> Box:
        return tuple(axis.indices(n)[:2] for axis, n in zip(index or (), self._like.shape, strict=True))


def _lengths(box: Box) -> list[int]:
    return [end - start for start, end in box]


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(start - at, end - at) for (at, _), (start, end) in zip(outer, inner, strict=True))


def _by_name(tree: PyTree) -> dict[str, jax.Array]:
    """Name each array. A PRNG key, which some optimizers keep, is given as its integers."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        # A space ends the name in a file's key, and a user's label for a group of weights may have one.
        name = "%20".join(jax.tree_util.keystr(path, simple=True, separator=".").split())
        named[name] = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    return named


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
