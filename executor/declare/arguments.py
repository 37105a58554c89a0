"""Copies and normalises a step's arguments when it is called.

Arguments that hash as equal must behave as equal, so `1` becomes `1.0` where the annotation says
float. Dicts keep their order, except those of built-in steps and configs, to which it means nothing.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import numbers
import sys
import types
import typing
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

from executor.errors import UsageError
from executor.store.artifacts import Artifact

MAX_DEPTH = 64
_MAX_ITEMS_SHOWN = 100
_BUILT_IN_PACKAGES = ("executor", "posttrain")
_SCALARS = (str, int, float, types.NoneType)
_UNCHANGED = (types.NoneType, bool, str, Enum, Artifact)
_UNSET: Any = object()


def setting[T](default: T, *, identity: bool = True, omit_at: Any = _UNSET) -> T:
    """Declare a dataclass field, or a step's parameter, with its own rule for hashing.

    With `identity=False` it is never hashed. With `omit_at`, it is left out at that value: use it for
    a field added later, with the value that keeps the old behaviour.
    """
    metadata = {"identity": identity} | ({} if omit_at is _UNSET else {"omit_at": omit_at})
    if type(default).__hash__ is None:
        return dataclasses.field(default_factory=functools.partial(copy.deepcopy, default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def default_of(field: dataclasses.Field[Any]) -> Any:
    """Return a field's default, or `...` if it has none."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return ... if field.default is dataclasses.MISSING else field.default


def is_hashed(field: dataclasses.Field[Any], value: Any) -> bool:
    if "omit_at" in field.metadata and value == field.metadata["omit_at"]:
        return False
    return field.metadata.get("identity", True)


def is_instance_of_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, (type, Artifact))


@functools.cache
def type_hints(owner: Any) -> dict[str, Any]:
    """Resolve the annotations of a function or class, skipping any that name something undefined."""
    hints: dict[str, Any] = {}
    for base in reversed(owner.__mro__) if isinstance(owner, type) else [owner]:
        module = sys.modules.get(base.__module__)
        scope = getattr(base, "__globals__", None) or getattr(module, "__dict__", {})
        for name, annotation in inspect.get_annotations(base).items():
            single = types.SimpleNamespace(__annotations__={name: annotation})
            with contextlib.suppress(NameError, TypeError, AttributeError):
                hints |= typing.get_type_hints(single, scope)
    return hints


def alternatives(hint: Any) -> list[Any]:
    """The members of a union type, or just `hint` if it is not one."""
    if type(hint) is type:
        return [hint]
    if isinstance(hint, typing.TypeAliasType):
        return alternatives(hint.__value__)
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return [option for member in typing.get_args(hint) for option in alternatives(member)]
    return [hint]


def item_hints(hint: Any, count: int) -> list[Any]:
    """The type of each of `count` items in a sequence or set annotated `hint`."""
    inner = typing.get_args(hint)
    if typing.get_origin(hint) is tuple and inner and inner[-1] is not ...:
        return list(inner) if len(inner) == count else [Any] * count
    return [inner[0] if inner else Any] * count


def is_built_in(definition: Any) -> bool:
    return definition.__module__.partition(".")[0] in _BUILT_IN_PACKAGES


def normalise(value: Any, hint: Any, where: str, sort: bool = False, depth: int = 0) -> Any:
    """Copy `value` into its canonical form, with its dicts sorted if `sort`."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{where} contains itself, or is nested more than {MAX_DEPTH} deep. Flatten it.")
    if (type(value) is hint and hint in _SCALARS) or isinstance(value, _UNCHANGED):
        return value
    if isinstance(value, numbers.Real):
        return _number(value, _options(hint))

    def inner(item: Any, item_hint: Any) -> Any:
        return normalise(item, item_hint, where, sort or is_built_in(type(value)), depth + 1)

    if is_instance_of_dataclass(value):
        clone, hints = copy.copy(value), type_hints(value.__class__)
        for field in dataclasses.fields(value):
            if field.metadata.get("identity", True) and hasattr(value, field.name):
                object.__setattr__(
                    clone, field.name, inner(getattr(value, field.name), hints.get(field.name))
                )
        return clone
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        hints = type_hints(type(value))
        return type(value)(*(inner(getattr(value, name), hints.get(name)) for name in value._fields))
    options = _options(hint)
    if isinstance(value, dict | types.MappingProxyType):
        key_hint, value_hint = typing.get_args(options.get(dict) or options.get(Mapping)) or (Any, Any)
        pairs = [(inner(key, key_hint), inner(item, value_hint)) for key, item in value.items()]
        if sort and not isinstance(value, OrderedDict):
            pairs.sort(key=lambda pair: _key_order(pair[0]))
        clone = copy.copy(value) if isinstance(value, dict) else {}
        clone.clear()
        for key, item in pairs:
            clone[key] = item
        return clone
    if type(value) in (list, tuple, set, frozenset):
        classes = (list, tuple, Sequence, Iterable) if isinstance(value, Sequence) else (set, frozenset)
        cls = next((cls for cls in (type(value), *classes) if cls in options), type(value))
        items = map(inner, value, item_hints(options.get(cls), len(value)))
        return (list if cls in (Sequence, Iterable) else cls)(items)
    return _copied(value)


def _options(hint: Any) -> dict[Any, Any]:
    return {typing.get_origin(option) or option: option for option in alternatives(hint)}


def _copied(value: Any) -> Any:
    """Copy an object, so that a loop which changes it between calls does not change the earlier steps."""
    if hasattr(value, "__name__") or isinstance(value, functools.partial):
        return value  # Code is found by its name.
    try:
        return copy.deepcopy(value)
    except Exception:  # What cannot be copied cannot be hashed or sent either, and that error says more.
        return value


def _number(value: Any, options: Mapping[Any, Any]) -> Any:
    if isinstance(value, numbers.Integral):
        return float(value) if float in options and int not in options else int(value)
    if isinstance(value, numbers.Rational):
        return value
    whole = int in options and float not in options and float(value).is_integer()
    return int(value) if whole else float(value)


def _key_order(key: Any) -> tuple[str, Any]:
    if isinstance(key, Enum):
        return type(key).__name__, key.name
    if isinstance(key, int | float):
        return "", key
    if isinstance(key, tuple | frozenset):
        parts = map(_key_order, key)
        return type(key).__name__, list(parts) if isinstance(key, tuple) else sorted(parts)
    return type(key).__name__, getattr(key, "__qualname__", None) or str(key)


def plain(value: Any) -> Any:
    """Convert `value` to readable JSON data for records and reports. This form is never hashed."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, _SCALARS):
        return value
    if type(value) is dict:  # Fast path: the checks below are slow.
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, Artifact):
        return getattr(value, "location", None) or f"<{getattr(value, 'name', 'step')}>"
    if is_instance_of_dataclass(value):
        return {field.name: plain(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return plain(dict(value))
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    if isinstance(value, functools.partial):
        return {"function": plain(value.func), "args": plain(value.args), **plain(value.keywords)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return plain(vars(value))
    if fields := getattr(type(value), "__pydantic_fields__", None):
        return {name: plain(getattr(value, name, None)) for name in fields}
    if fields := getattr(type(value), "__attrs_attrs__", None):
        return {field.name: plain(getattr(value, field.name, None)) for field in fields}
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", [math.inf])) <= _MAX_ITEMS_SHOWN:
        return plain(value.tolist())
    has_text = type(value).__repr__ is not object.__repr__ or type(value).__str__ is not object.__str__
    return getattr(value, "__name__", None) or (str(value) if has_text else f"<{type(value).__name__}>")
