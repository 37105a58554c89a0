"""Reads CSV and TSV. Every cell stays text, unless it holds messages."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from executor import UsageError
from posttrain.data.csv_cells import cell_value
from posttrain.data.rows import MAX_ROW_CHARACTERS, Row, column_name

HEADER_WITHIN = 20  # lines, which leaves room for a title above it
_DELIMITERS = ",\t;|"


class Header(NamedTuple):
    line: int  # counted from 0
    delimiter: str
    cells: list[str]

    def recognised(self, known: Collection[str]) -> int:
        return sum(column_name(cell.strip(' "')) in known for cell in self.cells)

    @property
    def is_a_sentence(self) -> bool:
        """Whether the line is prose with commas, such as `Answer, in one word, this.`"""
        last = self.cells[-1]
        return last.startswith(" ") and last.rstrip().endswith((".", "?", "!", ":"))


def find_header(lines: list[str], known: Collection[str], is_table: bool) -> Header | None:
    """Find the header and its delimiter. Without `is_table`, a file may have none and be plain text."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def likeliest(number: int) -> Header:
        splits = (Header(number, d, next(csv.reader([lines[number]], delimiter=d))) for d in _DELIMITERS)
        return max(splits, key=lambda header: (header.recognised(known), len(header.cells)))

    candidates = [likeliest(number) for number, line in enumerate(lines) if line.strip().strip(_DELIMITERS)]
    if not candidates:
        return None
    first = candidates[0]
    bare_words = len(first.cells) > 2 and all(re.fullmatch(r"[\w.-]*", cell) for cell in first.cells)
    fallback = first if is_table or bare_words or first.recognised(known) else None
    found = next((header for header in candidates if header.recognised(known) > 1), fallback)
    return None if found and found.is_a_sentence and not is_table else found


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
            where, line = f"{name}, line {line}", header.line + reader.line_num + 1
            if not "".join(cells).strip() or cells == titles:
                continue
            if len(cells) < len(columns) or "".join(cells[len(columns) :]).strip():
                raise UsageError(
                    f"{where}: the row has {len(cells)} cells, and the header has {len(columns)} "
                    f"({', '.join(columns)[:200]}). Put quotes around text that holds {header.delimiter!r} "
                    "or a line break."
                )
            named = zip(columns, cells, strict=False)
            yield Row(where, {column: cell_value(column, cell, where) for column, cell in named if column})
    except csv.Error as error:
        raise UsageError(
            f"{name}, line {line}: not a valid row ({error}). A cell that holds a quote must be in quotes, "
            "with its own doubled."
        ) from None


def _columns(titles: list[str], where: str) -> list[str]:
    columns = list(map(column_name, titles))
    while columns and not columns[-1]:
        columns.pop()
    for column, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise UsageError(f"{where}: {count} columns are called {column!r}. Rename all but one.")
    return columns
