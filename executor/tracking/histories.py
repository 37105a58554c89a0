"""Summarize steps' histories and merge them into a run's, in memory that does not grow with their length."""

import heapq
import json
import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import IO, Any

from executor.store.appended import BLOCK_BYTES, read_lines, read_rows
from executor.store.files import Files
from executor.store.records import history_rows

type Row = dict[str, Any]

_MAX_BYTES_HELD = 2**16
_step = itemgetter("_step")


class StepHistory:
    """What one pass over a step's history shows. Rows that are logged after that are left out."""

    def __init__(self, files: Files, key: str) -> None:
        self.points = Counter[str]()  # How often each metric was logged.
        self.last: Row = {}  # The value that was logged last under each name.
        self.clocks: dict[str, tuple[int, Any]] = {}  # Of `_runtime` and the like: the last step and value.
        self.is_sorted = True
        self._files, self._key, self._size, self._held = files, key, 0, b""
        for block, rows in read_rows(files, key):
            self._scan(rows)
            self._size += len(block)
            self._held = self._held + block if self._size <= _MAX_BYTES_HELD else b""

    def _scan(self, rows: list[Row]) -> None:
        counts, ordered = Counter(chain.from_iterable(rows)), sorted(rows, key=_step)
        self.is_sorted &= ordered == rows and self.last.get("_step", -math.inf) <= rows[0]["_step"]
        for row in rows:
            self.last |= row
        for name, count in counts.items():
            if not name.startswith("_"):
                self.points[name] += count
                continue
            row = next(row for row in reversed(ordered) if name in row)
            if name not in self.clocks or self.clocks[name][0] <= row["_step"]:
                self.clocks[name] = row["_step"], row[name]

    def blocks(self) -> Iterable[bytes]:
        return [self._held] if self._held else read_lines(self._files, self._key, self._size)


def last_clocks(histories: Iterable[StepHistory]) -> Row:
    """The values of `_step`, `_runtime` and the like in the last rows of the merged history."""
    clocks = sorted(chain.from_iterable(each.clocks.items() for each in histories), key=lambda it: it[1][0])
    return {name: value for name, (_, value) in clocks}


def merged_lines(histories: Sequence[tuple[StepHistory, Mapping[str, str]]]) -> Iterator[bytes]:
    """Stream the rows of these histories in order of step, with each one's metrics renamed."""
    match histories:
        case [(only, names)] if only.is_sorted and all(old == new for old, new in names.items()):
            yield from only.blocks()
            return
    with tempfile.SpooledTemporaryFile(BLOCK_BYTES) as spill:
        streams = [
            _renamed(lines, names) for history, names in histories for lines in _sorted_parts(history, spill)
        ]
        yield from (f"{json.dumps(row)}\n".encode() for row in heapq.merge(*streams, key=_step))


def _renamed(lines: Iterable[bytes], names: Mapping[str, str]) -> Iterator[Row]:
    return ({names.get(name, name): value for name, value in json.loads(line).items()} for line in lines)


def _sorted_parts(history: StepHistory, spill: IO[bytes]) -> Iterator[Iterator[bytes]]:
    """Cut a history into streams of lines that are each in order. `spill` holds those that needed sorting."""
    if history.is_sorted:
        yield chain.from_iterable(map(bytes.splitlines, history.blocks()))
        return
    for block in history.blocks():
        lines = zip(map(_step, history_rows(block)), block.splitlines(keepends=True), strict=True)
        start = spill.tell()
        spill.write(b"".join(line for _, line in sorted(lines, key=itemgetter(0))))
        yield _spilled(spill, start, spill.tell())


def _spilled(spill: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    while start < end:
        spill.seek(start)
        start += len(line := spill.readline())
        yield line
