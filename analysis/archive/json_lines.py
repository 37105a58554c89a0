"""Reads histories in JSON Lines, which is most of a report's time. The `analysis` extra makes it faster."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any

from analysis.archive.locations import Location
from analysis.errors import AnalysisError
from analysis.runs.run import History, Numbers, Row, flatten_metrics

_CHUNK_BYTES = 2**17
_ALIKE_IN_A_ROW = 8  # So many rows with the same keys are worth a parser of their own.


@dataclass(frozen=True)
class HistoryFile(History):
    fs: Location
    path: str
    complete: bool

    def __call__(self) -> Iterator[Row]:
        return read_rows(self.fs, self.path, self.complete)

    def numbers(self) -> Iterator[Row | Numbers]:
        return _read(self.fs, self.path, self.complete, _NumberParser() if _has("msgspec") else json.loads)


class _NumberParser:
    """Parses lines. While they have numbers under the same keys, it makes no dicts, which halves the time."""

    def __init__(self) -> None:
        self._names: tuple[str, ...] = ()
        self._alike = 0
        self._parse: Callable[[str], tuple[float, ...]] | None = None

    def __call__(self, line: str) -> Any:
        if self._alike >= _ALIKE_IN_A_ROW:
            try:
                self._parse = self._parse or _parser_of(self._names)
                return self._names, self._parse(line)
            except _parser_errors():
                self._alike, self._parse = 0, None
        names = tuple(row) if isinstance(row := _row_parser()(line), dict) else ()
        self._names, self._alike = names, self._alike + 1 if names == self._names else 0
        return row


@lru_cache(maxsize=64)
def _parser_of(names: tuple[str, ...]) -> Callable[[str], tuple[float, ...]]:
    import msgspec

    fields = {f"field{index}": name for index, name in enumerate(names)}
    row = msgspec.defstruct("Row", [(it, float) for it in fields], rename=fields, forbid_unknown_fields=True)
    decode, astuple = msgspec.json.Decoder(row).decode, msgspec.structs.astuple
    return lambda line: astuple(decode(line))


@cache
def _row_parser() -> Callable[[str | bytes], Any]:
    """Pick the JSON parser. msgspec's is four times as fast, but knows no NaN."""
    return import_module("msgspec.json").Decoder().decode if _has("msgspec") else json.loads


@cache
def _parser_errors() -> tuple[type[Exception], ...]:
    """Older releases of msgspec, which another package may have installed, raise no `ValueError`."""
    return (ValueError, import_module("msgspec").MsgspecError) if _has("msgspec") else (ValueError,)


def parse_json(data: bytes) -> Any:
    try:
        return _row_parser()(data)
    except _parser_errors():
        return json.loads(data)  # It also takes NaN, a byte order mark and UTF-16.


@contextmanager
def open_content(fs: Location, path: str, complete: bool = True) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if it is gzipped."""
    # ISA-L is three times as fast as zlib, but loses the end of a file that is cut off.
    modules = ("isal.igzip", "isal.isal_zlib") if complete and _has("isal") else ("gzip", "zlib")
    gzip, zlib = map(import_module, modules)
    with fs.open(path) as file:
        try:
            yield gzip.open(file) if path.lower().endswith(".gz") else file
        except zlib.error as error:
            raise OSError(str(error)) from error


@cache
def _has(library: str) -> bool:
    return find_spec(library) is not None


@contextmanager
def open_text(fs: Location, path: str, complete: bool = True, **options: Any) -> Iterator[io.TextIOWrapper]:
    with (
        open_content(fs, path, complete) as content,
        io.TextIOWrapper(content, "utf-8-sig", **options) as text,
    ):
        text._CHUNK_SIZE = _CHUNK_BYTES  # type: ignore[attr-defined]
        yield text


def read_rows(fs: Location, path: str, complete: bool) -> Iterator[Row]:
    """Read a JSON Lines history. Unless it must be `complete`, its last line may be cut off."""
    return _read(fs, path, complete, _row_parser())


def _read(fs: Location, path: str, complete: bool, parse: Callable[[str], Any]) -> Iterator[Any]:
    line_number = 0
    try:
        with open_text(fs, path, complete) as lines:
            for line_number, line in enumerate(lines, 1):  # noqa: B007
                try:
                    row = parse(line)
                except _parser_errors():
                    if line.isspace():
                        continue
                    try:
                        row = json.loads(line)  # It also takes NaN and Infinity.
                    except ValueError:
                        if complete or line.endswith("\n"):
                            raise
                        return
                if not isinstance(row, (dict, tuple)):
                    raise ValueError("each line must be a JSON object")
                yield flatten_metrics(row) if isinstance(row, dict) and line.find("{", 1) > 0 else row
    except (EOFError, ValueError, RecursionError, OSError) as error:
        is_cut_off = isinstance(error, EOFError)
        if isinstance(error, UnicodeDecodeError):  # Raised for a whole chunk, before any of its lines.
            line_number += 1 + error.object.count(b"\n", 0, error.start)
            is_cut_off = error.reason == "unexpected end of data"
        if complete or not is_cut_off:
            reason = re.sub(r"(:| at) line \d+ column.*", "", str(error))  # the parser saw only one line
            raise AnalysisError(
                f"{path} is damaged at line {max(line_number, 1)}: {reason}. Fix it, or fetch it again."
            ) from error
