"""Files that grow while a step runs, such as its log, in a bucket, where nothing can be appended to.

New bytes go up as parts, `<key>.parts/<start>-<end>`. Runs of parts are merged, so that a reader of a week's
log needs under a hundred requests. When the attempt ends, the whole file replaces its parts.
"""

import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

from executor.errors import StoreError
from executor.store.files import Disk, Files
from executor.store.records import history_rows

BLOCK_BYTES = 2**18
_BUCKET_BLOCK_BYTES = 2**23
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
        self._files.write_blocks(_part(self._key, (start, size)), self._blocks(start, size))
        self._parts[kept:], self._sent, self._uploads = [(start, size)], size, self._uploads + 1
        self._files.each(self._files.unlink, [_part(self._key, each) for each in merged])

    def finish(self) -> None:
        """Upload the whole file, after which it must not grow."""
        if os.path.exists(self._path):
            self._files.write_blocks(self._key, self._blocks(0, os.path.getsize(self._path)))
            self._is_finished = True
            self._files.each(self._files.unlink, [_part(self._key, each) for each in self._parts])

    def _blocks(self, start: int, end: int) -> Iterator[bytes]:
        folder, name = os.path.split(self._path)
        return read_blocks(Disk(folder), name, start, end)


def read_blocks(files: Files, key: str, start: int = 0, end: int = sys.maxsize) -> Iterator[bytes]:
    """Stream a log or a history, whether its attempt is running, has ended or was killed."""
    while start < end:
        stop = min(end, start + (BLOCK_BYTES if files.local("") else _BUCKET_BLOCK_BYTES))
        data = _read_range(files, key, start, stop)
        yield from (data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))
        if (start := start + len(data)) < stop:
            return


def read_lines(files: Files, key: str, end: int = sys.maxsize, start: int = 0) -> Iterator[bytes]:
    """Stream blocks of whole lines. A last line that is being written, or was cut off, is left out."""
    rest = b""
    for block in read_blocks(files, key, start, end):
        lines, newline, rest = (rest + block).rpartition(b"\n")
        if newline:
            yield lines + newline


def read_rows(
    files: Files, key: str, end: int = sys.maxsize, start: int = 0
) -> Iterator[tuple[bytes, list[dict[str, Any]]]]:
    """Stream a history in blocks of whole lines, each with its rows."""
    lines_before = 0
    for block in read_lines(files, key, end, start):
        if (rows := _rows_or_none(block)) is None:
            lines = enumerate(block.split(b"\n"), lines_before + 1)
            number = next(number for number, line in lines if not _rows_or_none(line + b"\n"))
            where = f"line {number} from byte {start}" if start else f"line {number}"
            raise StoreError(
                f"{files.url(key)} is damaged at {where}. Delete that line, or rerun its step with --force."
            )
        lines_before += len(rows)
        yield block, rows


def _rows_or_none(lines: bytes) -> list[dict[str, Any]] | None:
    try:
        rows = history_rows(lines)
        is_whole = len(rows) == lines.count(b"\n") and all("_step" in row for row in rows)
    except (ValueError, TypeError):
        return None
    return rows if is_whole else None


def read_history(files: Files, key: str, end: int = sys.maxsize) -> Iterator[dict[str, Any]]:
    """Stream the rows in the first `end` bytes of a history."""
    return itertools.chain.from_iterable(rows for _, rows in read_rows(files, key, end))


def _read_range(files: Files, key: str, start: int, end: int) -> bytes:
    while (whole := files.read_range(key, start, end)) is None and not files.local(""):
        names = files.names(f"{key}.parts")
        # Where a part and the one that it was merged into start alike, the longer comes later, and wins.
        ends = dict(sorted((int(first), int(last)) for first, last in (name.split("-") for name in names)))
        chain, at = [], 0
        while at in ends:
            chain.append((at, at := ends[at]))
        parts = files.each(
            lambda part: files.read_range(_part(key, part), max(0, start - part[0]), end - part[0]),
            [part for part in chain if part[1] > start and part[0] < end],
        )
        if (whole := files.read_range(key, start, end)) is not None:
            break
        # A merge in the meantime takes parts away, and then the listing differs.
        is_complete = None not in parts and at == max(ends.values(), default=0)
        if is_complete or names == files.names(f"{key}.parts"):
            return b"".join(filter(None, parts[: parts.index(None)] if None in parts else parts))
    return whole or b""


def join_parts(files: Files, key: str) -> None:
    """Write the whole file for an attempt that was killed before it could."""
    if not files.local(key) and files.names(f"{key}.parts"):
        files.write_blocks(key, read_blocks(files, key))
        files.remove(f"{key}.parts")


def _part(key: str, span: tuple[int, int]) -> str:
    return f"{key}.parts/{span[0]}-{span[1]}"
