"""Typed access to a user's YAML file, with errors that name the line: sweep, report and gates files."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from stepwell_common.raw_yaml import BOOLEANS, RawDict, RawList, YamlError, is_null, parse_yaml
from stepwell_common.text import suggest

MAX_BYTES = 4 * 2**20
_ANCHOR_PREFIXES = ("x-", "_", ".")  # How people mark a key that is only there to hold an anchor.


@dataclass(frozen=True)
class Entry:
    """A value from `parse_yaml`, with its key and location."""

    file: Path
    line: int
    key: str
    raw: Any
    error_type: type[Exception]

    def locate(self, message: str) -> str:
        return f"{self.file}, line {self.line}: {message}"

    def error(self, problem: str) -> Exception:
        return self.error_type(self.locate(problem))

    def with_value(self, raw: Any) -> Self:
        return replace(self, raw=raw)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.raw, RawDict)

    def fields(self, known: Collection[str] | None = None, keep_null: bool = False) -> dict[str, Self]:
        """Read a mapping. `known` keys may be in any case, with `-` for `_`; null ones are dropped."""
        if is_null(self.raw):
            return {}
        if not self.is_mapping:
            raise self._expected("lines of the form `key: value`")
        lines, found = self.raw.lines, dict[str, Self]()
        for key, raw in self.raw.items():
            entry = type(self)(self.file, lines[key], key, raw, self.error_type)
            if known is not None:
                if key.startswith(_ANCHOR_PREFIXES):
                    continue
                if (key := key.lower().replace("-", "_")) not in known:
                    raise entry.error(f"{self.key} has the unknown key {entry.key!r}. {suggest(key, known)}")
                if key in found:
                    raise entry.error(f"{key!r} is already set on line {found[key].line}. Remove one.")
            found[key] = entry
        if known is None or keep_null:
            return found
        # YAML's own nulls only: `none` can be a name.
        return {key: e for key, e in found.items() if not is_null(e.raw) or e.raw in ("none", "None")}

    def items(self) -> list[Self]:
        """Read a list. A single value is a list of one."""
        if isinstance(self.raw, RawList):
            return [replace(self, line=n, raw=raw) for n, raw in zip(self.raw.lines, self.raw, strict=True)]
        return [] if self.raw is None else [self]

    def text(self, allow_empty: bool = False) -> str:
        if not isinstance(self.raw, str | None) or not ((text := (self.raw or "").strip()) or allow_empty):
            raise self._expected("text", " Put quotes around text that starts with { or [.")
        return str(text)

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def choice(self, *choices: str) -> str:
        if (word := self.text().lower()) not in choices:
            raise self.error(f"{self.key} cannot be {self.text()!r}. {suggest(word, choices)}")
        return word

    def boolean(self) -> bool:
        if (value := BOOLEANS.get(str(self.raw).lower())) is None:
            raise self._expected("true or false")
        return value

    def number(self, allow_fraction: bool = True) -> float:
        """Read a finite number, or a fraction such as 1/3 or 25%."""
        text = str(self.raw).strip()
        try:
            if allow_fraction and text.endswith("%"):
                number = float(text[:-1]) / 100
            else:
                number = float(Fraction(text) if allow_fraction and "/" in text else text)
        except (ValueError, ArithmeticError):
            raise self._expected("a number") from None
        if not math.isfinite(number):
            raise self._expected("a finite number")
        return number

    def integer(self, minimum: int = 1) -> int:
        if not (number := self.number()).is_integer() or number < minimum:
            raise self._expected(f"a whole number, {minimum} or more")
        return int(number)

    def _expected(self, wanted: str, fix: str = "") -> Exception:
        kinds = {RawDict: "a mapping", RawList: "a list", type(None): "empty"}
        found = kinds.get(type(self.raw)) or repr(str(self.raw)[:60])
        return self.error(f"{self.key} must be {wanted}, but it is {found}.{fix}")


def read_yaml(file: Path, error_type: type[Exception]) -> Entry:
    """Read a file. It and its entries raise `error_type`, since each package has its own for bad input."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise error_type(f"{file} is over the limit of {MAX_BYTES // 2**20} MiB. Is it the right file?")
        return Entry(file, 1, "the file", parse_yaml(file.read_bytes()), error_type)
    except OSError as error:
        raise error_type(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except YamlError as error:
        raise error_type(f"{file}, line {error.line}: {error.problem}") from None


def required(fields: dict[str, Entry], key: str, parent: Entry, example: str) -> Entry:
    if key not in fields:
        raise parent.error(f"{parent.key} has no {key}. Add `{key}: {example}`.")
    return fields[key]
