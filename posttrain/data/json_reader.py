"""Streams rows from a JSON array or from JSON Lines, without loading the whole file."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from executor import UsageError
from posttrain.data.rows import MAX_ROW_CHARACTERS, Number, Row

# NaN is how pandas writes a gap.
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_CHUNK = 2**18


def json_rows(file: IO[str], name: str) -> Iterator[Row]:
    text, in_array = _Buffer(file, name), False
    while character := text.peek():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            text.move_to(text.at + 1)
        else:
            yield Row(f"{name}, line {text.line}", text.value())
    if in_array:
        raise UsageError(f"{name}, line {text.line}: the JSON array never ends. Is the file cut off?")


class _Buffer:
    """A sliding window on a JSON file, with its line number."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file, self.name = file, name
        self.window, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        while True:
            self.move_to(_BETWEEN_ROWS.match(self.window, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.window) or not self._read_more():
                return self.window[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.window, self.at)
            except json.JSONDecodeError as error:
                # Reading more can help only if the error is on the window's last line.
                if "\n" in self.window[error.pos :] or not self._read_more():
                    line = self.line + self.window.count("\n", self.at, error.pos)
                    raise self._error(
                        f"not valid JSON ({error.msg}, on line {line}). The file must be one JSON array of "
                        "objects, or have one object on each line"
                    ) from None
            except RecursionError:
                raise self._error("the JSON is nested too deeply") from None
            else:
                self.move_to(end)
                return value

    def move_to(self, end: int) -> None:
        self.line += self.window.count("\n", self.at, end)
        self.at = end

    def _read_more(self) -> bool:
        held = len(self.window) - self.at
        if held > MAX_ROW_CHARACTERS:
            raise self._error(f"the row has over {MAX_ROW_CHARACTERS:,} characters")
        if more := self.file.read(max(_CHUNK, held)):
            self.window, self.at = self.window[self.at :] + more, 0
        return bool(more)

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"{self.name}, line {self.line}: {problem}.")
