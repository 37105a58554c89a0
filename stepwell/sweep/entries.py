"""A value in a sweep file together with its place, so that every refusal can name the line."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from executor.config.overrides import is_null
from executor.errors import UsageError, suggest
from executor.raw_yaml import RawDict, RawList, read_yaml

_FOR_ANCHORS = ("x-", "_", ".")  # How people mark a key that is only there to hold an anchor.
_FLAGS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)


@dataclass(frozen=True)
class Entry:
    file: Path
    line: int
    key: str
    raw: Any

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls(file, 1, "the file", read_yaml(file))

    def remark(self, text: str) -> str:
        return f"{self.file}, line {self.line}: {text}"

    def error(self, problem: str) -> UsageError:
        return UsageError(self.remark(problem))

    def holding(self, raw: Any) -> Self:
        return replace(self, raw=raw)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.raw, RawDict)

    def fields(self, known: Collection[str] | None = None) -> dict[str, Self]:
        """The entries of a mapping. Where the keys are `known`, one with no value counts as absent."""
        if is_null(self.raw):
            return {}
        if not self.is_mapping:
            raise self._expected("lines of the form `key: value`")
        found = {key: type(self)(self.file, self.raw.lines[key], key, raw) for key, raw in self.raw.items()}
        if known is None:
            return found
        found = {key: entry for key, entry in found.items() if not key.startswith(_FOR_ANCHORS)}
        for key, entry in found.items():
            if key not in known:
                raise entry.error(f"{self.key} has the unknown key {key!r}. {suggest(key, known)}")
        return {key: entry for key, entry in found.items() if entry.raw is not None}

    def items(self) -> list[Self]:
        """The entries of a list. A single value is a list of one."""
        if isinstance(self.raw, RawList):
            return [replace(self, line=n, raw=raw) for n, raw in zip(self.raw.lines, self.raw, strict=True)]
        return [] if self.raw is None else [self]

    def text(self) -> str:
        if not isinstance(self.raw, str) or not self.raw.strip():
            raise self._expected("text", " Put quotes around text that starts with { or [.")
        return str(self.raw).strip()

    def word(self, *choices: str) -> str:
        if (word := self.text().lower()) not in choices:
            raise self.error(f"{self.key} cannot be {self.text()!r}. {suggest(word, choices)}")
        return word

    def flag(self) -> bool:
        if (flag := _FLAGS.get(str(self.raw).lower())) is None:
            raise self._expected("true or false")
        return flag

    def number(self) -> float:
        """Also reads 1/3 and 25%."""
        text = str(self.raw).strip()
        try:
            number = float(Fraction(text)) if "/" in text else float(text.removesuffix("%"))
        except (ValueError, ArithmeticError):
            raise self._expected("a number") from None
        if not math.isfinite(number):
            raise self._expected("a finite number")
        return number / 100 if text.endswith("%") else number

    def whole(self, least: int = 1) -> int:
        if not (number := self.number()).is_integer() or number < least:
            raise self._expected(f"a whole number, {least} or more")
        return int(number)

    def _expected(self, wanted: str, fix: str = "") -> UsageError:
        kinds = {RawDict: "a mapping", RawList: "a list", type(None): "empty"}
        found = kinds.get(type(self.raw)) or repr(str(self.raw)[:60])
        return self.error(f"{self.key} must be {wanted}, but it is {found}.{fix}")


def required(fields: dict[str, Entry], key: str, parent: Entry, example: str) -> Entry:
    if key not in fields:
        raise parent.error(f"{parent.key} has no {key}. Add `{key}: {example}`.")
    return fields[key]
