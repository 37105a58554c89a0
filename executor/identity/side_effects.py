"""Statements that a step depends on without naming them, because they change something that it does name.

These are a module's own top-level statements: filling a table, registering a plug-in, patching a class,
seeding or configuring a library. What follows the launch of the graph is no part of any step.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from executor.errors import UsageError
from executor.identity import syntax
from executor.identity.modules import Module
from executor.identity.resolver import Global, Resolver, Target
from executor.identity.syntax import Chain

# Of the calls that a module makes into a library, only these are taken to change what the library computes.
_CONFIGURES = re.compile(
    r"(seed\w*|config\.update|\.(set|use|enable|disable)_\w+|environ\.(update|setdefault))$"
)
_ONLY_REPORTS = {"debug", "info", "warning", "error", "exception", "critical", "log", "print", "setLevel"}
_CHANGES_NO_RESULT = ("sys.", "executor.", "logging.", "warnings.")
_SEES_ITS_SUBCLASSES = re.compile(rb"__init_subclass__|__subclasses__|metaclass")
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
        """Whether it changes a class or function of another module, which no live value would show."""
        others = [t for t in self.changes if isinstance(t, Global) and t.module is not self.module]
        return any(isinstance(s, syntax.Definition) for t in others for s in t.module.bindings[t.name])


def library_part(name: str) -> str:
    """The part of a library whose state a dotted name is taken to depend on."""
    return ENVIRONMENT if name.startswith((ENVIRONMENT, "os.getenv")) else name.partition(".")[0]


def effects_of(module: Module, names: Resolver) -> list[SideEffect]:
    effects = []
    try:
        statements = module.statements if module.importable else list(module.statements_as_a_script())
    except UsageError:  # A file that does not parse is an error only for a step that reaches it.
        return []
    for statement in statements:
        if names.launches(module, statement):
            break
        if changes := _changed_by(module, list(syntax.at_import_time(statement)), names, frozenset()):
            effects.append(SideEffect(module, statement, frozenset(changes)))
    return effects


def _changed_by(
    module: Module, nodes: list[ast.AST], names: Resolver, callers: frozenset[Global]
) -> set[Target]:
    def meanings(chains: Iterator[Chain]) -> Iterator[Target]:
        return (target for chain in chains if chain for target in names.resolve(module, chain))

    changed: set[Target] = {
        target for target in meanings(_written(nodes, bool(callers))) if isinstance(target, Global)
    }
    for name in meanings(_configured(nodes)):
        if isinstance(name, str) and not name.startswith(_CHANGES_NO_RESULT):
            changed.add(library_part(name))
    bases = (syntax.root(base) for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases)
    changed |= {
        t for t in meanings(bases) if isinstance(t, Global) and _SEES_ITS_SUBCLASSES.search(t.module.source)
    }
    for call in _calls_for_effect(nodes):
        for function in meanings(iter([syntax.root(call)])):
            if isinstance(function, Global) and function not in callers:
                for statement in function.module.bindings[function.name]:
                    if isinstance(statement, syntax.Definition):
                        body = list(ast.walk(statement))
                        changed |= _changed_by(function.module, body, names, callers | {function})
                        given = map(
                            syntax.chain, getattr(call, "args", ()) if _writes_to_an_argument(body) else ()
                        )
                        changed |= {target for target in meanings(given) if isinstance(target, Global)}
    return changed


def _written(nodes: list[ast.AST], inside_function: bool) -> Iterator[Chain]:
    """The names whose values `nodes` may change in place, or rebind from within a function."""
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield syntax.root(node)
        elif isinstance(node, ast.Global) and inside_function:
            yield from ((name,) for name in node.names)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Attribute) and call.func.attr not in _ONLY_REPORTS:
                yield syntax.root(call.func.value)
            if syntax.callee(call)[-1:] in (("shuffle",), ("setattr",)) and call.args:
                yield syntax.root(call.args[0])
        elif isinstance(node, syntax.Definition):
            yield from (name[:-1] for name in map(syntax.callee, node.decorator_list))


def _configured(nodes: list[ast.AST]) -> Iterator[Chain]:
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield syntax.root(node)
        elif isinstance(node, ast.Expr) and _CONFIGURES.search(".".join(("", *syntax.callee(node.value)))):
            yield syntax.callee(node.value)


def _calls_for_effect(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Expr):
            yield node.value
        elif isinstance(node, syntax.Definition):
            yield from node.decorator_list


def _writes_to_an_argument(body: list[ast.AST]) -> bool:
    arguments = {node.arg for node in body if isinstance(node, ast.arg)}
    return any(chain[0] in arguments for chain in _written(body, inside_function=False) if chain)
