"""Reads CSV and Parquet files into named columns, in which None is missing and NaN is NaN."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from analysis.archive.json_lines import open_text
from analysis.archive.locations import Local
from analysis.errors import AnalysisError, require
from analysis.runs.run import NUMBER

type Columns = list[tuple[str, list[Any]]]  # a name can occur twice

MISSING = {"", "-", "na", "n/a", "#n/a", "null", "none", "<na>", "undefined"}
NUMBER_LIKE = re.compile(r"[(+\-−$€£']*\s?[\d.,][\d.,'\s]*(e[+-]?\d+)?\s?[%)$€£-]?", re.IGNORECASE)
NAME_COLUMNS = ("run_id", "run", "run_name", "name")
_SEPARATOR_LINE = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)  # Excel's
_DECIMAL_POINT, _DECIMAL_COMMA = str.maketrans("−", "-"), str.maketrans("−,.", "-.,")
_HAS_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))(e[+-]?\d+)?", re.IGNORECASE)
_PLAIN_DIGITS = re.compile(r"[\d.eE+-]*", re.ASCII)
_MAX_TITLE_LINES, _MAX_TITLE_CELLS = 20, 2


def parquet_columns(path: Path) -> Columns:
    try:
        table = require("pyarrow.parquet").read_table(path)
    except ValueError as error:
        raise AnalysisError(f"{path} is not a Parquet file: {error}") from error
    return [
        (name, column.to_pylist()) for name, column in zip(table.column_names, table.columns, strict=True)
    ]


@dataclass(frozen=True)
class CsvFile:
    """A table's text, as a list of cells for each column."""

    path: Path
    names: list[str]
    texts: list[list[str]]
    lines: list[int]  # of the file, for each row
    decimal_comma: bool

    def cells(self, name: str) -> list[str]:
        return self.texts[self.names.index(name)]

    def columns(self) -> Columns:
        return [
            (name, cells if name.lower() in NAME_COLUMNS else self.parsed(name, cells))
            for name, cells in zip(self.names, self.texts, strict=True)
        ]

    def with_decimal_point(self, cell: str) -> str:
        return cell.translate(_DECIMAL_COMMA if self.decimal_comma else _DECIMAL_POINT)

    def parsed(self, name: str, cells: list[str]) -> list[Any]:
        """Parse a column as numbers, or else as text. A mix is refused, or its text would be lost."""
        if not self.decimal_comma and _PLAIN_DIGITS.fullmatch("".join(cells)):
            with suppress(ValueError):  # As for a date, or a dash that means "missing".
                return [float(cell) if "." in cell else _number(cell) if cell else None for cell in cells]
        plain = [None if cell.lower() in MISSING else self.with_decimal_point(cell) for cell in cells]
        non_numeric = [i for i, cell in enumerate(plain) if cell is not None and not NUMBER.fullmatch(cell)]
        if not non_numeric:
            return [None if cell is None else _number(cell) for cell in plain]
        if 2 * len(non_numeric) > sum(cell is not None for cell in plain) and not all(
            NUMBER_LIKE.fullmatch(cells[i]) for i in non_numeric
        ):
            return [cell or None for cell in cells]
        first = non_numeric[0]
        raise AnalysisError(
            f"{self.path}, line {self.lines[first]}: {cells[first]!r} in the column {name!r} is not a plain "
            f"number. Write it like {'1234,5' if self.decimal_comma else '1234.5'}, or leave the cell empty."
        )


def _number(cell: str) -> float:
    return int(cell) if cell.lstrip("+-").isdigit() else float(cell)


def read_csv(path: Path) -> CsvFile:
    with open_text(Local(), str(path), newline="") as file:
        lines = file.readlines()
    marks = ",;\t"
    if lines and (declared := _SEPARATOR_LINE.fullmatch(lines[0].rstrip("\r\n"))):
        marks, lines[0] = declared[1], ""
    try:
        tops = {mark: list(islice(_rows(lines, mark), _MAX_TITLE_LINES)) for mark in marks}
        if not all(tops.values()):
            return CsvFile(path, [], [], [], False)
        headers = {mark: _header(top) for mark, top in tops.items()}
        mark = max(marks, key=lambda mark: _filled(tops[mark][headers[mark]][1]))
        (first, names), *body = islice(_rows(lines, mark), headers[mark], None)
    except csv.Error as error:
        raise AnalysisError(f"Cannot read {path} as CSV: {error}.") from error
    if all(NUMBER.fullmatch(name) for name in names if name):
        raise AnalysisError(f"{path}, line {first}: the first line must name the columns.")
    unnamed = [i for i, name in enumerate(names) if i and not name]
    for line, cells in body:
        if any(cells[len(names) :]) or any(cells[i] for i in unnamed if i < len(cells)):
            raise AnalysisError(
                f"{path}, line {line}: a value has no heading in line {first}. Name every column there."
            )
    columns = zip_longest(names, *(cells for _, cells in body), fillvalue="")
    texts = [list(column[1:]) for column in islice(columns, len(names))]
    # A spreadsheet that separates with semicolons may write 0,5 for a half. 1,234 alone could be either.
    comma = any(any(map(_HAS_DECIMAL_COMMA.fullmatch, cells)) for cells in texts if "," in "".join(cells))
    return CsvFile(path, names, texts, [line for line, _ in body], comma)


def _rows(lines: list[str], mark: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
    return ((reader.line_num, list(map(str.strip, row))) for row in reader if any(map(str.strip, row)))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _header(rows: list[tuple[int, list[str]]]) -> int:
    """Find the header: the first row, unless a title of a cell or two is followed by a wider row of names."""
    header = 0
    for index, (_, cells) in enumerate(rows):
        if _filled(cells) > _filled(rows[header][1]) and not any(map(NUMBER_LIKE.fullmatch, cells)):
            header = index
        if _filled(cells) > _MAX_TITLE_CELLS:
            break
    return header
