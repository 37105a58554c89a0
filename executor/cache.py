"""This machine's cache: digests of big sources and copies fetched from buckets. It is safe to delete."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepwell" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The folder kept under `key`. If there is none, `fill` makes it, and it appears only when whole."""
    folder = cache_folder(kind) / key
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".draft-"))
        try:
            fill(draft)
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process has just filled it.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
