"""The row type that every reader yields, and the error for a row that cannot be used."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 2**25
MAX_DEPTH = 64


class Row(NamedTuple):
    where: str  # for messages: the file and line
    value: Any


class PlainText(str):
    """The whole of a file that is plain text."""


class Number(str):
    """A number in JSON, as it was typed: the answer 1.50 is not the answer 1.5."""


class BadRow(Exception):
    """A row that cannot be trained on. It is dropped, and counted under `reason`."""

    def __init__(self, reason: str, detail: str):
        super().__init__(detail)
        self.reason = reason


def with_numbers(value: Any, depth: int = 0) -> Any:
    """Turn each `Number` back into a number, for values that a template prints as JSON."""
    if depth > MAX_DEPTH:
        raise BadRow("malformed", f"a value is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: with_numbers(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item, depth + 1) for item in value]
    if isinstance(value, Number):
        return int(value) if re.fullmatch(r"-?\d{1,4000}", value) else float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


@lru_cache(maxsize=1024)
def column_name(typed: str) -> str:
    """Normalize a column's name: "Preferred Output" and "preferred-output" are `preferred_output`."""
    return re.sub(r"[\s-]+", "_", typed.strip().lower())
