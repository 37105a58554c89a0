"""Matches the live objects in this process to their source in the snapshot."""

import ast
import functools
import inspect
import linecache
import sys
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from executor.errors import UsageError
from executor.identity import notebook, syntax
from executor.identity.modules import Module
from executor.identity.outlines import ValueOrigin, fingerprint
from executor.identity.resolver import Global
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import DottedName
from executor.identity.values import is_found_by_name

NO_LITERAL = object()
_GENERATED_ATTRIBUTES = ("_abc_impl", "_fields", "_field_defaults")
_GENERATORS = ("collections", "namedtuple_", "dataclasses", "enum", "typing", "reprlib")


def value_of(holder: Global) -> Any:
    return look_up(holder.module.namespace or {}, holder.name)


def look_up(namespace: dict[str, Any], dotted: str) -> Any:
    """The value of a global, or of an attribute such as `Judge.prompt`. None if there is none."""
    name, *attributes = dotted.split(".")
    found = namespace.get(name)
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return found


def assign(module: types.ModuleType, dotted: str, value: Any) -> None:
    """Set what `look_up` reads."""
    path, _, name = dotted.rpartition(".")
    owner: Any = look_up(vars(module), path) if path else module
    owner = getattr(owner, "__func__", owner)

    def merged(old: Any, new: Any) -> Any:  # A default that is a sentinel must stay the same object.
        return old if fingerprint(old, ValueOrigin.CONTENT) == fingerprint(new, ValueOrigin.CONTENT) else new

    if name == "__defaults__":
        value = tuple(map(merged, owner.__defaults__, value))
    elif name == "__kwdefaults__":
        value = {key: merged(owner.__kwdefaults__[key], item) for key, item in value.items()}
    setattr(owner, name, value)


def find_global(snapshot: Snapshot, module: Module, dotted: DottedName) -> Global | None:
    """Find the live global that `dotted` reads in `module`, if any."""
    for name, following in zip(dotted, (*dotted[1:], None), strict=True):
        if module.namespace is None or name not in module.namespace or name.startswith("__"):
            return None
        value = module.namespace[name]
        inner = snapshot.module_of(vars(value)) if isinstance(value, types.ModuleType) else None
        if not (inner and following):
            break
        module = inner
    return Global(module, name)


def literal_of(target: Global) -> Any:
    """The value of a global that is defined by a single literal assignment, or else NO_LITERAL."""
    match target.module.bindings[target.name]:
        case [ast.Assign(targets=[ast.Name()], value=value) | ast.AnnAssign(value=ast.expr() as value)]:
            try:
                return ast.literal_eval(value)
            except (ValueError, TypeError):
                pass
    return NO_LITERAL


def may_differ(target: Global, holder: Global) -> bool:
    """Whether the live value of `target`, as `holder` sees it, may differ from what the source says."""
    statements, value = target.module.bindings[target.name], value_of(holder)
    if all(isinstance(statement, syntax.Definition) for statement in statements):
        decorated = any(getattr(statement, "decorator_list", None) for statement in statements)
        is_outdated = value is not (target.module.namespace or {}).get(target.name, value)
        if isinstance(value, types.FunctionType) and not target.module.importable and not decorated:
            is_outdated |= not _matches_source(value.__code__, target.module)
        return is_outdated or (not decorated and getattr(value, "__name__", None) != target.name)
    literal = literal_of(target)
    return type(literal) is not type(value) or literal is NO_LITERAL or literal != value


def source_of(code: types.CodeType, module: Module) -> ast.AST:
    in_file = module.path is not None
    tree = module.tree if in_file else ast.parse("".join(linecache.getlines(code.co_filename)))
    node = syntax.find_function(tree, code)
    if node is None and not in_file and not (node := notebook.function_source(code, module.namespace or {})):
        raise UsageError(f"Cannot find the source of {code.co_name}. Define it in a file or a notebook cell.")
    if node is None or not _matches_source(code, module):
        raise UsageError(
            f"{module.path} has changed since {code.co_name} was imported from it. "
            "Restart Python, or reload the module and import the name again."
        )
    return node


def field_names(cls: type) -> set[str]:
    """The per-instance attributes of a dataclass, named tuple or enum."""
    fields = getattr(cls, "__dataclass_fields__", {})
    own = {name for name, field in fields.items() if "ClassVar" not in str(field.type)}
    return {*own, *getattr(cls, "__members__", ()), *getattr(cls, "_fields", ())}


def declared_fields(cls: type) -> list[list[Any]]:
    """The fields of a dataclass-like class, in order and with their defaults."""
    if not (inspect.get_annotations(cls) or "_fields" in vars(cls)):
        return []
    try:
        parameters = inspect.signature(cls).parameters.values()
    except ValueError:  # A TypedDict has no signature.
        return []
    return [[each.name, *([] if each.default is each.empty else [each.default])] for each in parameters]


def user_members(cls: type) -> Iterator[tuple[str, Any]]:
    """The members of a class that its author wrote, without those that `dataclass` or `Enum` generate."""
    for name, member in sorted(vars(cls).items()):
        for part in _unwrapped(member):
            if isinstance(part, types.FunctionType):
                if not is_generated(part):
                    yield name, part
            elif part is not None and not (name[0] == name[-1] == "_" or name in _GENERATED_ATTRIBUTES):
                yield name, part
    for name, field in vars(cls).get("__dataclass_fields__", {}).items():
        if callable(field.default_factory):
            yield name, field.default_factory


def class_body(cls: type, module: Module) -> list[ast.stmt]:
    """The statements of a class, or none if its source cannot be found by its name."""
    if "<locals>" not in cls.__qualname__ and not is_found_by_name(cls):
        return []
    body: list[ast.stmt] = module.tree.body
    for name in cls.__qualname__.replace(".<locals>", "").split("."):
        scopes = [n for s in body for n in syntax.at_import_time(s) if isinstance(n, syntax.Definition)]
        body = [statement for scope in scopes if scope.name == name for statement in scope.body]
    return body


def class_attributes(cls: type, module: Module, skipping: set[str]) -> list[ast.stmt]:
    """A class body's assignments and decorated members, whose source says more than their live values."""

    def counts(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
            return getattr(target, "id", None) not in skipping
        return bool(getattr(statement, "decorator_list", None))

    return list(filter(counts, class_body(cls, module)))


def module_of_class(snapshot: Snapshot, cls: type) -> Module | None:
    owner = sys.modules.get(cls.__module__)
    return snapshot.module_of(vars(owner)) if owner else None


def _matches_source(code: types.CodeType, module: Module) -> bool:
    # Other loaders, such as pytest's, rewrite the code on import, so it cannot be compared.
    as_written = module.path and type((module.namespace or {}).get("__loader__")) is SourceFileLoader
    return not as_written or code in syntax.nested_code(module.code)


def _unwrapped(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [member.fget, member.fset, member.fdel]
    if isinstance(member, functools.cached_property | functools.singledispatchmethod):
        return [member.func]
    member = getattr(member, "__func__", member)
    return [member if isinstance(member, types.FunctionType) else getattr(member, "__wrapped__", member)]


def is_generated(function: types.FunctionType) -> bool:
    origin = function.__globals__.get("__name__", "")
    return function.__code__.co_filename.startswith(("<string>", "<attrs")) or origin.startswith(_GENERATORS)
