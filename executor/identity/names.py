"""Following a dotted name through the project's imports to the statements that define it."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass

from executor.identity import syntax
from executor.identity.modules import Module
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import Chain, Import

_LAUNCHES = {"executor.main", "executor.run"}


@dataclass(frozen=True)
class Global:
    module: Module
    name: str


# A name leads to a global of the project, to a whole module of it, or out of it to a library's dotted name.
type Target = Global | Module | str


class Names:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._effects: dict[Module, list[tuple[ast.stmt, set[Target]]]] = {}

    def resolve(self, module: Module, chain: Chain, seen: frozenset[Global] = frozenset()) -> list[Target]:
        """All that `chain` can mean in `module`. A builtin means nothing."""
        if not chain or (module.path and not module.is_python):
            return [module]
        here, rest = Global(module, chain[0]), chain[1:]
        found: list[Target] = []
        if here not in seen:
            seen |= {here}
            if here.name in module.bindings:
                found.append(here)
            for origin in module.imports.get(here.name, ()):
                found += self.follow(origin, rest, seen)
            for star in module.imports.get("*", ()):
                if origin_module := self._snapshot.find(star.module):
                    found += self.resolve(origin_module, chain, seen)
                elif not found:
                    found.append(f"{star.module}.*")
        if not found and module.folders and (inner := self._snapshot.find(f"{module.name}.{here.name}")):
            return self.resolve(inner, rest, seen)
        return found

    def follow(self, origin: Import, rest: Chain, seen: frozenset[Global] = frozenset()) -> list[Target]:
        """All that `name.rest` can mean, where an import bound `name` to `origin`."""
        attributes = (origin.attribute,) if origin.attribute else ()
        module = self._snapshot.find(origin.module)
        if module is None:
            return [".".join((origin.module, *attributes, *rest))]
        if Global(module, (*attributes, *rest, "")[0]) in seen and not module.folders:
            return []
        # An attribute that no statement binds comes from `__getattr__`, `globals()` or the like.
        return self.resolve(module, (*attributes, *rest), seen) or [module]

    def imported_by(self, call: ast.Call, module: Module) -> list[Module]:
        """The project's modules that a call of `import_module` could load."""
        name = call.args[0] if call.args else None
        if isinstance(name, ast.Constant) and not str(name.value).startswith("."):
            return list(filter(None, [self._snapshot.find(str(name.value))]))
        start = name.values[0] if isinstance(name, ast.JoinedStr) else getattr(name, "left", None)
        prefix = str(start.value).rpartition(".")[0] if isinstance(start, ast.Constant) else ""
        if prefix and not prefix.startswith("."):
            package = self._snapshot.find(prefix)
            return list(self._snapshot.under(package.folders, f"{prefix}.")) if package else []
        folder = os.path.dirname(module.path or "") or os.getcwd()
        return list(self._snapshot.under([folder], f"{module.package}." if module.package else ""))

    def effects(self, module: Module) -> list[tuple[ast.stmt, set[Target]]]:
        """The statements that change something when `module` is imported, with what each can change.

        A library is named by its top-level package. What follows the launch is no part of any step.
        """
        if module not in self._effects:
            found = self._effects[module] = []
            for statement in module.statements:
                nodes = list(syntax.at_import_time(statement))
                calls = [node for node in nodes if isinstance(node, ast.Call)]
                if any(_LAUNCHES.intersection(self.resolve(module, syntax.callee(call))) for call in calls):
                    break
                if changed := self._changed_by(module, nodes, frozenset()):
                    found.append((statement, changed))
        return self._effects[module]

    def _changed_by(self, module: Module, nodes: list[ast.AST], seen: frozenset[Global]) -> set[Target]:
        changed: set[Target] = set()
        for chain in filter(None, _written(nodes, inside_function=bool(seen))):
            for target in self.resolve(module, chain):
                if not isinstance(target, str):
                    changed.add(target)
                elif not target.startswith(("sys.path", "executor.")) and not seen:
                    changed.add(target.partition(".")[0])
        for chain in filter(None, _called(nodes)):
            for target in self.resolve(module, chain):
                if isinstance(target, Global) and target not in seen:
                    for statement in target.module.bindings[target.name]:
                        if isinstance(statement, syntax.Definition):
                            changed |= self._changed_by(
                                target.module, list(ast.walk(statement)), seen | {target}
                            )
        return changed


def _written(nodes: list[ast.AST], inside_function: bool) -> Iterator[Chain]:
    """The names whose values `nodes` may change in place, or rebind from within a function."""
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield syntax.root(node)
        elif isinstance(node, ast.Global) and inside_function:
            yield from ((name,) for name in node.names)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            call = node.value
            if not isinstance(call.func, ast.Name):
                yield syntax.root(call)
            if syntax.callee(call)[-1:] in (("shuffle",), ("setattr",)) and call.args:
                yield syntax.root(call.args[0])
        elif isinstance(node, syntax.Definition):
            registering = [name for name in map(syntax.callee, node.decorator_list) if "register" in name[1:]]
            yield from registering


def _called(nodes: list[ast.AST]) -> Iterator[Chain]:
    """The functions that `nodes` run for their effect: in a statement of their own, or as a decorator."""
    for node in nodes:
        if isinstance(node, ast.Expr):
            yield syntax.root(node.value)
        elif isinstance(node, syntax.Definition):
            yield from map(syntax.root, node.decorator_list)
