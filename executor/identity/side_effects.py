"""Finds top-level statements whose side effects a step depends on.

Examples: filling a table, registering a plug-in, patching a class, seeding or configuring a library.
Statements after the call that launches the graph never count.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from executor.errors import UsageError
from executor.identity import syntax
from executor.identity.modules import Module
from executor.identity.resolver import Global, Resolver, Target
from executor.identity.syntax import DottedName

# Only library calls with these names are assumed to change what the library computes.
_SETTERS = re.compile(
    r"(seed\w*|config\.update|\.(set|use|enable|disable)_\w+|environ\.(update|setdefault))$"
)
_LOGGING_CALLS = {"debug", "info", "warning", "error", "exception", "critical", "log", "print", "setLevel"}
_HARMLESS_MODULES = ("sys.", "executor.", "logging.", "warnings.")
_TRACKS_SUBCLASSES = re.compile(rb"__init_subclass__|__subclasses__|metaclass")
ENVIRONMENT = "os.environ"


@dataclass(frozen=True)
class SideEffect:
    module: Module
    statement: ast.stmt
    changes: frozenset[Target]

    @property
    def changes_a_library(self) -> bool:
        return any(isinstance(target, str) and target != ENVIRONMENT for target in self.changes)

    @property
    def changes_imported_code(self) -> bool:
        """Whether it patches a class or function of another module, which no live value would reveal."""
        others = [t for t in self.changes if isinstance(t, Global) and t.module is not self.module]
        return any(isinstance(s, syntax.Definition) for t in others for s in t.module.bindings[t.name])


def library_scope(name: str) -> str:
    """The library state that a dotted name is assumed to depend on: its top-level package, or os.environ."""
    return ENVIRONMENT if name.startswith((ENVIRONMENT, "os.getenv")) else name.partition(".")[0]


def side_effects_of(module: Module, resolver: Resolver) -> list[SideEffect]:
    effects = []
    try:
        statements = module.statements if module.importable else list(module.statements_as_a_script())
    except UsageError:  # A syntax error matters only to a step that uses the file.
        return []
    for statement in statements:
        if resolver.launches_graph(module, statement):
            break
        if changes := _changed_by(module, list(syntax.at_import_time(statement)), resolver, frozenset()):
            effects.append(SideEffect(module, statement, frozenset(changes)))
    return effects


def _changed_by(
    module: Module, nodes: list[ast.AST], resolver: Resolver, callers: frozenset[Global]
) -> set[Target]:
    def targets_of(dotted_names: Iterator[DottedName]) -> Iterator[Target]:
        return (target for dotted in dotted_names if dotted for target in resolver.resolve(module, dotted))

    written = targets_of(_written(nodes, bool(callers)))
    changed: set[Target] = {target for target in written if isinstance(target, Global)}
    for name in targets_of(_configured(nodes)):
        if isinstance(name, str) and not name.startswith(_HARMLESS_MODULES):
            changed.add(library_scope(name))
    bases = (syntax.root(base) for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases)
    project_bases = (base for base in targets_of(bases) if isinstance(base, Global))
    changed |= {base for base in project_bases if _TRACKS_SUBCLASSES.search(base.module.source)}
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


def _configured(nodes: list[ast.AST]) -> Iterator[DottedName]:
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield syntax.root(node)
        elif isinstance(node, ast.Expr) and _SETTERS.search(".".join(("", *syntax.callee(node.value)))):
            yield syntax.callee(node.value)


def _calls_for_effect(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Expr):
            yield node.value
        elif isinstance(node, syntax.Definition):
            yield from node.decorator_list


def _writes_to_an_argument(body: list[ast.AST]) -> bool:
    arguments = {node.arg for node in body if isinstance(node, ast.arg)}
    return any(dotted[0] in arguments for dotted in _written(body, inside_function=False) if dotted)
