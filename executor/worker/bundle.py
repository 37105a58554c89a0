"""The bundle: the project's code exactly as it was hashed, packed for a worker.

Modules are sent as the snapshot's bytes, which workers import instead of the files. What cannot be imported
(a script's own functions, closures, notebook cells) is pickled from the live objects that were hashed. So a
script never runs a second time: only its imports, and what it did to their state, are repeated.
"""

import dataclasses
import dis
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from executor.identity import live
from executor.identity.outlines import ValueOrigin, fingerprint
from executor.identity.snapshot import Snapshot, in_project
from executor.worker.pickling import try_to_pickle
from executor.worker.replay import Replay

if TYPE_CHECKING:
    from executor.identity.graph import Graph

# All that a run of import statements compiles to, with a function's prologue.
_IMPORTING = ("IMPORT_", "STORE_", "LOAD_CONST", "LOAD_SMALL_INT", "POP_TOP", "SWAP", "EXTENDED_ARG", "NOP")
_PROLOGUE = ("RESUME", "MAKE_CELL", "COPY_FREE_VARS")


@dataclass(frozen=True)
class SourceFile:
    path: str
    source: bytes
    folders: list[str]


@dataclass(frozen=True)
class Constant:
    """A global that the driver hashed by value. `pickled` is None if it cannot be pickled."""

    module: str
    name: str
    origin: ValueOrigin
    fingerprint: Any
    pickled: bytes | None


@dataclass(frozen=True)
class Bundle:
    modules: dict[str, SourceFile]
    scripts: list[SourceFile]  # Only so that tracebacks show the right lines.
    constants: list[Constant]
    replays: list[Replay]
    search_path: list[str]
    folder: str
    seeded: frozenset[str] = frozenset()  # The libraries whose random generators the top level seeded.
    # On a cluster, the variables that the launcher sends if it has them, and whether each is as it is there.
    forwarded: dict[str, bool] = dataclasses.field(default_factory=dict)

    @property
    def sources(self) -> dict[str, bytes]:
        return {file.path: file.source for file in [*self.modules.values(), *self.scripts]}

    def covers(self, other: "Bundle") -> bool:
        """Whether workers with this bundle already have everything in `other`."""
        ours, theirs = ({(each.module, each.name) for each in bundle.constants} for bundle in (self, other))
        has_modules = self.modules.keys() >= other.modules.keys()
        return (
            has_modules
            and ours >= theirs
            and {each.name for each in self.replays} >= {each.name for each in other.replays}
        )

    def without_libraries(self) -> "Bundle":
        """Return this bundle for another Python, which must import its own libraries."""
        return dataclasses.replace(self, search_path=list(filter(in_project, self.search_path)))

    def relocated(self, root: Path, copy: Path) -> "Bundle":
        """Return this bundle for another machine, where the project at `root` is found at `copy`."""

        def relocate(path: str) -> str:
            return str(copy / Path(path).relative_to(root)) if Path(path).is_relative_to(root) else path

        modules = {
            name: SourceFile(relocate(file.path), file.source, list(map(relocate, file.folders)))
            for name, file in self.modules.items()
        }
        search_path = [relocate(entry) for entry in self.search_path if relocate(entry) != entry] + sys.path
        folder = relocate(self.folder) if Path(self.folder).is_relative_to(root) else str(copy)
        return dataclasses.replace(self, modules=modules, search_path=search_path, folder=folder)


def make_bundle(graph: "Graph") -> Bundle:
    from executor.worker.top_level import TopLevel  # Workers import this module, and have no use for it.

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
        Constant(
            var.module.name,
            var.name,
            origin,
            fingerprint(value, origin, var.module.path),
            try_to_pickle(value),
        )
        for var, origin in graph.code.live_values.items()
        if var.module.importable
        for value in [live.value_of(var)]
    ]
    top_level, search_path = TopLevel(graph), list(map(os.path.abspath, sys.path))
    replays = top_level.replays()
    return Bundle(modules, scripts, constants, replays, search_path, os.getcwd(), top_level.seeded())


def leading_imports(function: Any, snapshot: Snapshot) -> tuple[str, ...]:
    """The installed libraries that a function imports before it does anything else.

    A worker can import those once, for all its forks. A later import may depend on what precedes it.
    """
    names: list[str] = []
    constant: Any = None
    for instruction in dis.get_instructions(function) if hasattr(function, "__code__") else ():
        if not instruction.opname.startswith(_IMPORTING + _PROLOGUE):
            break
        if instruction.opname == "IMPORT_NAME":
            if not (name := instruction.argval) or snapshot.find(name.partition(".")[0]):
                break
            names += [name, *(f"{name}.{inner}" for inner in constant or ())]
        constant = instruction.argval  # Just before an import, the names that it takes from the module.
    return tuple(name for name in names if name.partition(".")[0] not in sys.stdlib_module_names)
