"""Getting the code that was hashed to a worker.

The project's modules travel as the bytes in the snapshot, and workers import those in place of the files.
What cannot be imported (a script's own functions, closures, notebook cells) travels as live objects, which
were hashed as such. A script is therefore never run a second time.
"""

import functools
import importlib
import importlib.abc
import importlib.util
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

import cloudpickle

from executor.artifacts import Artifact
from executor.errors import UsageError
from executor.graph import Graph, Node
from executor.identity.values import outline
from executor.sources import Source
from executor.steps import Step, StepFunction, not_run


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
    outline: Any
    pickled: bytes | None


@dataclass(frozen=True)
class Bundle:
    modules: dict[str, SourceFile]
    scripts: list[SourceFile]  # Only so that tracebacks show the right lines.
    constants: list[Constant]
    search_path: list[str]
    folder: str


def make_bundle(graph: Graph) -> Bundle:
    graph.code.snapshot.loaded()
    modules, scripts = {}, []
    for module in graph.code.snapshot.modules():
        if module.path and module.is_python:
            file = SourceFile(module.path, module.source, module.folders)
            if module.importable:
                modules[module.name] = file
            else:
                scripts.append(file)
    constants = []
    for holder in sorted(graph.code.live_values, key=lambda holder: (holder.module.name, holder.name)):
        if holder.module.importable and holder.module.namespace:
            value = holder.module.namespace[holder.name]
            constants.append(Constant(holder.module.name, holder.name, outline(value), _try_to_pickle(value)))
    return Bundle(modules, scripts, constants, [os.path.abspath(entry) for entry in sys.path], os.getcwd())


def _try_to_pickle(value: Any) -> bytes | None:
    try:
        return cloudpickle.dumps(value)
    except Exception:  # Most constants never need to travel, because the worker's import makes them too.
        return None


def pack_call(graph: Graph, node: Node) -> bytes:
    """The step's function and arguments, with each artifact replaced by a reference."""
    buffer = io.BytesIO()
    try:
        _CallPickler(buffer, graph, node).dump((node.step.function, node.step.arguments))
    except Exception as error:
        raise UsageError(
            f"{node.name} cannot be sent to a worker: {error}. If it uses a global such as a lock, a client "
            "or an open file, make that inside the step, or move both into a module that the script imports."
        ) from None
    return buffer.getvalue()


class _CallPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, graph: Graph, node: Node) -> None:
        super().__init__(file)
        self._graph, self._node = graph, node

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Step):
            hash = self._graph.hashes.get(value)
            return _input, (hash if hash in self._node.inputs else None, value.name)
        if isinstance(value, Source):
            pinned = next((source for source in self._node.sources if source == value), value)
            return pinned.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name that tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _input(hash: str | None, name: str) -> NoReturn:
    raise AssertionError("This stands in a pickle for the unpickler's own lookup, and is never called.")


class _Undeclared(Artifact):
    """A step that the running one can name, as a global, but did not take as an argument."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self) -> Any:
        raise not_run(self.name)

    path = url = result = property(_refuse)


def unpack_call(call: bytes, bind: Any) -> tuple[StepFunction[...], Mapping[str, Any]]:
    """The inverse of `pack_call`. `bind(hash, name)` gives the artifact for an input."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _input.__name__):
                return lambda hash, name: bind(hash, name) if hash else _Undeclared(name)
            return super().find_class(module, name)

    function, arguments = Unpickler(io.BytesIO(call)).load()
    if function.body.__module__ == "__main__":
        # So that the step can itself pickle the script's functions and classes, as multiprocessing does.
        vars(sys.modules["__main__"]).update(getattr(function.body, "__globals__", {}))
    return function, arguments


class Importer(importlib.abc.MetaPathFinder):
    """Serves a bundle's modules from memory, so that later edits and old bytecode are never seen."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        sys.path[:] = bundle.search_path
        sys.meta_path.insert(0, self)
        for file in [*bundle.modules.values(), *bundle.scripts]:
            lines = file.source.decode(errors="replace").splitlines(keepends=True)
            linecache.cache[file.path] = (len(file.source), None, lines, file.path)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if (file := self._bundle.modules.get(name)) is None:
            return None
        return importlib.util.spec_from_file_location(
            name, file.path, loader=_Loader(file), submodule_search_locations=file.folders or None
        )

    @functools.cache  # noqa: B019 - the one importer lives as long as its process.
    def match_constants(self) -> None:
        """Give each constant the value that was hashed, where importing it here made another."""
        for constant in self._bundle.constants:
            module = importlib.import_module(constant.module)
            if hasattr(module, constant.name) and outline(getattr(module, constant.name)) == constant.outline:
                continue
            if constant.pickled is None:
                raise UsageError(
                    f"{constant.module}.{constant.name} was changed after its import, and its new value cannot "
                    "be sent to a worker. Pass what the step needs as an argument."
                )
            setattr(module, constant.name, pickle.loads(constant.pickled))


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, file: SourceFile) -> None:
        self._file = file

    def get_filename(self, fullname: str) -> str:
        return self._file.path

    def is_package(self, fullname: str) -> bool:
        return bool(self._file.folders)

    def get_data(self, path: str) -> bytes:
        if path == self._file.path:
            return self._file.source
        with open(path, "rb") as file:
            return file.read()
