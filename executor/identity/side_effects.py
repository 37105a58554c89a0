"""Finds the statements of the top level whose side effects a step can depend on.

Examples: filling a table, registering a plug-in, patching a class, seeding or configuring a library.
Statements after the call that launches the graph never count.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

from executor.errors import UsageError
from executor.identity import syntax
from executor.identity.library_state import LibraryChange
from executor.identity.modules import Module
from executor.identity.resolver import Global, Resolver, Target
from executor.identity.scopes import Scope, before_line, running_frames
from executor.identity.slicing import Slice, Slicer
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import DottedName

_LOGGING_CALLS = {"debug", "info", "warning", "error", "exception", "critical", "log", "print", "setLevel"}
_REGISTERS_SUBCLASSES = re.compile(rb"__init_subclass__|metaclass")

type _Ran = tuple[Module, ast.stmt, "SideEffect | None"]


@dataclass(frozen=True, eq=False)
class SideEffect:
    module: Module
    statement: ast.stmt
    changes: frozenset[Global]
    bases: frozenset[Global]  # Of the classes that it defines, which `__subclasses__()` would find.
    slice: Slice | None
    narrow_slice: Callable[[], Slice | None]  # With `args.seed` as a value, apart from the rest of `args`.
    is_in_script: bool  # Or in a function on the way from the script to the launch.
    is_in_function: bool

    @property
    def library(self) -> Iterable[LibraryChange]:
        return self.slice.library if self.slice else ()

    @property
    def changes_imported_code(self) -> bool:
        """Whether it patches a class or function of another module, which no live value would reveal."""
        others = [t for t in self.changes | self.bases if t.module is not self.module]
        return any(
            isinstance(s, syntax.Definition) for t in others for s in t.module.bindings.get(t.name, ())
        )

    @property
    def is_plain_subclass(self) -> bool:
        """Whether it is a script's class that only has to exist, since defining it runs no hook."""
        is_class = isinstance(self.statement, ast.ClassDef) and not self.statement.decorator_list
        return is_class and not (self.module.importable or self.changes or self.library)


class TopLevelEffects:
    """The side effects of each module. Create it during a launch: the stack says how far the script got."""

    def __init__(self, snapshot: Snapshot, resolver: Resolver) -> None:
        self._snapshot, self._resolver, self._slicer = snapshot, resolver, Slicer(resolver)
        self.running = functools.cache(lambda: [*snapshot.loaded(), *snapshot.script()])
        self.as_run = functools.cache(lambda: list(self._as_run()))
        self._on_import = functools.cache(self._analyse_module)

    def of(self, module: Module) -> list[SideEffect]:
        ran = [effect for owner, _, effect in self.as_run() if owner is module and effect]
        is_script = module in self._snapshot.script()
        return ran if is_script else [*filter(None, (each[2] for each in self._on_import(module))), *ran]

    def effects(self) -> list[SideEffect]:
        """Those of the script and of all that it has imported."""
        return [effect for module in self.running() if not is_a_test(module) for effect in self.of(module)]

    def _as_run(self) -> Iterator[_Ran]:
        """The statements that the script has run, with those of the functions that are launching."""
        frames = list(running_frames(self._snapshot))
        for script in self._snapshot.script():
            if not any(module is script and _is_top_level(frame) for module, frame in frames):
                yield from self._analyse_module(script, is_in_script=True)  # Another thread is launching.
        for module, frame in frames:
            if _is_top_level(frame) and module in self._snapshot.script():
                statements = before_line(list(module.statements_as_a_script()), frame.f_lineno)
                yield from self._analyse(Scope(module, self._resolver), statements, True)
            elif isinstance(function := syntax.find_function(module.tree, frame.f_code), syntax.Function):
                scope = Scope(module, self._resolver, function, dict(frame.f_locals))
                yield from self._analyse(scope, before_line(function.body, frame.f_lineno), True)

    def _analyse_module(self, module: Module, is_in_script: bool = False) -> list[_Ran]:
        try:
            statements = module.statements if module.importable else list(module.statements_as_a_script())
        except UsageError:  # A syntax error matters only to a step that uses the file.
            return []
        ends = (i for i, each in enumerate(statements) if self._resolver.launches_graph(module, each))
        return list(
            self._analyse(Scope(module, self._resolver), statements[: next(ends, None)], is_in_script)
        )

    def _analyse(self, scope: Scope, statements: Iterable[ast.stmt], is_in_script: bool) -> Iterator[_Ran]:
        module, seeded = scope.module, False
        for statement in statements:
            sliced = functools.partial(self._slicer.slice, statement, scope, seeded)
            found, nodes = sliced(), list(syntax.at_import_time(statement))
            bases = frozenset(_bases(module, nodes, self._resolver))
            if scope.function:
                changes = found.written if found else set()
            else:
                changes = _changed_by(module, nodes, self._resolver, frozenset())
            library = found.library if found else ()
            seeded |= any(change.seeded for change in library)
            narrow = functools.cache(functools.partial(sliced, fields=True))
            effect = SideEffect(
                module,
                statement,
                frozenset(changes),
                bases,
                found,
                narrow,
                is_in_script,
                bool(scope.function),
            )
            yield module, statement, effect if changes or bases or library else None


def is_a_test(module: Module) -> bool:
    """Whether pytest collected it. Which other tests are loaded must not change a hash."""
    return "@pytest_ar" in (module.namespace or ())


def _is_top_level(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _bases(module: Module, nodes: list[ast.AST], resolver: Resolver) -> Iterator[Global]:
    names = (syntax.root(base) for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases)
    return (
        each for name in names if name for each in resolver.resolve(module, name) if isinstance(each, Global)
    )


def _changed_by(
    module: Module, nodes: list[ast.AST], resolver: Resolver, callers: frozenset[Global]
) -> set[Global]:
    """The globals of the project that `nodes` may change."""

    def targets_of(dotted_names: Iterator[DottedName]) -> Iterator[Target]:
        return (target for dotted in dotted_names if dotted for target in resolver.resolve(module, dotted))

    written = targets_of(_written(nodes, bool(callers)))
    changed = {target for target in written if isinstance(target, Global)}
    for base in _bases(module, nodes, resolver):
        if _REGISTERS_SUBCLASSES.search(base.module.source):
            changed.add(base)
    for call in _calls_for_effect(nodes):
        for function in targets_of(iter([syntax.root(call)])):
            if isinstance(function, Global) and function not in callers:
                for statement in function.module.bindings[function.name]:
                    if isinstance(statement, syntax.Definition):
                        body = list(ast.walk(statement))
                        changed |= _changed_by(function.module, body, resolver, callers | {function})
                        arguments = getattr(call, "args", ()) if _writes_to_an_argument(body) else ()
                        given = map(syntax.dotted_name, arguments)
                        changed |= {target for target in targets_of(given) if isinstance(target, Global)}
    return changed


def _written(nodes: list[ast.AST], inside_function: bool) -> Iterator[DottedName]:
    """The names that `nodes` may mutate in place, or rebind from inside a function."""
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield syntax.root(node)
        elif isinstance(node, ast.Global) and inside_function:
            yield from ((name,) for name in node.names)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Attribute) and call.func.attr not in _LOGGING_CALLS:
                yield syntax.root(call.func.value)
            if syntax.callee(call)[-1:] in (("shuffle",), ("setattr",)) and call.args:
                yield syntax.root(call.args[0])
        elif isinstance(node, syntax.Definition):
            yield from (name[:-1] for name in map(syntax.callee, node.decorator_list))


def _calls_for_effect(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Expr):
            yield node.value
        elif isinstance(node, syntax.Definition):
            yield from node.decorator_list


def _writes_to_an_argument(body: list[ast.AST]) -> bool:
    arguments = {node.arg for node in body if isinstance(node, ast.arg)}
    return any(dotted[0] in arguments for dotted in _written(body, inside_function=False) if dotted)
