"""Decides whether the source alone determines a computed value, by computing it again.

`Path(__file__).parent / "data"` needs no more hashing than its statement, while `Path(args.data)` does. An
expression is run again only if all that it calls is known to be pure. When in doubt the answer is no, and the
live value is hashed.
"""

import ast
import copy
import dataclasses
import functools
import inspect
import os
import sys
import tempfile
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from executor.declare.sources import Source
from executor.errors import UsageError
from executor.identity import live, syntax
from executor.identity.modules import Module
from executor.identity.outlines import ValueOrigin, fingerprint, has_content
from executor.identity.resolver import Global, Resolver
from executor.identity.snapshot import Snapshot
from stepwell_common.secrets import MASK
from stepwell_common.variables import is_placement_variable, is_secret_variable

_ENVIRON, _GETENV = "os.environ", ("os.getenv", "os.environ.get")
# By top-level package. A change here reruns the steps that it concerns.
_PURE = {
    "builtins": "bool bytes dict float frozenset int len list max min object range round set sorted str sum "
    "tuple classmethod property staticmethod format join lower replace rstrip split strip upper",
    "pathlib": "Path PosixPath PurePath absolute as_posix cwd expanduser home joinpath resolve with_name "
    "with_suffix",
    "posixpath": "abspath basename dirname expanduser join normpath realpath",
    "posix": "fspath getcwd",
    "tempfile": "gettempdir",
    "collections": "Counter OrderedDict defaultdict deque",
    "functools": "partial",
    "re": "compile",
    "enum": "auto",
    "typing": "NewType TypeVar",
    "string": "Template",
    "random": "Random",
    "dataclasses": "field",
    "executor": "setting",
    "attr": "Factory attrib field",
    "pydantic": "ConfigDict Field PrivateAttr",
    "numpy": "default_rng",
    "jax": "jit",
    "jinja2": "Template",
}


class Derived(NamedTuple):
    """A value as this process computes it, and as it would be without secrets and placement variables."""

    actual: Any
    neutral: Any


class _Undetermined(Exception):
    pass


class Derivations:
    def __init__(self, snapshot: Snapshot, resolver: Resolver) -> None:
        self.snapshot, self.resolver = snapshot, resolver
        self._known: dict[Global, Derived | None] = {}

    def of_global(self, target: Global) -> Derived | None:
        """Derive a global that one assignment defines. None if that does not give its live value."""
        if target not in self._known:
            self._known[target] = None  # In case it refers to itself.
            expression = assigned(target.module.bindings.get(target.name, []))
            self._known[target] = self.of_value(live.value_of(target), expression, target.module)
        return self._known[target]

    def of_value(
        self, value: Any, expression: ast.expr | None, module: Module, scope: Mapping[str, Any] = {}
    ) -> Derived | None:
        """Derive `expression`. None if that does not give `value`."""
        if not (expression and (derived := self.of_expression(expression, module, scope))):
            return None
        # A new temporary folder has another name each time, and its name does not matter.
        is_scratch = any(syntax.callee(node)[-1:] == ("mkdtemp",) for node in ast.walk(expression))
        origin = ValueOrigin.COMPUTED if is_scratch else ValueOrigin.CONTENT
        try:
            found, actual, neutral = (fingerprint(each, origin) for each in (value, *derived))
        except UsageError:
            return None
        return Derived(value, value if neutral == found else derived.neutral) if actual == found else None

    def of_expression(self, node: ast.expr, module: Module, scope: Mapping[str, Any] = {}) -> Derived | None:
        """Evaluate `node` in `module`, inside a class with the attributes `scope`. None if it is impure."""
        try:
            actual = _Evaluation(self, module, scope, neutral=False).run(node)
        except Exception:
            return None
        try:
            return Derived(actual, _Evaluation(self, module, scope, neutral=True).run(node))
        except Exception:  # It needs a placement variable.
            return Derived(actual, MASK)

    def variables_in(self, statement: ast.stmt, module: Module) -> dict[str, str | None]:
        """The values of the environment variables that a statement names, if they count."""
        found = {}
        for node in ast.walk(statement):
            match node:
                case ast.Subscript(reader, ast.Constant(str(name))) | ast.Call(
                    reader, [ast.Constant(str(name)), *_]
                ):
                    if self.library_name(reader, module) in (_ENVIRON, *_GETENV) and _counts(name):
                        found[name] = os.environ.get(name)
        return found

    def library_name(self, node: ast.expr, module: Module) -> str | None:
        dotted = syntax.dotted_name(node)
        targets = self.resolver.resolve(module, dotted) if dotted else []
        return targets[0] if targets and isinstance(targets[0], str) else None


def assigned(statements: list[ast.stmt]) -> ast.expr | None:
    """The right-hand side, if `statements` are one plain assignment."""
    match statements:
        case [ast.Assign(targets=[ast.Name()], value=value) | ast.AnnAssign(value=value)]:
            return value
    return None


class _Evaluation(ast.NodeTransformer):
    """Evaluates an expression from its leaves up, replacing each name and call by a slot for its value."""

    def __init__(self, owner: Derivations, module: Module, scope: Mapping[str, Any], neutral: bool) -> None:
        self._owner, self._module, self._scope, self._neutral = owner, module, scope, neutral
        self._slots: dict[str, Any] = {}

    def run(self, node: ast.expr) -> Any:
        return self._evaluate(self.visit(copy.deepcopy(node)))

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)  # Its body is hashed as code.
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            raise _Undetermined
        return self._slot(self._named((node.id,)))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        dotted = syntax.dotted_name(node)
        return self._slot(self._named(dotted)) if dotted else self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if self._library_name(node.value) == _ENVIRON:
            return self._slot(self._variables(node.slice)[self._evaluate(node.slice)])
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._library_name(node.func) in _GETENV:
            variables = self._variables(node.args[0])
            node.func = self._slot(lambda key, default=None: variables.get(key, default))
            return self.generic_visit(node)
        if self._library_name(node.func) == "tempfile.mkdtemp":
            return self._slot(tempfile.gettempdir())
        if not _is_pure(function := self._evaluate(self.visit(node.func))):
            raise _Undetermined
        node.func = self._slot(function)
        self.generic_visit(node)
        if function.__name__ in ("resolve", "realpath"):
            self._check_links(
                function.__self__ if inspect.ismethod(function) else self._evaluate(node.args[0])
            )
        return node

    def _check_links(self, path: Any) -> None:
        """A link such as `/models/latest` is an input, unless it only leads to the module itself."""
        given, file = os.path.abspath(path), os.path.abspath(self._module.path or "")
        shared = os.path.commonpath([given, file])
        expected = os.path.join(os.path.realpath(shared), os.path.relpath(given, shared))
        if os.path.realpath(given) != os.path.normpath(expected):
            raise _Undetermined

    def _named(self, dotted: syntax.DottedName) -> Any:
        if dotted[0] in self._slots or dotted[0] in self._scope:
            return functools.reduce(getattr, dotted[1:], {**self._scope, **self._slots}[dotted[0]])
        targets = self._owner.resolver.resolve(self._module, dotted)
        if own := [target for target in targets if isinstance(target, Global)]:
            holder = live.find_global(self._owner.snapshot, self._module, dotted)
            assert holder
            rest = dotted[dotted.index(holder.name) + 1 :]
            return functools.reduce(getattr, rest, self._global(own[0], live.value_of(holder)))
        value = self._evaluate(ast.parse(".".join(dotted), mode="eval").body)
        names = [str(target) for target in targets if not str(target).endswith(".*")]
        if not (callable(value) or isinstance(value, Enum) or all(map(_is_constant, names))):
            raise _Undetermined
        return value

    def _global(self, target: Global, value: Any) -> Any:
        if value is live.value_of(target) and (derived := self._owner.of_global(target)):
            return derived.neutral if self._neutral else derived.actual
        if has_content(value):  # Which a reference from an assignment does not hash.
            raise _Undetermined
        return value

    def _variables(self, key: ast.expr) -> dict[str, str]:
        """The environment that a read of `key` sees. Only a variable that never counts may be read."""
        name = ast.literal_eval(key)
        if _counts(name):
            raise _Undetermined
        if (value := os.environ.get(name)) is None or (self._neutral and is_placement_variable(name)):
            return {}
        return {name: MASK if self._neutral else value}

    def _library_name(self, node: ast.expr) -> str | None:
        return self._owner.library_name(node, self._module)

    def _slot(self, value: Any) -> ast.Name:
        self._slots[name := f"<{len(self._slots)}>"] = value
        return ast.Name(name, ast.Load())

    def _evaluate(self, node: ast.expr) -> Any:
        code = compile(ast.fix_missing_locations(ast.Expression(node)), "<expression>", "eval")
        return eval(code, self._module.namespace or {}, self._slots)


def _counts(variable: str) -> bool:
    return not (is_placement_variable(variable) or is_secret_variable(variable, os.environ.get(variable)))


def _is_constant(name: str) -> bool:
    """Whether a library's value is the same in every process, as `math.pi` is and `sys.argv` is not."""
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names and package not in ("os", "sys")


def _is_pure(function: Any) -> bool:
    if isinstance(function, type) and issubclass(function, Source):
        return True
    if isinstance(function, type) and dataclasses.is_dataclass(function):
        factories = (field.default_factory for field in dataclasses.fields(function))
        runs_code = any(hasattr(factory, "__code__") for factory in factories)
        is_generated = live.is_generated(function.__init__)  # type: ignore[arg-type]
        return is_generated and not runs_code and not hasattr(function, "__post_init__")
    module = getattr(function, "__module__", None) or type(function.__self__).__module__
    return function.__name__ in _PURE.get(module.partition(".")[0], "").split()
