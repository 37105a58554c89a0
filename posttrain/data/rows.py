"""What every reader yields."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 2**25


class Row(NamedTuple):
    place: str  # for messages: the file and line
    value: Any


class Prose(str):
    """The whole of a file that is plain text."""


@lru_cache(maxsize=1024)
def column_name(typed: str) -> str:
    """One spelling for "Preferred Output", "preferred-output" and the like."""
    return re.sub(r"[\s-]+", "_", typed.strip().lower())
