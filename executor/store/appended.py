"""Files that grow while a step runs, such as its log, in a bucket, where nothing can be appended to.

New bytes go up as parts, `<key>.parts/<start>-<end>`. Runs of parts are merged, so that a reader of a week's
log needs under a hundred requests. When the attempt ends, the whole file replaces its parts.
"""

import os
from pathlib import Path

from executor.store.files import Files

_MERGED_AT_ONCE = 32


class Appender:
    """Mirrors a local file, which only grows, to `key`."""

    def __init__(self, files: Files, key: str, path: str) -> None:
        self._files, self._key, self._path = files, key, path
        self._parts: list[tuple[int, int]] = []
        self._sent = self._uploads = 0
        self._is_finished = False

    def sync(self) -> None:
        """Upload what is new."""
        size = os.path.getsize(self._path) if os.path.exists(self._path) else 0
        if self._is_finished or size <= self._sent:
            return
        # Parts merge as the digits of a counter carry.
        count, kept = self._uploads + 1, len(self._parts)
        while count % _MERGED_AT_ONCE == 0:
            count, kept = count // _MERGED_AT_ONCE, kept - (_MERGED_AT_ONCE - 1)
        merged = self._parts[kept:]
        start = merged[0][0] if merged else self._sent
        with open(self._path, "rb") as file:
            file.seek(start)
            self._files.write(_part(self._key, (start, size)), file.read(size - start))
        self._parts[kept:], self._sent, self._uploads = [(start, size)], size, self._uploads + 1
        self._files.each(self._files.unlink, [_part(self._key, each) for each in merged])

    def finish(self) -> None:
        """Upload the whole file, after which it must not grow."""
        if os.path.exists(self._path):
            self._files.write(self._key, Path(self._path).read_bytes())
            self._is_finished = True
            self._files.each(self._files.unlink, [_part(self._key, each) for each in self._parts])


def read_appended(files: Files, key: str, offset: int = 0) -> bytes:
    """Read a log or a history from `offset` on, whether its attempt is running, has ended or was killed."""
    while (whole := files.read(key)) is None and not files.local(key):
        names = files.names(f"{key}.parts")
        # Where a part and the one that it was merged into start alike, the longer comes later, and wins.
        ends = dict(sorted((int(start), int(end)) for start, end in (name.split("-") for name in names)))
        chain, at = [], 0
        while at in ends:
            chain.append((at, at := ends[at]))
        wanted = [part for part in chain if part[1] > offset]
        parts = files.each(files.read, [_part(key, part) for part in wanted])
        if (whole := files.read(key)) is not None:
            break
        # A merge in the meantime takes parts away, and then the listing differs.
        if (None not in parts and at == max(ends.values(), default=0)) or names == files.names(
            f"{key}.parts"
        ):
            intact = parts[: parts.index(None)] if None in parts else parts
            return b"".join(filter(None, intact))[offset - wanted[0][0] if wanted else 0 :]
    return (whole or b"")[offset:]


def join_parts(files: Files, key: str) -> None:
    """Write the whole file for an attempt that was killed before it could."""
    if not files.local(key) and files.names(f"{key}.parts"):
        files.write(key, read_appended(files, key))
        files.remove(f"{key}.parts")


def _part(key: str, span: tuple[int, int]) -> str:
    return f"{key}.parts/{span[0]}-{span[1]}"
