"""Reads folders and files on this machine directly, and elsewhere through fsspec, which is slower."""

import os
from collections.abc import Callable, Iterable
from posixpath import basename
from typing import IO, Any

from analysis.errors import AnalysisError

_PARALLEL_REQUESTS = 16


class Local:
    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def entries(self, folder: str) -> dict[str, bool]:
        """Map each name in a folder to whether it is a folder too."""
        return {entry.name: entry.is_dir() for entry in os.scandir(folder)}

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def url(self, path: str) -> str:
        return f"file://{path}"

    def each[T, R](self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(map(request, items))


class Remote:
    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self.is_folder, self.exists, self.read, self.url = (
            fs.isdir,
            fs.exists,
            fs.cat_file,
            fs.unstrip_protocol,
        )

    def entries(self, folder: str) -> dict[str, bool]:
        return {
            basename(path): entry["type"] == "directory" or bool(entry.get("islink") and self.is_folder(path))
            for entry in self._fs.ls(folder, detail=True)
            if (path := entry["name"].rstrip("/")) != folder
        }

    def open(self, path: str) -> IO[bytes]:
        return self._fs.open(path, "rb")

    def each[T, R](self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return list(pool.map(request, items))


type Location = Local | Remote


def locate(url: str) -> tuple[Location, str]:
    """Find the file system of a path or URL, and the path within that."""
    if "://" not in (path := url.removeprefix("file://")):
        return Local(), os.path.abspath(os.path.expanduser(path))
    import fsspec

    try:
        fs, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise AnalysisError(f"Cannot open {url}: {error}") from error
    fs.invalidate_cache()  # a listing from before would hide what a live run has written since
    return Remote(fs), path.rstrip("/") or "/"
