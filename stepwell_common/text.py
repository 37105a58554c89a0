"""Formats text for messages and the terminal: units, lists, tables and "did you mean"."""

import datetime
import difflib
import os
import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_IN_A_CELL = str.maketrans({"\n": "\\n", "\t": "\\t"})


def printable(text: str) -> str:
    """Escape control characters, so that `text` cannot drive a terminal. Tabs and newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def local_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(" ", "seconds")


def size(bytes: float) -> str:
    power = min(4, (len(str(round(bytes))) - 1) // 3)
    return f"{bytes / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}".replace("1e+03", "1000")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], limit: int = 6) -> str:
    """Join names with commas, as in "a, b and 3 more"."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def suggest(word: str, known: Iterable[str]) -> str:
    """Write a "did you mean" sentence for a mistyped word, or list the choices if none is close."""
    choices, endings = sorted(set(known)), (f"/{word.lower()}", f".{word.lower()}")
    prefixed = [choice for choice in choices if choice.lower().endswith(endings)]
    if close := prefixed[:3] or difflib.get_close_matches(word, choices, n=1, cutoff=0.5):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"Choose from: {listed(choices, 30)}." if choices else "There is none to choose from."


def short_path(url: str) -> str:
    return url.removeprefix(f"{os.getcwd()}/")


def table(rows: Sequence[Sequence[object]]) -> str:
    """Align cells in columns, one line for each row."""
    columns = [list(map(str, column)) for column in zip(*rows, strict=True)]
    for column in columns:
        if not "".join(column).isprintable():
            column[:] = (printable(cell).translate(_IN_A_CELL) for cell in column)
    line = "  ".join(f"%-{max(map(len, column))}s" for column in columns)
    return "\n".join((line % row).rstrip() for row in zip(*columns, strict=True))
