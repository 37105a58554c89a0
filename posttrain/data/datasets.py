"""Turns what users give as `train_data` and its like into artifacts, when the graph is built."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from executor import Artifact, Source, UsageError
from posttrain.settings import check

BUILT_IN = "builtin"  # in place of a location, the small text suite that comes with Stepwell

type TrainingData = Artifact | list[Artifact] | list[tuple[Artifact, float]]


def data_artifact(key: str, data: Any) -> Artifact:
    if isinstance(data, Artifact):
        return data
    if not (isinstance(data, str | os.PathLike) and os.fspath(data)):
        raise _wrong_type(key, data, "a file, folder, glob or upstream step")
    return Source(Path(__file__).with_name("general_text.jsonl") if data == BUILT_IN else data)


def named_data(key: str, sets: Mapping[str, Any] | None) -> dict[str, Artifact]:
    return {name: data_artifact(key, data) for name, data in (sets or {}).items()}


def training_data(given: Any) -> TrainingData:
    """Normalize `train_data`, so that two spellings of one dataset or mix hash alike."""
    if given is None or (isinstance(given, list | tuple | Mapping) and not given):
        raise UsageError("train_data is not set. Give a file, folder or glob of examples.")
    if isinstance(given, list | tuple):
        listed = [data_artifact("Each item of train_data", data) for data in given]
        return listed if len(listed) > 1 else listed[0]
    if not isinstance(given, Mapping):
        return data_artifact("train_data", given)
    for data, weight in given.items():
        is_weight = isinstance(weight, int | float) and 0 <= weight < math.inf
        check(is_weight, f"The weight of {data!r} in train_data", weight, "a number, 0 or more")
    check((total := math.fsum(given.values())) > 0, "The sum of train_data's weights", total, "above 0")
    mix = [
        (data_artifact("Each key of train_data", data), weight) for data, weight in given.items() if weight
    ]
    mix = [(data, float(f"{weight / total:.12g}")) for data, weight in sorted(mix, key=lambda part: -part[1])]
    return mix if len(mix) > 1 else mix[0][0]


def datasets_and_weights(train: TrainingData) -> tuple[list[Artifact], list[float]]:
    """Take apart the `train` argument of `tokenize`. Only a mix has weights."""
    parts: list[Any] = train if isinstance(train, list) and train else [train]
    is_mix = all(isinstance(part, tuple) and len(part) == 2 for part in parts)
    datasets, weights = map(list, zip(*parts, strict=True)) if is_mix else (parts, [])
    if not all(isinstance(data, Artifact) for data in datasets):
        raise _wrong_type("train", train, "a Source, a step, a list of those, or a list of (data, weight)")
    check(all(isinstance(x, float) and 0 < x < math.inf for x in weights), "Weights", weights, "above 0")
    return datasets, weights


def _wrong_type(key: str, given: Any, expected: str) -> UsageError:
    shown = repr(given) if isinstance(given, str | int | float) else f"a {type(given).__name__}"
    is_rows = isinstance(given, Mapping) or hasattr(given, "to_parquet")
    advice = " Save the rows to a file, or write them in a step." if is_rows else ""
    return UsageError(f"{key} must be {expected}, not {shown}.{advice}")
