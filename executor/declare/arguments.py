"""Arguments as a step receives them: copied at the call, and in one form however they were written.

What is hashed as equal must also behave as equal, so `1` becomes `1.0` where the annotation says
float, and dicts are put in one order.
"""

import copy
import dataclasses
import functools
import inspect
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
_SCALARS = (str, int, float, types.NoneType)
_UNSET: Any = object()


def setting[T](default: T, *, identity: bool = True, omit_at: Any = _UNSET) -> T:
    """A dataclass field with its own rule for the hash.

    With `identity=False` it is never hashed. With `omit_at`, it is left out at that value: use it for
    a field added later, with the value that keeps the old behaviour.
    """
    metadata = {"identity": identity} | ({} if omit_at is _UNSET else {"omit_at": omit_at})
    if type(default).__hash__ is None:
        return dataclasses.field(default_factory=functools.partial(copy.deepcopy, default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def is_hashed(field: dataclasses.Field[Any], value: Any) -> bool:
    if "omit_at" in field.metadata and value == field.metadata["omit_at"]:
        return False
    return field.metadata.get("identity", True)


def is_instance_of_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Artifact)


def type_hints(owner: Any) -> dict[str, Any]:
    """The annotations of a function or class, less any that name something unknown at run time."""
    return _type_hints(owner)


@functools.cache
def _type_hints(owner: Any) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for part in reversed(owner.__mro__) if isinstance(owner, type) else [owner]:
        scope = getattr(part, "__globals__", None) or getattr(
            sys.modules.get(part.__module__), "__dict__", {}
        )
        for name, annotation in inspect.get_annotations(part).items():
            try:
                hints |= typing.get_type_hints(
                    types.SimpleNamespace(__annotations__={name: annotation}), scope
                )
            except (NameError, TypeError, AttributeError):
                continue
    return hints


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, or the one type that `hint` stands for."""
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


def normalise(value: Any, hint: Any, where: str, depth: int = 0) -> Any:
    """A private copy of `value` in its one form. What cannot be hashed passes, and is refused later."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{where} holds itself, or is nested more than {MAX_DEPTH} deep. Flatten it.")
    if value is None or isinstance(value, bool | str | Enum | Artifact):
        return value
    options = {typing.get_origin(option) or option: option for option in alternatives(hint)}
    if isinstance(value, numbers.Real):
        return _number(value, options)

    def inner(item: Any, item_hint: Any) -> Any:
        return normalise(item, item_hint, where, depth + 1)

    if is_instance_of_dataclass(value):
        twin, hints = copy.copy(value), type_hints(type(value))
        for field in dataclasses.fields(value):
            if field.metadata.get("identity", True) and hasattr(value, field.name):
                object.__setattr__(twin, field.name, inner(getattr(value, field.name), hints.get(field.name)))
        return twin
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        hints = type_hints(type(value))
        return type(value)(*(inner(getattr(value, name), hints.get(name)) for name in value._fields))
    if isinstance(value, dict | types.MappingProxyType):
        key_hint, value_hint = typing.get_args(options.get(dict) or options.get(Mapping)) or (Any, Any)
        pairs = [(inner(key, key_hint), inner(item, value_hint)) for key, item in value.items()]
        if not isinstance(value, OrderedDict):
            pairs.sort(key=lambda pair: _key_order(pair[0]))
        twin = copy.copy(value) if isinstance(value, dict) else {}
        twin.clear()
        for key, item in pairs:
            twin[key] = item
        return twin
    if type(value) in (list, tuple, set, frozenset):
        kinds = (list, tuple, Sequence, Iterable) if isinstance(value, Sequence) else (set, frozenset)
        kind = next((kind for kind in (type(value), *kinds) if kind in options), type(value))
        items = map(inner, value, item_hints(options.get(kind), len(value)))
        return (list if kind in (Sequence, Iterable) else kind)(items)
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
    """`value` as JSON for people to read, in records and reports. It is never hashed."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, _SCALARS):
        return value
    if type(value) is dict:  # By far the commonest, and the tests below are slow.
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
    return getattr(value, "__name__", None) or str(value)
