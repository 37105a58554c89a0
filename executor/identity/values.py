"""Encodes values as canonical, type-tagged JSON for hashing.

None, booleans, numbers, strings and lists encode as themselves. Everything else is an object keyed by a
tag, so no two different values share an encoding. The tags are hashed: never change them.
"""

import argparse
import contextlib
import dataclasses
import datetime
import functools
import hashlib
import inspect
import os
import random
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import PurePath
from typing import Any

from executor.declare.arguments import MAX_DEPTH, is_hashed, is_instance_of_dataclass
from executor.declare.sources import Source
from executor.declare.steps import StepFunction
from executor.errors import UsageError
from executor.identity import objects, paths
from executor.identity.objects import without_caches
from executor.identity.snapshot import in_project
from executor.store.artifacts import Artifact
from executor.store.digests import canonical, digest
from stepwell_common.secrets import MASK
from stepwell_common.variables import is_secret_variable

_HASHED_AS_TEXT = (complex, range, datetime.date, datetime.time, datetime.timedelta)
_HASHED_AS_TEXT_BY_NAME = {("decimal", "Decimal"), ("fractions", "Fraction")}
_MIN_SECRET_LENGTH = 8  # A shorter value could match ordinary text.
_NOT_ARGUMENTS = {
    os.PathLike: "Pass Source(path) to depend on the file's content, or str(path) for its name alone.",
    Iterator: "Pass a list of its items.",
    random.Random: "Pass a seed, and make the generator inside the step.",
}

type Encode = Callable[[Any], Any]


class Encoder:
    """Encodes step arguments, and refuses what it cannot encode reliably.

    Its callbacks encode a function's or class's source (`code`), the methods of a dataclass or enum
    (`methods`), and a dependency (`artifact`).
    """

    def __init__(self, code: Encode, methods: Encode, artifact: Encode) -> None:
        self._code, self._methods, self._artifact = code, methods, artifact
        self._enclosing: list[int] = []
        self._is_indirect = False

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
        values = closure_of(function)
        if defaults:
            given = {"(defaults)": function.__defaults__, "(keyword defaults)": function.__kwdefaults__}
            values |= {name: value for name, value in given.items() if value}
        if "__file__" not in function.__globals__:  # In a file, the assignment is hashed instead.
            values |= {f".{name}": value for name, value in vars(function).items() if name[:2] != "__"}
        with self._indirectly():
            return {
                name: self.encode(value, f"{name!r}, captured by {where}") for name, value in values.items()
            }

    @contextlib.contextmanager
    def _indirectly(self) -> Iterator[None]:
        """Allow the paths and handles that closures and objects hold, though no argument may be one."""
        was, self._is_indirect = self._is_indirect, True
        try:
            yield
        finally:
            self._is_indirect = was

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
            pairs = [[self.encode(key, where), self.encode(value[key], f"{where}[{key!r}]")] for key in value]
            is_plain = cls in (dict, types.MappingProxyType)
            return {"dict": pairs} | ({} if is_plain else self._dict_subclass(value, where))
        if cls in (bytes, bytearray):
            return {"bytes": hashlib.sha256(value).hexdigest()}
        if cls.__module__ == "numpy.dtypes":
            return {"dtype": str(value)}
        if cls in _HASHED_AS_TEXT or cls is datetime.datetime or _name(cls) in _HASHED_AS_TEXT_BY_NAME:
            return {cls.__name__: str(value)}
        if callable(value) and (encoded := self._callable(value, where)):
            return encoded
        if not self._is_indirect:
            _check_argument(value, where)
        with self._indirectly():
            return self._object(value, where)

    def _dict_subclass(self, value: Any, where: str) -> dict[str, Any]:
        with self._indirectly():
            rest = self._record(type(value), dict_state(value), where)
        return {"type": rest.pop("type")} | ({"state": rest} if any(rest.values()) else {})

    def _record(self, cls: type, fields: dict[str, Any], where: str) -> Any:
        encoded = {name: self.encode(value, f"{where}.{name}") for name, value in fields.items()}
        methods = self._methods(cls)
        return {"type": cls.__name__, "fields": encoded} | ({"code": methods} if methods else {})

    def _callable(self, value: Any, where: str) -> Any:
        if isinstance(value, StepFunction):
            return {"step function": value.version or self.encode(value.body, where), "name": value.__name__}
        if isinstance(value, functools.partial):
            flags = value.func.__code__.co_flags if inspect.isfunction(value.func) else 0
            order = list if flags & inspect.CO_VARKEYWORDS else sorted  # Only `**kwargs` can see the order.
            parts = [value.func, list(value.args), dict(order(value.keywords.items()))]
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
        cls = type(value)
        if isinstance(value, PurePath):
            return {"path": self._text(str(value))}
        if isinstance(value, re.Pattern):
            return {"pattern": [self.encode(value.pattern, where), value.flags]}
        if isinstance(value, types.ModuleType):
            return {"module": self._code(value)}
        if cls.__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
            return {"array": objects.array_parts(value)}
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            return self._record(cls, vars(value), where)
        if hasattr(value, "__dict__") and all(map(is_project_class, cls.__mro__[:-1])):
            return self._record(cls, objects.attributes_of(value), where)
        if objects.is_handle(value):
            own = _own_attributes(value)
            return self._record(cls, own, where) if own else {"opaque": cls.__name__}
        return self._foreign(value, where)

    def _foreign(self, value: Any, where: str) -> Any:
        """Encode an object of a library's class. Only a model's fields are shown: the rest may be huge."""
        if objects.is_model(value):
            return self._record(type(value), objects.parts_of(value), where)
        inputs: list[Any] = []

        def slot(artifact: Artifact) -> Any:
            inputs.append(self._artifact(artifact))
            return {"input": len(inputs)}

        encoded = ContentEncoder(self._code, self._methods, slot).encode(value, where)
        return encoded | ({"inputs": inputs} if inputs else {})


class ContentEncoder(Encoder):
    """Encodes all of a value but its secrets. Paths inside the project are relative to the module `file`."""

    def __init__(
        self, code: Encode, methods: Encode, artifact: Encode | None = None, file: str | None = None
    ) -> None:
        super().__init__(code, methods, artifact or self._undeclared)
        self._is_indirect, self._file, self._secrets = True, file, secret_values()
        self._seen: dict[int, tuple[Any, Any]] = {}  # It holds each object, so that no id is used twice.
        self._handles = 0
        self._unreadable: list[str] = []
        self._is_outermost = True

    def _text(self, value: str) -> Any:
        text = masked(value, self._secrets)
        return {"location": paths.portable(text, self._file)} if paths.is_absolute_path(text) else text

    def _undeclared(self, artifact: Artifact) -> Any:
        """A step cannot read an artifact that is not its argument, except by a source's location."""
        return {"artifact": self._text(artifact.location) if isinstance(artifact, Source) else None}

    def _object(self, value: Any, where: str) -> Any:
        self._handles += objects.is_handle(value)
        return super()._object(value, where)

    def _foreign(self, value: Any, where: str) -> Any:
        if id(value) not in self._seen:
            content = self._whole(value, where) if self._is_outermost else self._content(value, where)
            self._seen[id(value)] = value, {"object": type(value).__name__, "content": content}
        return self._seen[id(value)][1]

    def _whole(self, value: Any, where: str) -> str | None:
        """Refuse an object with unreadable parts, unless it holds handles too, as a client does."""
        self._is_outermost, self._handles, self._unreadable = False, 0, []
        content = self._content(value, where)
        self._is_outermost = True
        if self._unreadable and not self._handles:
            fix = "Make it inside the step, from plain values or a Source."
            raise UsageError(f"Cannot hash {self._unreadable[0]} does not reveal its content. {fix}")
        return content

    def _content(self, value: Any, where: str) -> str | None:
        cls = type(value)
        try:
            parts = objects.parts_of(value)
        except objects.Unreadable:
            self._unreadable.append(f"{where}: a {cls.__name__}")
            return None
        library = None if is_project_class(cls) else cls.__module__.partition(".")[0]
        return digest([library, self._record(cls, parts, where)])


def _check_argument(value: Any, where: str) -> None:
    fixes = [fix for cls, fix in _NOT_ARGUMENTS.items() if isinstance(value, cls)]
    if fixes or objects.is_handle(value):
        fix = fixes[0] if fixes else "Make it inside the step, and pass its settings."
        raise UsageError(f"Cannot hash {where}: a {type(value).__name__} has no reliable identity. {fix}")


def dict_state(value: Any) -> dict[str, Any]:
    """What an instance of a subclass of dict holds besides its items."""
    state = {name: item for name, item in objects.attributes_of(value).items() if name not in value}
    factory = value.default_factory if isinstance(value, defaultdict) else None
    return state | ({"default_factory": factory} if factory else {})


def _own_attributes(handle: Any) -> dict[str, Any]:
    """The attributes that the project's subclass adds to a handle, such as a client's model and prompt."""
    members = (each for cls in filter(is_project_class, type(handle).__mro__) for each in vars(cls).values())
    names = {name for each in members if inspect.isfunction(each) for name in each.__code__.co_names}
    return {name: item for name, item in vars(handle).items() if name in names} if names else {}


def secret_values() -> tuple[str, ...]:
    return _secrets_among(tuple(os.environb.items()))


@functools.lru_cache(maxsize=1)
def _secrets_among(environment: tuple[tuple[bytes, bytes], ...]) -> tuple[str, ...]:
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment}
    found = {value for name, value in variables.items() if is_secret_variable(name, value)}
    return tuple(
        sorted((value for value in found if len(value) >= _MIN_SECRET_LENGTH), key=len, reverse=True)
    )


def masked(text: str, secrets: tuple[str, ...]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return str(text)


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


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    empty = types.CellType()
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if name != "__class__" and cell != empty}


def _name(value: Any) -> tuple[str | None, str | None]:
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return getattr(value, "__module__", None), name


def _hashed_attributes(value: Any) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(value)}
    attributes = {name: getattr(value, name, None) for name in fields}
    attributes |= without_caches(value, getattr(value, "__dict__", {}))  # `__post_init__` may add some.
    return {
        name: item for name, item in attributes.items() if name not in fields or is_hashed(fields[name], item)
    }
