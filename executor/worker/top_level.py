"""Turns the script's top level into the imports and statements that bring a worker to the same state."""

import ast
import contextlib
import marshal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from executor.errors import UsageError
from executor.identity import syntax
from executor.identity.library_state import ENVIRONMENT, Kind
from executor.identity.modules import Module
from executor.identity.scopes import bound_by
from executor.identity.side_effects import SideEffect
from executor.worker.pickling import pickled, try_to_pickle
from executor.worker.replay import Replay

if TYPE_CHECKING:
    from executor.identity.graph import Graph


class TopLevel:
    def __init__(self, graph: "Graph") -> None:
        self._code, self._snapshot = graph.code, graph.code.snapshot
        functions = dict.fromkeys(node.step.function for node in graph.nodes.values())
        homes = [function.__module__ for function in functions if function.__module__ != "__main__"]
        self._homes = [name for name in dict.fromkeys(homes) if name in sys.modules]
        # What a step with a version uses is unknown, so it gets every patch.
        self._all_patches = any(
            function.version is not None
            and self._snapshot.module_of(getattr(function.body, "__globals__", globals()))
            for function in functions
        )
        found = [*self._code.top_level.effects(), *self._code.effects]
        self._effects = list(filter(self._is_wanted, dict.fromkeys(found)))
        self._required = {each.module for each in self._effects if self._code.effects.get(each)}
        needed = [
            *self._code.eager_modules,
            *(each.module for each in self._effects if not each.is_in_script),
        ]
        self._needed = [each for each in dict.fromkeys(needed) if each.importable and each.namespace]
        self._seen: set[str] = set()

    def replays(self) -> list[Replay]:
        """In the order in which the script did them."""
        replays: list[Replay] = []
        for module, statement, effect in self._code.top_level.as_run():
            replays += self._imports_in(module, statement)
            if effect in self._effects and effect:
                replays += self._statement(effect)
        # These were imported some other way, as in a notebook or by `import_module`.
        for name in [*self._homes, *(module.name for module in self._needed)]:
            replays += self._import(name)
        scripts = (each for each in self._effects if not (each.is_in_script or each.module.importable))
        return replays + [replay for each in scripts for replay in self._statement(each)]

    def seeded(self) -> frozenset[str]:
        return frozenset(name for each in self._effects for change in each.library for name in change.seeded)

    def _is_wanted(self, effect: SideEffect) -> bool:
        is_setting = any(change.kind in (Kind.SETTING, Kind.UNHASHED) for change in effect.library)
        is_patch = self._all_patches and effect.changes_imported_code and not effect.is_plain_subclass
        return is_setting or is_patch or self._code.effects.get(effect, False)

    def _imports_in(self, module: Module, statement: ast.stmt) -> Iterator[Replay]:
        for node in sorted(filter(_is_import, syntax.at_import_time(statement)), key=_line):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for _, origin in syntax.imports(node, module.package) if not names else ():
                names += [origin.module, f"{origin.module}.{origin.attribute}"]
            for name in names:
                yield from self._import(name)

    def _import(self, name: str) -> Iterator[Replay]:
        """Import a library or a module that steps need. Of any other module, only what it imports."""
        if name in self._seen or name not in sys.modules:
            return
        self._seen.add(name)
        module = self._snapshot.find(name)
        if module is None or module in self._needed or name in self._homes:
            yield Replay(name, is_required=module in self._required)
        else:
            yield from self._import(name.rpartition(".")[0])
            with contextlib.suppress(UsageError):
                for statement in module.statements:
                    yield from self._imports_in(module, statement)

    def _statement(self, effect: SideEffect) -> Iterator[Replay]:
        module, found = effect.module, effect.narrow_slice()
        if not found or effect.is_plain_subclass:  # Such a class is sent with each call.
            return
        own = [node for function, node in found.functions.items() if not function.module.importable]
        code = compile(ast.Module([*own, found.statement], []), module.path or "<script>", "exec")
        bound = {name for each in [*own, found.statement] for name in _bound(each)}
        namespace = (module.namespace or {}) | found.values
        names = {"__name__", *syntax.global_names(code)} & namespace.keys() - {node.name for node in own}
        values = {
            name: namespace[name] for name in names if name not in bound or try_to_pickle(namespace[name])
        }
        where = f"Line {found.statement.lineno} of {module.path}"
        is_certain = effect.changes_imported_code or any(
            change.kind is Kind.SETTING and not change.name.startswith(ENVIRONMENT)
            for change in found.library
        )
        is_required = is_certain and self._code.effects.get(effect, False)
        functions = tuple(
            (function.module.name, function.name, _code_of(node, function.module))
            for function, node in found.functions.items()
            if function.module.importable
        )
        if data := pickled(values, where) if is_required else try_to_pickle(values):
            yield Replay(where, is_required, marshal.dumps(code), data, functions)


def _code_of(function: ast.FunctionDef, module: Module) -> bytes:
    code = compile(ast.Module([function], []), module.path or module.name, "exec")
    return marshal.dumps(next(each for each in syntax.nested_code(code) if each.co_name == function.name))


def _bound(statement: ast.stmt) -> Iterator[str]:
    return (name for node in syntax.at_import_time(statement) for name in bound_by(node))


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _line(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)
