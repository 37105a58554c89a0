"""Streams rows from data files: JSON, Parquet, CSV or text, compressed or not.

The file type is detected from the content, because a single file's name is not part of its hash.
"""

import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

import fsspec
from fsspec.compression import compr

from executor import UsageError
from posttrain.data import csv_reader
from posttrain.data.json_reader import json_rows
from posttrain.data.rows import MAX_ROW_CHARACTERS, PlainText, Row

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY": "bz2", rb"\xfd7zXZ": "xz", rb"\x28\xb5\x2f\xfd": "zstd"}
_JSON = re.compile(r"""\s*[\[{]\s*(["'\[\]{}]|$)""")
_HEAD = 2**16
_PARQUET_ROWS = 256


def read_rows(urls: Iterable[str], known: Collection[str], allow_text: bool = False) -> Iterator[Row]:
    """Yield the rows of these files. A CSV's header is found by the `known` column names."""
    for url in urls:
        name = url.removeprefix("file://")
        # A new instance, as one from an earlier step may remember a listing that is out of date.
        fs, path = fsspec.url_to_fs(url, skip_instance_cache=True)
        with fs.open(path, "rb") as file:
            try:
                for where, member in _decompressed(file, name):
                    yield from _rows(member, where, known, allow_text)
            except UnicodeDecodeError as error:
                raise UsageError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
            except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
                raise _unreadable(name, error) from error


def _decompressed(file: IO[bytes], name: str) -> Iterator[tuple[str, Any]]:
    magic = file.read(8)
    file.seek(0)
    if not magic.startswith(b"PK\x03\x04"):
        kind = next((kind for start, kind in _COMPRESSIONS.items() if re.match(start, magic)), None)
        yield name, _zstandard(file) if kind == "zstd" else compr[kind](file, mode="rb")
        return
    with zipfile.ZipFile(file) as archive:
        members = sorted(each for each in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX)|/$", each))
        if {"[Content_Types].xml", "mimetype"} & set(members):
            raise UsageError(f"{name} is a spreadsheet or a document. Save it as CSV, in UTF-8.")
        for member in members:
            with archive.open(member) as opened:
                yield f"{name}, {member}", opened


def _rows(file: Any, name: str, known: Collection[str], allow_text: bool) -> Iterator[Row]:
    buffered = io.BufferedReader(file, _HEAD)
    head = buffered.peek(_HEAD)
    if head.startswith(b"PAR1"):
        yield from _parquet_rows(buffered, name)
    elif head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{name} is only a Git LFS pointer. Fetch the data with `git lfs pull`.")
    elif head[257:262] == b"ustar" and b"\0" in head[:257]:
        raise UsageError(f"{name} is a tar archive. Unpack it, and give the folder.")
    elif head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        raise UsageError(f"{name} is an Arrow file. Save it as Parquet, as with `dataset.to_parquet`.")
    elif _JSON.match(head.decode("utf-8-sig", "ignore")):
        yield from json_rows(io.TextIOWrapper(buffered, "utf-8-sig"), name)
    else:
        text = io.TextIOWrapper(buffered, "utf-8-sig", newline="")
        yield from _table_or_text(text, name, known, allow_text)


def _table_or_text(text: IO[str], name: str, known: Collection[str], allow_text: bool) -> Iterator[Row]:
    lines = [text.readline(MAX_ROW_CHARACTERS) for _ in range(csv_reader.HEADER_WITHIN)]
    if "\0" in lines[0]:
        raise UsageError(f"{name} is not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
    header = csv_reader.find_header(lines, known, is_table=not allow_text)
    if header and not header.recognised(known) and any(map(_JSON.match, lines)):
        raise UsageError(f"{name}, line {header.line + 1}: text comes before the JSON. Remove it.")
    if header:
        yield from csv_reader.table_rows(lines, text, header, name)
    elif (whole := "".join(lines) + text.read(MAX_ROW_CHARACTERS)).strip():
        if len(whole) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{name} has over {MAX_ROW_CHARACTERS:,} characters. Split the file.")
        yield Row(name, PlainText(whole))


def _parquet_rows(file: IO[bytes], name: str) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches, has_tools = table.iter_batches(_PARQUET_ROWS), re.search("tool|function", str(table.schema))
        for number, value in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            cells = {column: _without_gaps(cell) for column, cell in value.items()} if has_tools else value
            yield Row(f"{name}, row {number}", cells)
    except pyarrow.ArrowException as error:
        raise _unreadable(name, error) from error


def _without_gaps(value: Any) -> Any:
    """Remove the nulls that Parquet puts in each tool and call for the parameters of all the others."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def _unreadable(name: str, error: Exception) -> UsageError:
    return UsageError(f"{name} cannot be read, and may be damaged or cut off ({error}).")


def _zstandard(file: IO[bytes]) -> Any:
    """Decompress with Arrow, which needs no further package for Zstandard."""
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")
