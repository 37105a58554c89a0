"""Files that are written, digested and uploaded in threads, while the step goes on."""

import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

from executor.errors import UsageError
from executor.store.files import Disk, Files
from executor.store.manifests import Manifest, backdate, digest_files

_THREADS = 8  # No more files than this are on the local disk at once, if the store is a bucket.


class BackgroundFiles:
    """The files that one rank writes in the background into one folder of the store."""

    def __init__(self, home: Files, key: str, folder: Path) -> None:
        self.last_finished = time.monotonic()
        self._home, self._key, self._folder = home, key, folder
        self._pool = futures.ThreadPoolExecutor(_THREADS)
        self._files: dict[str, futures.Future[tuple[int, str]]] = {}

    @property
    def names(self) -> set[str]:
        return set(self._files)

    @property
    def is_done(self) -> bool:
        return all(future.done() for future in self._files.values())

    def add(self, name: str, write: Callable[[Path], object]) -> futures.Future[tuple[int, str]]:
        if name in self._files:
            raise UsageError(f"{self._folder / name} is already being written in the background.")
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        self._files[name] = self._pool.submit(self._write, name, write)
        return self._files[name]

    def manifest(self) -> Manifest:
        """Wait until every file is in the store. Raises what the first one that failed raised."""
        done = {name: future.result() for name, future in self._files.items()}
        return Manifest(
            {name: it[0] for name, it in done.items()}, {name: it[1] for name, it in done.items()}
        )

    def close(self, wait: bool) -> None:
        self._pool.shutdown(wait, cancel_futures=True)

    def _write(self, name: str, write: Callable[[Path], object]) -> tuple[int, str]:
        write(path := self._folder / name)
        sizes = {name: path.stat().st_size}
        backdate(self._folder, sizes)
        digest = digest_files(self._folder, sizes)[name]
        self._home.publish(self._folder, self._key, sizes)
        self._home.share(path) if isinstance(self._home, Disk) else path.unlink()
        self.last_finished = time.monotonic()
        return sizes[name], digest
