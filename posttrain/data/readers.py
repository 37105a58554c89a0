"""Containers: files in, rows out. What the columns mean is the business of `shapes`.

A single file's name is not part of its identity, so the format follows from the content.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import fsspec

from executor import UsageError

# Numbers stay as they were typed: the answer 1.50 is not the answer 1.5.
_decode = json.JSONDecoder(parse_int=str, parse_float=str).decode


@dataclass(frozen=True)
class Row:
    place: str
    value: Any


def read_rows(urls: Iterable[str]) -> Iterator[Row]:
    for url in urls:
        name = url.removeprefix("file://")
        with fsspec.open(url, "rt", encoding="utf-8-sig") as file:
            try:
                yield from _json_rows(file, name)
            except UnicodeDecodeError as error:
                raise UsageError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _json_rows(file: IO[str], name: str) -> Iterator[Row]:
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and line.lstrip().startswith("["):
            for item, value in enumerate(_parse(line + file.read(), name, number), 1):
                yield Row(f"{name}, item {item}", value)
        else:
            yield Row(f"{name}, line {number}", _parse(line.rstrip(), name, number))


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{name}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). The file must be one JSON array of objects, or have one object on each line."
        ) from None
    except RecursionError:
        raise UsageError(f"{name}, line {first_line}: the JSON is nested too deeply.") from None
