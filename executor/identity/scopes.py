"""What the names mean in a module's top level or a function's body, and which of its statements have run."""

import ast
import builtins
import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

from executor.identity import library_state, live, syntax
from executor.identity.modules import Module
from executor.identity.resolver import Global, Resolver, Target
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import DottedName

_SCALARS = (bool, int, float, str, type(None))
_UNKNOWN = object()


class Scope:
    """A module's top level or, with `function`, a function's body. `values` are a running one's locals."""

    def __init__(
        self,
        module: Module,
        resolver: Resolver,
        function: syntax.Function | None = None,
        values: Mapping[str, Any] | None = None,
    ) -> None:
        self.module, self.function, self.values, self._resolver = module, function, values or {}, resolver
        self.locals: set[str] = set()
        # The statements that give a library's object a name. A copy of that object would not do.
        self.aliases: dict[str, ast.stmt] = {}
        self._targets: dict[str, tuple[syntax.Import | str, ...]] = {}
        nodes = [node for each in (function or module.tree).body for node in syntax.at_import_time(each)]
        if function:
            self.locals = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
            self.locals |= {name for node in nodes for name in bound_by(node)}
            self.locals -= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        for node in sorted((each for each in nodes if isinstance(each, ast.stmt)), key=lambda s: s.lineno):
            for name, origin in syntax.imports(node, module.package) if function else ():
                self.aliases[name], self._targets[name] = node, (origin,)
            match node:
                case ast.Assign(targets=[ast.Name(name)], value=value) if found := self.library_name(value):
                    self.aliases[name], self._targets[name] = node, (found,)

    def resolve(self, dotted: DottedName) -> list[Target]:
        if not dotted:
            return []
        for origin in self._targets.get(dotted[0], ()):
            if isinstance(origin, str):
                return [".".join((origin, *dotted[1:]))]
            return self._resolver.follow(origin, dotted[1:])
        if dotted[0] in self.locals:
            return []
        found = self._resolver.resolve(self.module, dotted)
        is_builtin = hasattr(builtins, dotted[0])
        return [
            each.replace("*", ".".join(dotted)) if isinstance(each, str) else each
            for each in found
            if not (is_builtin and isinstance(each, str) and each.endswith("*"))
        ]

    def library_name(self, node: ast.expr) -> str | None:
        """The dotted name of the library's own object that `node` gives, as `decimal.getcontext()` does."""
        if dotted := syntax.dotted_name(node):
            return next((each for each in self.resolve(dotted) if isinstance(each, str)), None)
        match node:
            case ast.Attribute(value, attribute):
                return (owner := self.library_name(value)) and f"{owner}.{attribute}"
            case ast.Subscript(value):
                return None if (owner := self.library_name(value)) in ("os.environ", "sys.argv") else owner
            case ast.Call(function, arguments) if name := self.library_name(function):
                is_getter = name.rpartition(".")[2].startswith("get") and not arguments
                return name if is_getter or name.startswith(("logging.getLogger", "unittest.mock.")) else None
        return None

    def folded[T: ast.AST](self, node: T, fields: bool) -> T:
        """Put into `node` the scalars that its source does not show: locals, variables and the like.

        With `fields`, `args.seed` is replaced too, so that the rest of `args` does not count.
        """
        scope, stored = self, {name for part in ast.walk(node) for name in bound_by(part)}

        class Folder(ast.NodeTransformer):
            def visit(self, part: ast.AST) -> Any:
                if isinstance(part, syntax.Definition | ast.Lambda):  # It runs later, with names of its own.
                    return part
                is_read = isinstance(part, ast.expr) and isinstance(
                    getattr(part, "ctx", None), ast.Load | None
                )
                if is_read and stored.isdisjoint(syntax.root(part)[:1]):
                    with contextlib.suppress(Exception):
                        if type(value := scope._value(part, fields)) in _SCALARS:
                            return ast.copy_location(ast.Constant(value), part)
                return self.generic_visit(part)

        return Folder().visit(node)

    def _value(self, node: ast.AST, fields: bool) -> Any:
        match node:
            case ast.Subscript(owner, ast.Constant(str(key))) if self.library_name(owner) == "os.environ":
                return _UNKNOWN if _is_hidden(key) else os.environ[key]
            case ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn() as test], [owner]):
                if self.library_name(owner) == "os.environ" and not _is_hidden(key):
                    return (key in os.environ) == isinstance(test, ast.In)
            case ast.Call(function, [ast.Constant(str(key)), *default], []):
                if self.library_name(function) in ("os.getenv", "os.environ.get") and not _is_hidden(key):
                    is_set = key in os.environ
                    return os.environ[key] if is_set else next(map(ast.literal_eval, default), None)
            case ast.Subscript(owner, ast.Constant(int(key))) if self.library_name(owner) == "sys.argv":
                return sys.argv[key] if key else _UNKNOWN
            case ast.Name() | ast.Attribute() | ast.Subscript():
                value = self._variable(node, fields, is_whole=True)
                return _UNKNOWN if isinstance(value, str) and os.path.isabs(value) else value
        return _UNKNOWN

    def _variable(self, node: ast.AST, fields: bool, is_whole: bool = False) -> Any:
        """Look up a variable, or a field of one. Raises if it is anything else."""
        match node:
            case ast.Name(name) if name in self.locals:
                value = self.values[name]
            case ast.Name(name):
                (target,) = self._resolver.resolve(self.module, (name,))
                if not isinstance(target, Global) or live.literal_of(target) is not live.NO_LITERAL:
                    raise LookupError
                # The hash has the live values of a script's globals in any case.
                if not (self.module.importable or (fields and not is_whole)):
                    raise LookupError
                value = (self.module.namespace or {})[name]
            case ast.Attribute(owner, name):
                value = getattr(self._variable(owner, fields), name)
            case ast.Subscript(owner, ast.Constant(key)):
                value = self._variable(owner, fields)[key]
            case _:
                raise LookupError
        if isinstance(value, ModuleType):
            raise LookupError
        return value


def _is_hidden(variable: str) -> bool:
    return library_state.never_counts(variable, os.environ.get(variable))


def bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, syntax.Definition):
        yield node.name
    yield from (name for name, _ in syntax.imports(node, ""))


def blocks_of(statement: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """Each block of an `if`, a loop, a `with` and so on, as the node and the attribute that hold it."""
    if not isinstance(statement, syntax.Definition):
        clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        for node in [statement, *clauses]:
            yield from ((node, name) for name in ("body", "orelse", "finalbody") if getattr(node, name, None))


def running_frames(snapshot: Snapshot) -> Iterator[tuple[Module, FrameType]]:
    """The calls by which the script's top level has come to launch, outermost first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        frames, frame = [frame, *frames], frame.f_back
    for frame in frames if snapshot.script() else ():
        is_from_file = frame.f_code.co_filename == frame.f_globals.get("__file__")
        if is_from_file and (module := snapshot.module_of(frame.f_globals)):
            yield module, frame


def before_line(block: Sequence[ast.stmt], line: int) -> Iterator[ast.stmt]:
    """The statements of `block` on the way to `line`, with those of the blocks that enclose it."""
    for statement in block:
        if (statement.end_lineno or 0) < line:
            yield statement
            continue
        for node, name in blocks_of(statement):
            if (inner := getattr(node, name))[0].lineno <= line <= inner[-1].end_lineno:
                yield from before_line(inner, line)
        return
