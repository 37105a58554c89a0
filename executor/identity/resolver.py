"""Resolves a dotted name through the project's imports to the statements that define it."""

import ast
import os
import sys
from dataclasses import dataclass

from executor.errors import UsageError
from executor.identity import syntax
from executor.identity.modules import Module
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import DottedName, Import

_LAUNCH_CALLS = {"executor.main", "executor.run"}


@dataclass(frozen=True)
class Global:
    module: Module
    name: str


# A name resolves to a project global, a whole project module, or a library's dotted name.
type Target = Global | Module | str


class Resolver:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def resolve(
        self, module: Module, dotted: DottedName, seen: frozenset[Global] = frozenset()
    ) -> list[Target]:
        """Return everything that `dotted` can refer to in `module`. Builtins resolve to nothing."""
        if not dotted or (module.path and not module.is_python):
            return [module]
        here, rest = Global(module, dotted[0]), dotted[1:]
        found: list[Target] = []
        if here not in seen:
            seen |= {here}
            if here.name in module.bindings:
                found.append(here)
            for origin in module.imports.get(here.name, ()):
                found += self.follow(origin, rest, seen)
            for star in module.imports.get("*", ()):
                if origin_module := self._snapshot.find(star.module):
                    found += self.resolve(origin_module, dotted, seen)
                elif not found:
                    found.append(f"{star.module}.*")
        if not found and module.folders and (inner := self._snapshot.find(f"{module.name}.{here.name}")):
            return self.resolve(inner, rest, seen)
        return found

    def follow(self, origin: Import, rest: DottedName, seen: frozenset[Global] = frozenset()) -> list[Target]:
        """Resolve `name.rest`, where an import bound `name` to `origin`."""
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
        # The name is unknown, so assume any module next to the caller or its package, except experiments.
        roots = [root for root in map(os.path.abspath, sys.path) if f"{module.path}".startswith(f"{root}/")]
        found = self._snapshot.under([max(roots, key=len)] if roots else [], "")
        beside = [os.path.dirname(module.path or "")] if module.package else []
        inner = self._snapshot.under(beside, f"{module.package}.")
        return [other for other in dict.fromkeys([*inner, *found]) if not self._is_experiment(other)]

    def launches_graph(self, module: Module, statement: ast.stmt) -> bool:
        calls = [node for node in syntax.at_import_time(statement) if isinstance(node, ast.Call)]
        named = [syntax.callee(call) for call in calls if syntax.callee(call)]
        return any(
            _LAUNCH_CALLS.intersection(self.resolve(module, name)) or self._is_starred_launch(module, name)
            for name in named
        )

    def _is_starred_launch(self, module: Module, name: DottedName) -> bool:
        return name in (("main",), ("run",)) and "executor.*" in self.resolve(module, name)

    def _is_experiment(self, module: Module) -> bool:
        try:
            return any(
                self.launches_graph(module, statement) for statement in module.statements_as_a_script()
            )
        except UsageError:
            return True  # It does not parse, so no step can have imported it.
