"""Reads CSV and Parquet files into named columns, in which None is missing and NaN is NaN."""

import csv
import re
from pathlib import Path
from typing import Any

import fsspec

from analysis.errors import AnalysisError, require
from analysis.runs.run import NUMBER

type Columns = list[tuple[str, list[Any]]]  # a name can occur twice

MISSING = {"", "-", "na", "n/a", "#n/a", "null", "none", "<na>", "undefined"}
NUMBER_LIKE = re.compile(r"[(+\-−$€£']*\s?[\d.,][\d.,'\s]*(e[+-]?\d+)?\s?[%)$€£-]?", re.IGNORECASE)
NAME_COLUMNS = ("run_id", "run", "run_name", "name")


def parquet_columns(path: Path) -> Columns:
    try:
        table = require("pyarrow.parquet").read_table(path)
    except ValueError as error:
        raise AnalysisError(f"{path} is not a Parquet file: {error}") from error
    return [
        (name, column.to_pylist()) for name, column in zip(table.column_names, table.columns, strict=True)
    ]


def csv_columns(path: Path) -> Columns:
    with fsspec.filesystem("file").open(
        path, "rt", compression="infer", encoding="utf-8-sig", newline=""
    ) as file:
        lines = file.readlines()
    heading = next((line for line in lines if line.strip(" ,;\t\r\n")), "")
    try:
        delimiter = max(",;\t", key=lambda mark: len(next(csv.reader([heading], delimiter=mark), [])))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [
            (reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))
        ]
    except csv.Error as error:
        raise AnalysisError(f"Cannot read {path} as CSV: {error}.") from error
    if not rows:
        return []
    (first, names), *body = rows
    if all(NUMBER.fullmatch(name) for name in names if name):
        raise AnalysisError(f"{path}, line {first}: the first line must name the columns.")
    for line, cells in body:
        if any(cells[len(names) :]) or any(
            cell and not name for name, cell in zip(names[1:], cells[1:], strict=False)
        ):
            raise AnalysisError(
                f"{path}, line {line}: a value has no heading in line {first}. "
                "The first line must name every column; remove any title above it."
            )
    numbers = [line for line, _ in body]
    texts = [[cells[i] if i < len(cells) else "" for _, cells in body] for i in range(len(names))]
    # A spreadsheet that separates with semicolons may write 0,5 for a half. 1,234 alone could be either.
    comma = any(
        re.fullmatch(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))(e[+-]?\d+)?", c, re.I) for t in texts for c in t
    )
    return [
        (name, cells if name.lower() in NAME_COLUMNS else _parse_column(cells, comma, name, numbers, path))
        for name, cells in zip(names, texts, strict=True)
    ]


def _parse_column(
    cells: list[str], decimal_comma: bool, name: str, lines: list[int], path: Path
) -> list[Any]:
    """Parse a column as numbers, or else as text. A mix is refused, or its text would be lost silently."""
    swap = str.maketrans({"−": "-"} | ({",": ".", ".": ","} if decimal_comma else {}))
    plain = [None if cell.lower() in MISSING else cell.translate(swap) for cell in cells]
    non_numeric = [i for i, cell in enumerate(plain) if cell is not None and not NUMBER.fullmatch(cell)]
    if not non_numeric:
        return [
            None if cell is None else int(cell) if cell.lstrip("+-").isdigit() else float(cell)
            for cell in plain
        ]
    if 2 * len(non_numeric) > sum(cell is not None for cell in plain) and not all(
        NUMBER_LIKE.fullmatch(cells[i]) for i in non_numeric
    ):
        return [cell or None for cell in cells]
    first = non_numeric[0]
    raise AnalysisError(
        f"{path}, line {lines[first]}: {cells[first]!r} in the column {name!r} is not a plain number. "
        f"Write it like {'1234,5' if decimal_comma else '1234.5'}, or leave the cell empty."
    )
