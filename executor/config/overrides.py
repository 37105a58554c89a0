"""Applies `key=value` overrides to a dataclass, for scripts, matrix files and settings.

Values stay text until their field's type is known, so `007` and `no` survive in a string field and
`1e-5` is a number in a float field. draccus decodes the leaves. Containers and nested dataclasses are
walked here, because draccus would reset a nested dataclass's other fields to their defaults.
"""

import dataclasses
import functools
import pkgutil
import re
import typing
from collections import abc
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, Literal

from executor.declare.arguments import (
    alternatives,
    default_of,
    is_instance_of_dataclass,
    item_hints,
    type_hints,
)
from executor.declare.sources import Source
from executor.errors import UsageError
from executor.store.artifacts import Artifact
from stepwell_common.raw_yaml import BOOLEANS, Quoted, YamlError, is_null, parse_yaml
from stepwell_common.text import suggest

_SEQUENCES = {list: list, tuple: tuple, set: set, frozenset: frozenset, abc.Sequence: tuple}
_MAPPINGS = (dict, abc.Mapping)
_FUNCTION = re.compile(r"[\w.]+:[\w.]+")
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*)")
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


class OverrideError(UsageError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key = key


@dataclasses.dataclass(frozen=True)
class Exact:
    """An override that is already a Python object, and is not parsed."""

    value: Any


class _NotFound(OverrideError):
    """The value names a function that does not exist, so no other member of a union is tried."""


class _Patch(dict[str, Any]):
    """Changes to some fields of a value, applied on top of `whole` if that was given too."""

    whole: Any = ...
    latest: set[str] | None = None  # The keys set by the last layer that gave a mapping, and since.


def parse_assignments(words: Iterable[str]) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not (equals and key.strip()):
            raise UsageError(f"{word!r} is not an override: write key=value, without spaces around the =.")
        assignments.pop(key.strip(), None)
        assignments[key.strip()] = value
    return assignments


def override[T](base: T | type[T], *layers: Mapping[str, Any]) -> T:
    """Apply layers of dotted keys, in order, to `base`: an instance, or a class for its defaults.

    Setting a key drops what earlier layers set below it, and null also drops what its own layer does.
    """
    patch = _Patch()
    for layer in layers:
        for key in sorted(layer, key=lambda key: (is_null(layer[key]), key.count("."))):
            _insert(patch, key.split("."), layer[key])
    if isinstance(base, type):
        return _build(base, None, patch, "")
    return _build(type(base), base, patch, "")


def parse_value(text: str, key: str) -> Any:
    """Parse a list or a mapping that was typed on the command line."""
    try:
        return parse_yaml(text)
    except YamlError as error:
        raise OverrideError(key, f"{text!r} is not a list or mapping: {error.problem}") from None


def untyped(raw: Any) -> Any:
    """Decode a raw value that has no annotation. It becomes a number or boolean only if clearly one."""
    if isinstance(raw, list):
        return list(map(untyped, raw))
    if isinstance(raw, dict):
        return {str(key): untyped(item) for key, item in raw.items()}
    if not isinstance(raw, str):
        return raw
    if isinstance(raw, Quoted):
        return str(raw)
    if raw.lower() in ("true", "false") or (is_null(raw) and raw != "none"):
        return {"true": True, "false": False}.get(raw.lower())
    return int(raw) if _INTEGER.fullmatch(raw) else float(raw) if _DECIMAL.fullmatch(raw) else str(raw)


def _insert(patch: _Patch, path: list[str], raw: Any) -> None:
    for name in path[:-1]:
        if not isinstance(patch.get(name), _Patch):
            earlier, patch[name] = patch.get(name, ...), _Patch()
            patch[name].whole = earlier
        patch = patch[name]
    if isinstance(raw, dict) and isinstance(patch.get(path[-1]), dict):
        for key, item in raw.items():
            _insert(patch, [path[-1], key], item)
        if isinstance(merged := patch[path[-1]], _Patch):
            merged.latest = set(raw)
    else:
        patch[path[-1]] = raw
        if patch.latest is not None:
            patch.latest.add(path[-1])


def _build(kind: type, current: Any, changes: Mapping[str, Any], where: str) -> Any:
    if not isinstance(changes, _Patch):
        changes, dotted = _Patch(), changes
        for key, raw in dotted.items():
            _insert(changes, str(key).split("."), raw)
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    values = {}
    for name, raw in changes.items():
        key = f"{where}.{name}".lstrip(".")
        if name not in fields:
            raise OverrideError(key, f"{kind.__name__} has no field {name!r}. {_suggest_field(kind, name)}")
        start = getattr(current, name) if current is not None else default_of(fields[name])
        values[name] = _decode(type_hints(kind).get(name, Any), start, raw, key)
    missing = [name for name, field in fields.items() if name not in values and default_of(field) is ...]
    if current is None and missing:
        raise OverrideError(where, f"{kind.__name__} has no default for {', '.join(missing)}. Give a value.")
    try:
        return kind(**values) if current is None else dataclasses.replace(current, **values)
    except (UsageError, ValueError, AssertionError) as error:
        raise OverrideError(where, str(error) or f"{kind.__name__} refused these values.") from None


def _suggest_field(kind: type, name: str) -> str:
    """Suggest a field. A class's `other_names` maps the names that other tools use to its own."""
    known, meant = _keys(kind), getattr(kind, "other_names", {}).get(name)
    return f"Did you mean {meant!r}?" if meant in known else suggest(name, known)


def _keys(kind: type) -> list[str]:
    keys = [field.name for field in dataclasses.fields(kind) if field.init]
    nested = [(key, option) for key in keys for option in alternatives(type_hints(kind).get(key))]
    return keys + [
        f"{key}.{f.name}" for key, option in nested if _is_config(option) for f in dataclasses.fields(option)
    ]


def _is_config(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint) and not issubclass(hint, Artifact)


def _decode(hint: Any, current: Any, raw: Any, key: str) -> Any:
    if type(raw) is str and hint in (int, float, bool, str):
        return _decode_scalar(hint, raw, key)
    return _decode_any(hint, current, raw, key)


@functools.lru_cache(maxsize=4096)
def _decode_scalar(hint: type, text: str, key: str) -> Any:
    """A sweep gives each value to many members."""
    return _decode_any(hint, None, text, key)


def _decode_any(hint: Any, current: Any, raw: Any, key: str) -> Any:
    if isinstance(raw, Exact):
        return raw.value
    options = alternatives(hint)
    if isinstance(raw, _Patch) and raw.whole is not ...:
        current = _decode(hint, current, raw.whole, key)
    if is_null(raw) and type(None) in options and not (raw == "none" and _accepts_text(options, raw)):
        return None
    is_bracketed = isinstance(raw, str) and not isinstance(raw, Quoted) and raw[:1] in "[{"
    if is_bracketed and any(map(_is_compound, options)):
        raw = parse_value(raw, key)
    problems = []
    for option in sorted(options, key=lambda option: _priority(option, current, raw)):
        try:
            return _decode_as(option, current, raw, key, lenient=len(set(options) - {type(None)}) == 1)
        except _NotFound:
            raise
        except OverrideError as error:
            problems.append(error)
        except _Mismatch:
            continue
    if problems:
        raise problems[0]
    if isinstance(raw, _Patch):
        raise OverrideError(f"{key}.{next(iter(raw))}", f"{key} is {_describe(options)}, and has no fields.")
    got = "nothing" if raw is None else repr(raw)
    raise OverrideError(key, f"expected {_describe(options)}, but got {got}.")


class _Mismatch(Exception):
    """The raw value does not fit this member of the union."""


def _accepts_text(options: list[Any], word: str) -> bool:
    return str in options or any(word in typing.get_args(option) for option in options)


def _is_compound(option: Any) -> bool:
    origin = typing.get_origin(option) or option
    return option is Any or _is_config(option) or origin in (*_SEQUENCES, *_MAPPINGS)


def _priority(option: Any, current: Any, raw: Any) -> int:
    """The order in which a union's members are tried. `str` matches anything, so it comes late."""
    if option is str:
        return 0 if isinstance(raw, Quoted) else 4
    if (typing.get_origin(option) or option) is abc.Callable:
        return -1
    if _is_compound(option):
        return 1 if option is type(current) and isinstance(raw, dict) else 5
    if isinstance(option, type) and issubclass(option, Artifact):
        return 5
    return 2 if option is int else 3


def _decode_as(option: Any, current: Any, raw: Any, key: str, lenient: bool) -> Any:
    origin = typing.get_origin(option) or option
    if option in (Any, object) and not isinstance(raw, _Patch):
        return untyped(raw)
    if isinstance(raw, dict):
        kind = type(current) if is_instance_of_dataclass(current) else None
        if kind and (option is Any or (_is_config(option) and issubclass(kind, option))):
            return _build(kind, current, raw, key)
        if _is_config(option):
            return _build(option, None, raw, key)
        if origin in (*_MAPPINGS, Any):
            key_hint, item_hint = typing.get_args(option) or (str, Any)
            items = dict(current) if isinstance(raw, _Patch) and isinstance(current, Mapping) else {}
            for name, item in raw.items():
                decoded = _decode(key_hint, None, Quoted(name), key)
                items[decoded] = _decode(item_hint, items.get(decoded), item, f"{key}.{name}")
            if isinstance(raw, _Patch) and raw.latest and Artifact in alternatives(key_hint):
                # A mapping from inputs, such as a mix of datasets, is one value and not a section.
                return {name: item for name, item in items.items() if name in raw.latest}
            return items
    elif origin in _SEQUENCES and not is_null(raw):
        return _SEQUENCES[origin](_decode_items(option, raw, key))
    elif not (isinstance(raw, list) or _is_compound(option) or option is type(None) or raw is None):
        return _decode_leaf(option, raw, key, lenient)
    raise _Mismatch


def _decode_items(option: Any, raw: Any, key: str) -> list[Any]:
    if isinstance(raw, str) and "," in raw and not isinstance(raw, Quoted):
        raise OverrideError(key, f"write a list in brackets, as in [{raw}].")
    items = raw if isinstance(raw, list) else [raw]
    inner = typing.get_args(option)
    if typing.get_origin(option) is tuple and inner and inner[-1] is not ... and len(inner) != len(items):
        raise OverrideError(key, f"expected {len(inner)} values, but got {len(items)}.")
    hints = item_hints(option, len(items))
    return [_decode(hint, None, item, key) for hint, item in zip(hints, items, strict=True)]


def _decode_leaf(option: Any, raw: Any, key: str, lenient: bool) -> Any:
    import draccus

    text = str(raw)
    if typing.get_origin(option) is Literal or (isinstance(option, type) and issubclass(option, Enum)):
        for choice in typing.get_args(option) or option:
            value = getattr(choice, "value", choice)
            if text in (getattr(choice, "name", None), value) or untyped(raw) == value:
                return choice
        raise _Mismatch
    if isinstance(option, type) and issubclass(option, Artifact):
        return (option if issubclass(option, Source) else Source)(text)
    if (typing.get_origin(option) or option) is abc.Callable:
        return raw if callable(raw) else _import_function(text, key)
    if option is str and not isinstance(raw, Quoted) and raw in ("null", "~"):
        raise _Mismatch
    if option is bool:
        words = BOOLEANS | ({"1": True, "0": False} if lenient else {})
        text = str(words[text.lower()]).lower() if text.lower() in words else text
    elif option is int and lenient and _DECIMAL.fullmatch(text) and not _INTEGER.fullmatch(text):
        text = str(int(float(text))) if float(text).is_integer() else text
    elif option is float and text.lower().lstrip("+-") in (".inf", ".nan"):
        text = text.replace(".", "")
    try:
        return draccus.decode(option, text)
    except Exception:  # draccus raises a bare Exception for a type that it has no decoder for.
        raise _Mismatch from None


def _import_function(text: str, key: str) -> Any:
    if not _FUNCTION.fullmatch(text):
        raise _Mismatch
    try:
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise _NotFound(key, f"cannot import the function {text}: {error}.") from None


def _describe(options: list[Any]) -> str:
    words = {int: "a whole number", float: "a number", str: "text", bool: "true or false", type(None): "null"}

    def one(option: Any) -> str:
        origin = typing.get_origin(option) or option
        if origin is Literal or (isinstance(option, type) and issubclass(option, Enum)):
            choices = typing.get_args(option) or [member.name for member in option]
            return "one of " + ", ".join(map(str, choices))
        if origin is abc.Callable:
            return "a function, as module:name"
        if _is_config(option):
            return f"the fields of {option.__name__}"
        kind = "a list" if origin in _SEQUENCES else "a mapping" if origin in _MAPPINGS else None
        return kind or words.get(option) or f"a {getattr(origin, '__name__', origin)}"

    return " or ".join(map(one, options))
