"""What the artifacts that a running step was given amount to."""

import re
from collections.abc import Sequence
from pathlib import Path

from executor import Artifact, Source, UsageError

# What lies beside the data in a Hub repository, or in a folder that a tool has written.
_NOT_DATA = re.compile(
    r"[._].*|~\$.*|(readme|licen[cs]e)(\.\w+)?|.*\.(md|py|ipynb|ya?ml|png|jpe?g|pdf|lock)"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)


def data_files(data: Artifact) -> list[str]:
    """A source's files, or all that an upstream step wrote."""
    if isinstance(data, Source):
        files, root = list(data.files), data.url
    else:
        files, root = [str(file) for file in sorted(data.path.rglob("*")) if file.is_file()], str(data.path)
    if len(files) == 1:  # whose name is not in the hash, and so must decide nothing
        return files
    hidden = re.compile(r"/\.\w")
    kept = [
        file
        for file in files
        if not _NOT_DATA.fullmatch(file.rpartition("/")[2])
        and not (file.startswith(root) and hidden.search(file, len(root)))
    ]
    if not kept:
        raise UsageError(f"{root} holds no data file.")
    return kept


def checked_model(model: Artifact, caches: Sequence[Artifact]) -> Path:
    from posttrain import folders

    folder = folders.model_folder(model.path)
    for cache in caches:
        folders.check_model(folder, cache.path)
    return folder


def listed(artifacts: Artifact | Sequence[Artifact] | None) -> list[Artifact]:
    return [each for each in (artifacts if isinstance(artifacts, Sequence) else [artifacts]) if each]
