"""Finds the secrets that this process handles, and masks them in whatever leaves it.

A secret's name is seen only where it comes in: the environment, the command line, a config or a step's
arguments. So `remember` takes its value there, and `mask` then hides that value in any text, along with
everything that has a secret's shape.
"""

import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import quote

from stepwell_common.secret_patterns import is_named_secret, is_secret_name, is_secret_setting, secret_spans

MASK = "[secret]"

_ASSIGNMENT = re.compile(r"([-+]*[\w.-]+)=(.+)", re.DOTALL)
# Masking a password such as `postgres`, `not-needed` or `1234` in all text would mangle words and numbers.
_ORDINARY = re.compile(
    r".{0,5}|[\d.]{0,11}|(?=.{0,19}\Z)([A-Z]?[a-z]{1,12}+[ _-]?){1,4}"
    r"|[A-Z]+(_[A-Z]+)+|\$\{?\w+\}?|<.*>|-{5}.*"  # A variable's name, a special token, a key's first line.
)
_MIN_LENGTH = 4
_WHOLE_WORD_BELOW = 12  # A shorter value may well be part of a digest or of another word.
_MAX_CACHED_LENGTH = 256

_known: frozenset[str] = frozenset()
_variables_seen: set[tuple[bytes, bytes]] = set()


def known_values() -> frozenset[str]:
    """The secrets that this process has come across."""
    if not _variables_seen:
        remember_environment()
    return _known


def remember_values(values: Iterable[str]) -> None:
    """Mask these from now on, however ordinary they look."""
    global _known
    lines = {line.strip() for value in values for line in value.splitlines()}  # A log is masked by the line.
    if new := {line for line in lines if len(line) >= _MIN_LENGTH} - _known:
        _known |= new


def remember(value: Any) -> None:
    """Mask, from now on, the secrets in a JSON value: a config, a command line or a step's arguments."""
    remember_values(find(value))


def remember_environment() -> None:
    """Remember the secrets in the environment. Call it again after users' code may have set more."""
    new = set(os.environb.items()) - _variables_seen  # Reads of `os.environ` may be counted as a step's.
    _variables_seen.update(new)
    remember({os.fsdecode(name): os.fsdecode(value) for name, value in new})


def find(value: Any) -> Iterator[str]:
    """Yield the secrets in a JSON value that are unusual enough to search other text for."""
    for name, text in _named_strings(value):
        if secret := _by_name(name, text):
            yield from filter(is_unusual, secret.splitlines())
        elif "://" in text and "@" in text:  # A program may print the password without the rest of its URL.
            logins = (text[start:end] for start, end in secret_spans(text) if text[end : end + 1] == "@")
            yield from filter(is_unusual, (login.partition(":")[2] for login in logins))


def _by_name(name: str, text: str) -> str:
    """The end of a setting that a name marks as secret: all of it, or the value in `--api-key=VALUE`."""
    if name and is_secret_setting(name, text):
        return text
    assignment = "=" in text and _ASSIGNMENT.fullmatch(text)
    return assignment[2] if assignment and is_secret_setting(*assignment.groups()) else ""


def is_unusual(text: str) -> bool:
    """Whether text is unlike an ordinary word, number or path."""
    return not (_ORDINARY.fullmatch(text) or ("/" in text and os.path.exists(text)))


def _named_strings(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _named_strings(item, key if isinstance(key, str) else "")
    elif isinstance(value, list | tuple):
        for item_name, item in _named_items(value, name):
            yield from _named_strings(item, item_name)


def _named_items(items: list[Any] | tuple[Any, ...], name: str) -> Iterator[tuple[str, Any]]:
    """Name each item after its list, or after what precedes it: `["api_key", X]`, `[..., "--api-key", X]`."""
    for before, item in itertools.pairwise([None, *items]):
        if isinstance(before, list) and before and isinstance(before[-1], str) and before[-1][:1] == "-":
            before = before[-1]  # Each word of a `command` is a list of pieces.
        is_pair = len(items) == 2 and before != "token"  # More likely a setting: ["token", "sentence"].
        is_named = isinstance(before, str) and (is_pair or before[:1] == "-") and "=" not in before[:-1]
        is_flag = isinstance(item, str) and item.startswith("--")  # What precedes it was a switch.
        yield str(before) if is_named and not (is_flag or is_secret_name(name)) else name, item


def mask(value: Any) -> Any:
    """Copy a JSON value, hiding each known secret and whatever has a secret's shape."""
    hide = _masker(known_values(), MASK)
    return _copy(value, lambda _, text: hide(text))


def mask_data(value: Any, mark: str = MASK) -> Any:
    """Like `mask`, for what a step computed: `{"api_key": "q7Zr2mXw"}` is hidden, `{"token": "the"}` not."""
    hide = _masker(known_values(), mark)

    def hide_named(name: str, text: str) -> str:
        return mark if name and is_named_secret(name, text) and is_unusual(text) else hide(text)

    return _copy(value, hide_named)


def scrub(value: Any) -> Any:
    """Like `mask`, for settings: it also hides whatever has a secret's name, however ordinary it looks."""
    hide = _masker(known_values(), MASK)

    def hide_named(name: str, text: str) -> str:
        secret = _by_name(name, text)
        return text.removesuffix(secret) + MASK if secret else hide(text)

    return _copy(value, hide_named)


def _copy(value: Any, hide: Callable[[str, str], str], name: str = "") -> Any:
    """Replace each string in a JSON value with `hide(its name, the string)`."""
    if isinstance(value, str):
        return hide(name, value)
    if isinstance(value, dict):
        return {_copy(key, hide): _copy(item, hide, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item, hide, item_name) for item_name, item in _named_items(value, name)]
    return value


def occurs_in(text: str) -> bool:
    """Whether `text` holds a known secret, or anything with a secret's shape."""
    return mask(text) != text


def mask_text(text: str, values: Iterable[str], mark: str = MASK) -> str:
    """Hide exactly these values, and whatever has a secret's shape."""
    return _masker(frozenset(values), mark)(text)


@functools.lru_cache(maxsize=16)
def _masker(values: frozenset[str], mark: str) -> Callable[[str], str]:
    spellings = {spelling for value in values for spelling in _spellings(value)}

    def hide(text: str) -> str:
        spans = [span for value in spellings if value in text for span in _occurrences(value, text)]
        pieces, position = [], 0
        for start, end in sorted([*spans, *secret_spans(text)]):
            if start >= position:
                pieces += [text[position:start], mark]
            position = max(position, end)
        return "".join([*pieces, text[position:]]) if pieces else text

    cached = functools.lru_cache(maxsize=4096)(hide)  # Records repeat the same names and digests.
    return lambda text: cached(text) if len(text) <= _MAX_CACHED_LENGTH else hide(text)


def _spellings(value: str) -> set[str]:
    """A value as it is, and as it appears in a URL, in JSON and in a `repr`."""
    return {value, quote(value, "", errors="replace"), json.dumps(value)[1:-1], repr(value)[1:-1]}


def _occurrences(value: str, text: str) -> Iterator[tuple[int, int]]:
    start = text.find(value)
    while start >= 0:
        end = start + len(value)
        if len(value) >= _WHOLE_WORD_BELOW or not (
            text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
        ):
            yield start, end
        start = text.find(value, end)


def mask_terminal() -> None:
    """Mask whatever this process prints from now on, tracebacks included."""
    remember_environment()
    remember(sys.argv)

    def hide(text: str) -> str:
        return mask_text(text, _without_json_literals(known_values()))

    for stream in (sys.stdout, sys.stderr):
        # In place, since log handlers and others already hold the stream.
        if hasattr(stream, "__dict__") and "write" not in vars(stream):
            vars(stream)["write"] = lambda text, write=stream.write: write(hide(text))


@functools.lru_cache(maxsize=1)
def _without_json_literals(values: frozenset[str]) -> frozenset[str]:
    """Masking these in a finished `--json` document would break it. Its strings are masked already."""
    return frozenset(value for value in values if not re.fullmatch(r"[\d.e+-]+|true|false|null", value))
