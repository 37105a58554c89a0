"""Checks and normalizes the arguments that several steps share."""

from collections.abc import Sequence
from pathlib import Path

from executor import Artifact


def checked_model(model: Artifact, caches: Sequence[Artifact]) -> Path:
    from posttrain.data.token_cache import read_metadata
    from posttrain.hf import folders

    folder = folders.model_folder(model.path)
    for cache in caches:
        folders.check_model(folder, read_metadata(cache.path))
    return folder


def as_list(artifacts: Artifact | Sequence[Artifact] | None) -> list[Artifact]:
    return [each for each in (artifacts if isinstance(artifacts, Sequence) else [artifacts]) if each]
