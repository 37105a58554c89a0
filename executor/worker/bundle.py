"""Packing the code that was hashed, for a worker.

The project's modules travel as the bytes in the snapshot, and workers import those in place of the files.
What cannot be imported (a script's own functions, closures, notebook cells) travels as live objects, which
were hashed as such. A script is therefore never run a second time: only those of its statements that
configure something which a step uses are replayed.
"""

import ast
import dataclasses
import marshal
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from executor.identity import live, syntax
from executor.identity.values import ValueOrigin, fingerprint
from executor.worker.pickling import pickled, try_to_pickle

if TYPE_CHECKING:
    from executor.identity.graph import Graph
    from executor.identity.side_effects import SideEffect


@dataclass(frozen=True)
class SourceFile:
    path: str
    source: bytes
    folders: list[str]


@dataclass(frozen=True)
class Constant:
    """A global that was hashed by its value in the driver. `pickled` is None if it cannot travel."""

    module: str
    name: str
    origin: ValueOrigin
    fingerprint: Any
    pickled: bytes | None


@dataclass(frozen=True)
class Replay:
    """A statement to run in a module's globals or in pickled ones. With no `code`, the import is enough."""

    module: str | None
    code: bytes = b""
    globals: bytes = b""
    is_a_seed: bool = False  # Then it is run before every attempt, as it would be in a new process.


@dataclass(frozen=True)
class Bundle:
    modules: dict[str, SourceFile]
    scripts: list[SourceFile]  # Only so that tracebacks show the right lines.
    constants: list[Constant]
    replays: list[Replay]
    search_path: list[str]
    folder: str

    def serves(self, other: "Bundle") -> bool:
        """Whether workers that were given this bundle have all that `other` would give them."""
        ours, theirs = ({(each.module, each.name) for each in bundle.constants} for bundle in (self, other))
        return (
            self.modules.keys() >= other.modules.keys()
            and ours >= theirs
            and len(self.replays) >= len(other.replays)
        )

    def moved(self, root: Path, copy: Path) -> "Bundle":
        """This bundle on another machine, where `copy` is the project that lies at `root` on the driver's."""

        def there(path: str) -> str:
            return str(copy / Path(path).relative_to(root)) if Path(path).is_relative_to(root) else path

        modules = {
            name: SourceFile(there(file.path), file.source, list(map(there, file.folders)))
            for name, file in self.modules.items()
        }
        search_path = [there(entry) for entry in self.search_path if there(entry) != entry] + sys.path
        folder = there(self.folder) if Path(self.folder).is_relative_to(root) else str(copy)
        return dataclasses.replace(self, modules=modules, search_path=search_path, folder=folder)


def make_bundle(graph: "Graph") -> Bundle:
    graph.code.running()
    modules, scripts = {}, []
    for module in graph.code.snapshot.modules():
        if module.path and module.is_python:
            file = SourceFile(module.path, module.source, module.folders)
            if module.importable:
                modules[module.name] = file
            else:
                scripts.append(file)
    constants = [
        Constant(holder.module.name, holder.name, origin, fingerprint(value, origin), try_to_pickle(value))
        for holder, origin in graph.code.live_values.items()
        if holder.module.importable
        for value in [live.value_of(holder)]
    ]
    effects = sorted(
        graph.code.effects, key=lambda effect: (not effect.module.importable, effect.statement.lineno)
    )
    replays = list(filter(None, map(_replay, effects)))
    return Bundle(
        modules, scripts, constants, replays, [os.path.abspath(entry) for entry in sys.path], os.getcwd()
    )


def _replay(effect: "SideEffect") -> Replay | None:
    module, statement = effect.module, effect.statement
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign | ast.If | syntax.Definition)
    is_a_seed = (
        isinstance(statement, ast.Expr) and effect.changes_a_library and "seed" in ast.unparse(statement)
    )
    code = compile(ast.Module([statement], []), module.path or "<script>", "exec")
    if module.importable and module.namespace is not None:
        if is_a_seed:
            return Replay(module.name, marshal.dumps(code), is_a_seed=True)
        return Replay(module.name) if effect.changes_imported_code else None
    if module.namespace and is_simple and (effect.changes_a_library or effect.changes_imported_code):
        names = {"__name__", *syntax.global_names(code)} & module.namespace.keys()
        values = pickled(
            {name: module.namespace[name] for name in names}, f"Line {statement.lineno} of {module.path}"
        )
        return Replay(None, marshal.dumps(code), values, is_a_seed)
    return None
