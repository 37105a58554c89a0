"""Keeps the adapters of earlier stages apart from the weights that they were merged into.

A LoRA update is often smaller than bfloat16's rounding step, so casting merged weights gives back the base
model. An export therefore also holds `all_adapters`: the adapters of all its stages, side by side as one.
Taking that out of the float32 weights leaves weights that can be cast, and an adapter to run beside them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ml_dtypes
import numpy as np

from executor import UsageError
from posttrain.hf import folders, peft
from posttrain.hf.tensor_names import standard_name
from posttrain.hf.weights import Weights, open_weights
from posttrain.settings import Lora

ALL_ADAPTERS = "all_adapters"
_MEASURED_ROWS = 128  # of each matrix


def merged_adapters(model: Path) -> Path | None:
    """Find the adapter that is merged into the weights of this model folder."""
    if (model / ALL_ADAPTERS).is_dir():
        return model / ALL_ADAPTERS
    with suppress(UsageError):  # Version 0.1.0 exported only the last stage's, beside the model.
        if model.name == "merged" and peft.read_lora_config(model.with_name("adapter")):
            return model.with_name("adapter")
    return None


@contextmanager
def open_without(folder: Path, adapters: Path | None) -> Iterator[Weights]:
    """Open a model's weights, with merged `adapters` taken out again."""
    with open_weights(folder) as weights:
        yield (
            weights._replace(read=folders.merged_reader(weights, adapters, sign=-1)) if adapters else weights
        )


def write_all_adapters(out: Path, adapters: list[Path], origin: tuple[str, str | None] | None) -> None:
    """Write one adapter whose update is the sum of these. Its rank is the sum of theirs."""
    stages = [(lora, peft.read_adapter(each)) for each in adapters if (lora := peft.read_lora_config(each))]
    # Stages may spell a name differently. The last one's spelling is kept.
    latest = {standard_name(name): (name, each) for _, tensors in stages for name, each in tensors.items()}
    shapes = {name: each.shape for name, each in latest.values() if ".lora_" in name}
    stages = [
        (lora, {latest[standard_name(n)][0]: x for n, x in tensors.items()}) for lora, tensors in stages
    ]

    def joined(name: str) -> np.ndarray:
        shape, is_b, parts = shapes[name], ".lora_B." in name, []
        for lora, tensors in stages:
            if name in tensors:
                parts.append(tensors[name] * ((lora.alpha or lora.rank) / lora.rank if is_b else 1))
            elif len(shape) == 2:  # All layers have one rank, but for the experts.
                parts.append(np.zeros((shape[0], lora.rank) if is_b else (lora.rank, shape[1]), np.float32))
        return np.concatenate(parts, axis=-1 if is_b else -2)

    out.mkdir(parents=True)
    folders.write_trained(out, Weights(shapes, joined), Lora(sum(lora.rank for lora, _ in stages)))
    if origin and all(tensors.keys() <= shapes.keys() for _, tensors in stages):
        folders.set_origin(out, *origin)


def origin_of(adapter: Path) -> tuple[str, str | None] | None:
    """Return the name and revision of the model that this adapter alone turns into the trained one."""
    config = folders.read_json(adapter / peft.ADAPTER_CONFIG)
    return (name, config.get("revision")) if (name := config.get("base_model_name_or_path")) else None


def write_and_measure(out: Path, base: Path, run: Path | None) -> float:
    """Write the merged model, and return how much of all stages' update survives a cast to bfloat16.

    That is the cast update, projected on the true one.
    """
    kept = whole = 0.0

    def measure(name: str, after: np.ndarray) -> None:
        nonlocal kept, whole
        if before.shapes.get(name) == after.shape:
            rows = slice(None, None, max(1, len(after) // _MEASURED_ROWS))
            new, old = (each[rows].astype(np.float32) for each in (after, before.read(name)))
            kept += float(((_cast(new) - _cast(old)) * (new - old)).sum(dtype=float))
            whole += float(np.square(new - old).sum(dtype=float))

    with open_without(base, merged_adapters(base)) as before:
        folders.write_merged(out, base, run, measure)
    return round(min(max(kept / whole, 0.0), 1.0), 3) if whole else 1.0


def _cast(weights: np.ndarray) -> np.ndarray:
    return weights.astype(ml_dtypes.bfloat16).astype(np.float32)
