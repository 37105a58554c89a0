"""Encodes values as canonical, type-tagged JSON for hashing.

None, booleans, numbers, strings and lists encode as themselves. Everything else is an object keyed by a
tag, so no two different values share an encoding. The tags are hashed: never change them.
"""

import argparse
import dataclasses
import datetime
import functools
import hashlib
import inspect
import os
import pickle
import random
import re
import sys
import types
from collections.abc import Callable
from enum import Enum
from pathlib import PurePath
from typing import Any

from executor.declare.arguments import MAX_DEPTH, is_hashed, is_instance_of_dataclass
from executor.declare.steps import StepFunction
from executor.errors import UsageError
from executor.identity.snapshot import in_project
from executor.store.artifacts import Artifact
from executor.store.digests import canonical, digest
from stepwell_common import secrets

_HASHED_AS_TEXT = (complex, range, datetime.date, datetime.time, datetime.timedelta)
_HASHED_AS_TEXT_BY_NAME = {("decimal", "Decimal"), ("fractions", "Fraction")}

type Encode = Callable[[Any], Any]


class Encoder:
    """Encodes step arguments, and refuses what it cannot encode reliably.

    Its callbacks encode a function's or class's source (`code`), the methods of a dataclass or enum
    (`methods`), and a dependency (`artifact`).
    """

    def __init__(self, code: Encode, methods: Encode, artifact: Encode) -> None:
        self._code, self._methods, self._artifact = code, methods, artifact
        self._enclosing: list[int] = []
        self._captured = 0

    def encode(self, value: Any, where: str) -> Any:
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, str) and not isinstance(value, Enum):
            return self._text(value)
        if id(value) in self._enclosing:
            return {"enclosing": self._enclosing.index(id(value))}
        if len(self._enclosing) > MAX_DEPTH:
            raise UsageError(f"{where} is nested more than {MAX_DEPTH} deep. Flatten it.")
        self._enclosing.append(id(value))
        try:
            return self._compound(value, where)
        finally:
            self._enclosing.pop()

    def captured(self, function: Any, where: str, defaults: bool = True) -> dict[str, Any]:
        """Encode a function's closure, defaults and attributes, which its source does not show."""
        if not isinstance(function, types.FunctionType):
            return {}
        values = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != types.CellType():
                values[name] = cell.cell_contents
        if defaults:
            given = {"(defaults)": function.__defaults__, "(keyword defaults)": function.__kwdefaults__}
            values |= {name: value for name, value in given.items() if value}
        if "__file__" not in function.__globals__:  # In a file, the assignment is hashed instead.
            values |= {f".{name}": value for name, value in vars(function).items() if name[:2] != "__"}
        self._captured += 1
        try:
            return {
                name: self.encode(value, f"{name!r}, captured by {where}") for name, value in values.items()
            }
        finally:
            self._captured -= 1

    def _text(self, value: str) -> Any:
        return str(value)

    def _compound(self, value: Any, where: str) -> Any:
        cls = type(value)
        if isinstance(value, Artifact):
            return self._artifact(value)
        if isinstance(value, Enum):
            return self._record(cls, {"name": value.name, "value": value.value}, where)
        if is_instance_of_dataclass(value):
            return self._record(cls, _hashed_attributes(value), where)
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._record(cls, value._asdict(), where)
        if cls in (list, tuple):
            items = [self.encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
            return items if cls is list else {"tuple": items}
        if cls in (set, frozenset):
            return {"set": sorted((self.encode(item, where) for item in value), key=canonical)}
        if isinstance(value, dict | types.MappingProxyType):
            # Argument dicts are already sorted. The order of any other dict is significant.
            pairs = [[self.encode(key, where), self.encode(value[key], f"{where}[{key!r}]")] for key in value]
            return {"dict": pairs} | ({} if cls in (dict, types.MappingProxyType) else {"type": cls.__name__})
        if cls in (bytes, bytearray):
            return {"bytes": hashlib.sha256(value).hexdigest()}
        if cls.__module__ == "numpy.dtypes":
            return {"dtype": str(value)}
        if cls in _HASHED_AS_TEXT or cls is datetime.datetime or _name(cls) in _HASHED_AS_TEXT_BY_NAME:
            return {cls.__name__: str(value)}
        if callable(value) and (encoded := self._callable(value, where)):
            return encoded
        return self._object(value, where) if self._captured else self._unknown(value, where)

    def _record(self, cls: type, fields: dict[str, Any], where: str) -> Any:
        encoded = {name: self.encode(value, f"{where}.{name}") for name, value in fields.items()}
        methods = self._methods(cls)
        return {"type": cls.__name__, "fields": encoded} | ({"code": methods} if methods else {})

    def _callable(self, value: Any, where: str) -> Any:
        if isinstance(value, StepFunction):
            return {"step function": value.version or self.encode(value.body, where), "name": value.__name__}
        if isinstance(value, functools.partial):
            parts = [value.func, list(value.args), dict(sorted(value.keywords.items()))]
            return {"partial": self.encode(parts, where)}
        if hasattr(value, "cache_parameters") and not is_defined_in_a_file(value):
            return self.encode(value.__wrapped__, where)
        owner = getattr(value, "__self__", None)
        if inspect.isroutine(value) and owner is not None and not inspect.ismodule(owner):
            return {"method": value.__name__, "of": self.encode(owner, where)}
        if isinstance(value, types.FunctionType | type) or is_found_by_name(value):
            name = value.__name__
            inner = value if isinstance(value, types.FunctionType) else inspect.unwrap(value)  # jax.jit
            captured = {} if is_defined_in_a_file(value) else self.captured(inner, f"{name} in {where}")
            encoded = {"function": name, "code": self._code(value)}
            return encoded | ({"captured": captured} if captured else {})
        return None

    def _object(self, value: Any, where: str) -> Any:
        """Encode types that are refused as arguments but are common in closures and globals."""
        cls = type(value)
        if isinstance(value, PurePath):
            return {"path": self._text(str(value))}
        if cls.__module__ == "logging":
            return {"opaque": cls.__name__}
        if isinstance(value, re.Pattern):
            return {"pattern": [self.encode(value.pattern, where), value.flags]}
        if isinstance(value, types.ModuleType):
            return {"module": self._code(value)}
        if cls.__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
            content = hashlib.sha256(value.tobytes()).hexdigest()
            return {"array": [str(value.dtype), list(value.shape), content]}
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            return self._record(cls, vars(value), where)
        if hasattr(value, "__dict__") and all(map(is_project_class, cls.__mro__[:-1])):
            return self._record(cls, vars(value), where)
        return self._unknown(value, where)

    def _unknown(self, value: Any, where: str) -> Any:
        if isinstance(value, os.PathLike):
            fix = "Pass Source(path) to depend on the file's content, or str(path) for its name alone."
        else:
            fix = "Use plain values, containers, enums, dataclasses, functions and artifacts."
        raise UsageError(f"Cannot hash {where}: a {type(value).__name__} has no reliable identity. {fix}")


class ValueOrigin(Enum):
    """Where a global's live value came from, which decides how much of it must be hashed."""

    COMPUTED = "computed"  # The source computes it. The value adds the computation's inputs.
    PATCHED = "patched"  # It differs from its source, so every readable part of it counts.
    SOURCELESS = "sourceless"  # As in a notebook. The whole value must be hashable, or it is refused.


class ConstantEncoder(Encoder):
    """Encodes the live value of a module's global."""

    def __init__(self, code: Encode, methods: Encode, origin: ValueOrigin) -> None:
        super().__init__(code, methods, artifact=lambda _: {"opaque": "Artifact"})
        self._captured = 1
        self._origin = origin
        self._secrets = secrets.apparent_values()

    def member(self, part: Any, function: Encode) -> Any:
        if isinstance(part, types.FunctionType):
            return [function(part), self.captured(part, part.__name__)]
        return self.encode(part, "a class attribute")

    def _text(self, value: str) -> Any:
        # Paths and credentials differ between machines that must agree on the hash.
        may_be_path = self._origin is ValueOrigin.COMPUTED and value[:1] == "/"
        is_path = may_be_path and os.path.isdir("/" + value.split("/")[1])
        return {"opaque": "local"} if is_path or value in self._secrets else str(value)

    def _unknown(self, value: Any, where: str) -> Any:
        if self._origin is not ValueOrigin.COMPUTED and (state := _random_state(value)):
            return {"random": hashlib.sha256(repr(state).encode()).hexdigest()}
        if self._origin is ValueOrigin.SOURCELESS:
            return super()._unknown(value, where)
        return {"opaque": type(value).__name__}


def fingerprint(value: Any, origin: ValueOrigin) -> str:
    """Digest a global's value, with code by name only: enough to check that two processes agree on it."""
    origin = ValueOrigin.PATCHED if origin is ValueOrigin.SOURCELESS else origin
    encoder = ConstantEncoder(lambda code: code.__name__, lambda _: None, origin)
    return digest(encoder.encode(value, "a constant"))


def _random_state(value: Any) -> Any:
    if type(value) is random.Random:
        return value.getstate()
    if type(value).__module__.startswith("numpy.random"):
        state = value.__getstate__() or value.bit_generator.state
        return pickle.dumps(state)
    return None


def is_defined_in_a_file(value: Any) -> bool:
    """Whether a function is importable from a file, so that its source or library name identifies it."""
    return is_found_by_name(value) and hasattr(sys.modules.get(value.__module__), "__file__")


def is_found_by_name(value: Any) -> bool:
    """Whether looking up `value`'s module and qualified name gives `value` back."""
    module, name = _name(value)
    found: Any = sys.modules.get(module or type(value).__module__)
    for part in (name or "<nameless>").split("."):
        found = getattr(found, part, None)
    return found is value or (isinstance(found, StepFunction) and found.body is value)


def is_project_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    path = getattr(module, "__file__", None)
    return in_project(path) if path else cls.__module__.partition(".")[0] not in sys.stdlib_module_names


def _name(value: Any) -> tuple[str | None, str | None]:
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return getattr(value, "__module__", None), name


def _hashed_attributes(value: Any) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(value)}
    attributes = {name: getattr(value, name, None) for name in fields}
    # Extra attributes from `__post_init__` count too, but cached properties do not.
    for name, item in getattr(value, "__dict__", {}).items():
        if not isinstance(getattr(type(value), name, None), functools.cached_property):
            attributes[name] = item
    return {
        name: item for name, item in attributes.items() if name not in fields or is_hashed(fields[name], item)
    }
