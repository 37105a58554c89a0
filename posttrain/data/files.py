"""Finds the data files of an artifact."""

import os
import re

from executor import Artifact, Source, UsageError

_HIDDEN = re.compile(r"/(\.\w|~\$)")
# What lies beside the data in a Hub repository, or in a folder that a tool has written.
_NOT_DATA = re.compile(
    r"_.*|(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|thumbs\.db|desktop\.ini", re.IGNORECASE
)
_NOT_ROWS = (".md", ".py", ".ipynb", ".yaml", ".yml", ".png", ".jpg", ".pdf")
_ROWS = re.compile(r"\.(json|jsonl|ndjson|parquet|csv|tsv)(\.\w+)?$", re.IGNORECASE)


def data_files(data: Artifact, quiet: bool = False) -> list[str]:
    """List the data files of a source or of an upstream step's output, skipping READMEs and the like."""
    if isinstance(data, Source):
        files, root = list(data.files), data.url
    else:
        files, root = [str(file) for file in sorted(data.path.rglob("*")) if file.is_file()], str(data.path)
    if len(files) == 1:  # A single file's name is not in the hash, so it must not affect anything.
        return files
    names = {file: file.rpartition("/")[2] for file in files}
    # Only names below the folder that all share count, so a glob and a region's copy of it read the same.
    shared = os.path.commonprefix(files).rpartition("/")[0]  # noqa: RUF071  (of URLs)
    visible = [file for file in files if not _HIDDEN.search(file.removeprefix(shared))]
    kept = [file for file in visible if not _NOT_DATA.fullmatch(names[file])]
    if any(map(_ROWS.search, kept)):  # Otherwise these may be the texts of a suite.
        kept = [file for file in kept if not file.lower().endswith(_NOT_ROWS)]
    if not quiet and (skipped := sorted(set(visible) - set(kept))):
        print(f"Not read: {', '.join(names[file] for file in skipped[:20])}")
    if not kept:
        raise UsageError(f"{root} holds no data file.")
    return kept
