"""The row type that every reader yields."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 2**25


class Row(NamedTuple):
    where: str  # for messages: the file and line
    value: Any


class PlainText(str):
    """The whole of a file that is plain text."""


@lru_cache(maxsize=1024)
def column_name(typed: str) -> str:
    """Normalize a column's name: "Preferred Output" and "preferred-output" are `preferred_output`."""
    return re.sub(r"[\s-]+", "_", typed.strip().lower())
