"""Finds the values that a `def` or `class` statement computes on import, and that its source does not show.

Examples: `def f(prompt=open("p.txt").read())`, and `LR = float(os.environ["LR"])` in a class body.
"""

import ast
import contextlib
import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from executor.declare.steps import StepFunction
from executor.identity import syntax
from executor.identity.derivation import Derivations, assigned
from executor.identity.modules import Module
from executor.identity.objects import is_handle
from executor.identity.values import closure_of


class Computed(NamedTuple):
    name: str  # Dotted, such as `Judge.rate.prompt` for a method's default.
    value: Any
    stored_in: tuple[str, ...] = ()  # The dotted attributes by which a worker can be given the value.


class ComputedValues:
    """Walks one module's definitions, each beside its live object."""

    def __init__(self, derivations: Derivations, module: Module) -> None:
        self._derivations, self._module = derivations, module

    def of(self, node: ast.AST, value: Any, name: str, scope: Mapping[str, Any] = {}) -> Iterator[Computed]:
        """`node` must be stripped, so that unhashed settings and a step's own defaults are left out."""
        if not isinstance(node, syntax.Definition):
            return
        calls = [each for each in node.decorator_list if isinstance(each, ast.Call)]
        arguments = [part for call in calls for part in (*call.args, *(kw.value for kw in call.keywords))]
        given = [self._derivations.of_expression(each, self._module, scope) for each in arguments]
        if not all(given):
            yield Computed(f"{name}'s decorators", _closures(value))
        elif unexplained := self._unexplained(value, [each.actual for each in given if each]):
            yield Computed(f"{name}'s decorators", unexplained)
        if isinstance(node, ast.ClassDef):
            yield from self.in_class(node.body, value, name) if isinstance(value, type) else ()
        else:
            yield from self._defaults(node, value, name, scope)

    def in_class(self, body: list[ast.stmt], cls: type, name: str) -> Iterator[Computed]:
        bindings, scope, fields = defaultdict(list), vars(cls), _field_defaults(cls)
        for statement in body:
            for node in syntax.at_import_time(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    bindings[node.id].append(statement)
                elif isinstance(node, syntax.Definition) and node.name in scope:
                    yield from self.of(node, scope[node.name], f"{name}.{node.name}", scope)
        for attribute, statements in bindings.items():
            if attribute.startswith("__") and not attribute.endswith("__"):
                attribute = f"_{cls.__name__.lstrip('_')}{attribute}"
            path, expression = f"{name}.{attribute}", assigned(statements)
            if attribute in fields:
                if not (expression and self._is_pure(expression, scope)):
                    builders = f"{name}.__init__", f"{name}.__new__"
                    yield Computed(path, fields[attribute], _default_tables(*builders))
            elif attribute in scope and not self._is_shown(scope[attribute], expression, scope):
                yield Computed(path, scope[attribute], (path,))

    def _defaults(
        self, node: syntax.Function, value: Any, name: str, scope: Mapping[str, Any]
    ) -> Iterator[Computed]:
        positional = [*node.args.posonlyargs, *node.args.args][::-1]
        pairs = [
            *zip(positional, node.args.defaults[::-1], strict=False),
            *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
        ]
        impure = [each.arg for each, default in pairs if default and not self._is_pure(default, scope)]
        defaults = _parameter_defaults(getattr(value, "__func__", value)) if impure else {}
        if not defaults.keys() >= set(impure):  # A decorator hides the function.
            yield Computed(f"{name}'s decorators", _closures(value))
        for parameter in (each for each in impure if each in defaults and not is_handle(defaults[each])):
            tables = _default_tables(name, f"{name}.__wrapped__")
            yield Computed(f"{name}.{parameter}", defaults[parameter], tables)

    def _unexplained(self, value: Any, given: list[Any]) -> list[Any]:
        """What the project's wrappers captured, but for their arguments, literals and mutable caches."""
        found, snapshot = [], self._derivations.snapshot
        for wrapper in filter(inspect.isfunction, _layers(value)):
            if wrapper.__closure__ and (module := snapshot.module_of(wrapper.__globals__)):
                literals = [node.value for node in ast.walk(module.tree) if isinstance(node, ast.Constant)]
                found += [
                    item
                    for item in closure_of(wrapper).values()
                    if not (callable(item) or is_handle(item) or isinstance(item, dict | list | set))
                    and not any(
                        type(item) is type(each) and repr(item) == repr(each) for each in given + literals
                    )
                ]
        return found

    def _is_shown(self, value: Any, node: ast.expr | None, scope: Mapping[str, Any]) -> bool:
        return is_handle(value) or self._derivations.of_value(value, node, self._module, scope) is not None

    def _is_pure(self, node: ast.expr, scope: Mapping[str, Any]) -> bool:
        is_literal = isinstance(node, ast.Constant)
        return is_literal or self._derivations.of_expression(node, self._module, scope) is not None


def _default_tables(*functions: str) -> tuple[str, ...]:
    return tuple(f"{name}.{table}" for name in functions for table in ("__defaults__", "__kwdefaults__"))


def _parameter_defaults(function: Any) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}
    return {}


def _field_defaults(cls: type) -> dict[str, Any]:
    """The defaults that the maker of an enum, dataclass, named tuple or model takes out of its body."""
    if issubclass(cls, Enum):
        return {name: member.value for name, member in cls.__members__.items()}
    if dataclasses.is_dataclass(cls):
        return {
            field.name: field.default_factory if field.default is dataclasses.MISSING else field.default
            for field in dataclasses.fields(cls)
            if (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
        }
    if fields := vars(cls).get("__pydantic_fields__"):
        fields = fields | vars(cls).get("__private_attributes__", {})
        return {name: each.default for name, each in fields.items() if not _is_undefined(each.default)}
    if fields := vars(cls).get("__attrs_attrs__"):
        return {each.name: each.default for each in fields if not _is_undefined(each.default)}
    return getattr(cls, "_field_defaults", {})


def _is_undefined(default: Any) -> bool:
    return type(default).__name__ in ("PydanticUndefinedType", "_Nothing")


def _closures(value: Any) -> list[Any]:
    """What the decorators around a function have captured."""
    return [closure_of(layer) if inspect.isfunction(layer) else layer for layer in _layers(value)]


def _layers(value: Any) -> Iterator[Any]:
    """A decorated function's wrappers, from the outermost in."""
    value = value.body if isinstance(value, StepFunction) else getattr(value, "__func__", value)
    yield value
    if inspect.isfunction(value) and hasattr(value, "__wrapped__"):
        yield from _layers(value.__wrapped__)
