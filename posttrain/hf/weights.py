"""Reads and writes safetensors weights one tensor at a time, so that no host holds the whole model."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy)
import numpy as np
from safetensors import safe_open

from executor import UsageError

type Shapes = Mapping[str, tuple[int, ...]]

STATE_FILES = "state-*.safetensors"  # A trainer's state, beside the weights.
_DTYPES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 4 * 2**30


class Weights(NamedTuple):
    shapes: Shapes
    read: Callable[[str], np.ndarray]


def weight_files(folder: Path) -> list[Path]:
    index = folder / _INDEX
    names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
    files = [folder / name for name in sorted(set(names) or {"model.safetensors"})]
    for file in files:
        if file.parent != folder or not file.is_file():
            raise UsageError(f"The model has no {file.name}. Its weights must be in safetensors format.")
    return files


@contextmanager
def open_weights(folder: Path) -> Iterator[Weights]:
    """Open a model's weights. They are read, not mapped: mapped pages would count as the process's memory."""
    with ExitStack() as stack:
        places, shapes = {}, {}
        for file in weight_files(folder):
            with safe_open(file, framework="numpy"):  # which checks the file
                stream = stack.enter_context(file.open("rb"))
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                places[name] = stream, stream.tell() + entry["data_offsets"][0], entry["dtype"]
                shapes[name] = tuple(entry["shape"])

        def read(name: str) -> np.ndarray:
            stream, offset, code = places[name]
            tensor = np.empty(shapes[name], _dtype(code))
            stream.seek(offset)
            if stream.readinto(tensor.reshape(-1).view(np.uint8).data) < tensor.nbytes:
                raise OSError(f"{stream.name} was cut short while it was being read.")
            return tensor

        yield Weights(shapes, read)


def _dtype(code: str) -> np.dtype:
    named = {each: name for name, each in _DTYPES.items()}
    return np.dtype(named.get(code) or f"<{code[0].lower()}{int(code[1:]) // 8}")


def write_weights(out: Path, shapes: Shapes, read: Callable[[str], np.ndarray]) -> None:
    """Write weights in float32, split over several files if they are large."""
    shards: dict[int, dict[str, tuple[int, ...]]] = {}
    total = 0
    for name, shape in sorted(shapes.items()):
        shards.setdefault(total // _SHARD_BYTES, {})[name] = shape
        total += 4 * math.prod(shape)
    if len(shards) == 1:
        _write_file(out / "model.safetensors", shards[0], read)
        return
    files = {f"model-{number:05}.safetensors": shard for number, shard in enumerate(shards.values(), 1)}
    for file, shard in files.items():
        _write_file(out / file, shard, read)
    file_of = {name: file for file, shard in files.items() for name in shard}
    index = {"metadata": {"total_size": total}, "weight_map": file_of}
    (out / _INDEX).write_text(json.dumps(index, indent=2))


def _write_file(file: Path, shapes: Shapes, read: Callable[[str], np.ndarray]) -> None:
    write_safetensors(file, {name: (shape, np.dtype("<f4")) for name, shape in shapes.items()}, read)


def write_safetensors(
    file: Path, layout: Mapping[str, tuple[tuple[int, ...], np.dtype]], read: Callable[[str], np.ndarray]
) -> None:
    """Stream one file. The library's own writer needs all tensors at once, copies them, and holds the GIL."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, dtype) in layout.items():
        start, end = end, end + dtype.itemsize * math.prod(shape)
        code = _DTYPES.get(dtype.name) or f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for name, (_, dtype) in layout.items():
            stream.write(np.ascontiguousarray(read(name), dtype).reshape(-1).view(np.uint8).data)
