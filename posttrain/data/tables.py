"""Reads CSV and TSV. Every cell stays the text that it is, unless it spells out a chat."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from executor import UsageError
from posttrain.data.rows import MAX_ROW_CHARACTERS, Row, column_name

HEADER_WITHIN = 20  # lines, which leaves room for a title above it
_DELIMITERS = ",\t;|"
_CHAT = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|messages)["']\s*:""")
_TURN_KEYS = [{"role", "content"}, {"from", "value"}, {"messages"}]


class Header(NamedTuple):
    line: int  # counted from 0
    delimiter: str
    cells: list[str]

    def recognised(self, known: Collection[str]) -> int:
        return sum(column_name(cell.strip(' "')) in known for cell in self.cells)


def find_header(lines: list[str], known: Collection[str], sure: bool) -> Header | None:
    """Unless it is `sure` to be a table, a file whose first line looks like no header has none."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def likeliest(number: int) -> Header:
        splits = (
            Header(number, each, next(csv.reader([lines[number]], delimiter=each))) for each in _DELIMITERS
        )
        return max(splits, key=lambda header: (header.recognised(known), len(header.cells)))

    candidates = [likeliest(number) for number, line in enumerate(lines) if line.strip().strip(_DELIMITERS)]
    if not candidates:
        return None
    first = candidates[0]
    bare_words = len(first.cells) > 2 and all(re.fullmatch(r"[\w.-]*", cell) for cell in first.cells)
    fallback = first if sure or bare_words or first.recognised(known) else None
    return next((header for header in candidates if header.recognised(known) > 1), fallback)


def table_rows(lines: list[str], rest: Iterable[str], header: Header, name: str) -> Iterator[Row]:
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    source = chain(filter(None, lines[header.line :]), rest)
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    line = header.line + 1
    try:
        titles = next(reader)
        columns = _columns(titles, f"{name}, line {line}")
        line = header.line + reader.line_num + 1
        for cells in reader:
            place, line = f"{name}, line {line}", header.line + reader.line_num + 1
            if not "".join(cells).strip() or cells == titles:
                continue
            if len(cells) < len(columns) or "".join(cells[len(columns) :]).strip():
                raise UsageError(
                    f"{place}: the row has {len(cells)} cells, and the header has {len(columns)} "
                    f"({', '.join(columns)[:200]}). Put quotes around text that holds {header.delimiter!r} "
                    "or a line break."
                )
            named = zip(columns, cells, strict=False)
            yield Row(place, {column: _cell(cell, place) for column, cell in named if column})
    except csv.Error as error:
        raise UsageError(
            f"{name}, line {line}: not a valid row ({error}). A cell that holds a quote must be in quotes, "
            "with its own doubled."
        ) from None


def _columns(titles: list[str], place: str) -> list[str]:
    columns = list(map(column_name, titles))
    while columns and not columns[-1]:
        columns.pop()
    for column, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise UsageError(f"{place}: {count} columns are called {column!r}. Rename all but one.")
    return columns


def _cell(text: str, place: str) -> Any:
    """Tools write a list of messages into a cell as JSON, or as Python or NumPy prints it."""
    if not _CHAT.match(text):
        return text
    for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", text))):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        first = value[0] if isinstance(value, list) else value
        return value if isinstance(first, dict) and any(keys <= first.keys() for keys in _TURN_KEYS) else text
    if text.lstrip().startswith("[") and re.search(r"""["'](role|from)["']\s*:""", text):
        raise UsageError(
            f"{place}: a cell begins as a list of messages, but is not valid JSON. Is it cut off?"
        )
    return text
