"""Reports the environment variables that the project's own code reads."""

from __future__ import annotations

import functools
import os
from types import CodeType, FrameType

from .events import PROJECT, STDLIB, log, outer_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

# Standard functions that look up the one name that their caller gave them.
_LOOKUPS = {"get", "getenv", "__contains__", "__getitem__", "setdefault", "pop"}
_LOOKUPS |= {"expandvars", "repl", "convert", "substitute", "safe_substitute"}


@functools.lru_cache(maxsize=None)
def install() -> None:
    base: Any = type(os.environ)
    listed_at: list[Any] = [None]  # The instruction that last listed the names.

    class _Environ(base):
        def __getitem__(self, name: str) -> str:
            if log.is_open and isinstance(name, str) and ("variable", name) not in log.seen:
                frame = _past(outer_frame(), _LOOKUPS)
                # `dict(os.environ)` lists the names and looks each one up, all in one instruction.
                is_by_project = frame and log.owner(frame) == PROJECT and _place(frame) != listed_at[0]
                if is_by_project or name in log.config.declared:
                    read(name)
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            if log.is_open and (frame := _past(outer_frame())) and log.owner(frame) == PROJECT:
                listed_at[0] = _place(frame)
                for name in _names_in(frame.f_code):
                    read(f"{name}*" if name.endswith("_") else name)
            return super().__iter__()

        def __setitem__(self, name: str, value: str) -> None:
            # After `setdefault`, the value still depends on what was there before.
            if log.is_open and (frame := outer_frame()) and frame.f_code.co_name != "setdefault":
                log.assigned.add(name)
            super().__setitem__(name, value)

        def __delitem__(self, name: str) -> None:
            log.assigned.add(name)
            super().__delitem__(name)

    os.environ.__class__ = _Environ


def read(name: str) -> None:
    if name not in log.assigned and ("variable", name) not in log.seen:
        value = os.environ._data.get(os.fsencode(name))  # type: ignore[attr-defined]
        log.add("variable", name, salted(value, log.config.salt))


def expanded_in(words: Iterable[str]) -> list[str]:
    """Return the variables that a shell would expand in these words, as in `$LR` and `${LR:-0.1}`."""
    import re

    return [name for word in words for name in re.findall(r"\$\{?([A-Za-z_]\w*)", word, re.ASCII)]


def salted(value: bytes | None, salt: str) -> str | None:
    """Return what stands for a value in the log, to tell whether a child process saw the step's own."""
    import hashlib

    return None if value is None else hashlib.sha256(salt.encode() + value).hexdigest()[:16]


def _past(frame: FrameType | None, functions: set[str] | None = None) -> FrameType | None:
    """Skip the frames of the standard library: all of them, or those of some functions."""
    while frame and log.owner(frame) == STDLIB and (not functions or frame.f_code.co_name in functions):
        frame = frame.f_back
    return frame


def _place(frame: FrameType) -> tuple[int, int]:
    return id(frame.f_code), frame.f_lasti


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the names and prefixes that a function spells out, which it may look for in its copy."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        for text in constant if isinstance(constant, (tuple, frozenset)) else [constant]:
            if isinstance(text, str) and text.isupper() and text.isidentifier():
                yield text
