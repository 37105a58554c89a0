"""Pickling a step's call for a worker, with whatever a script or a notebook defines."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NewType, NoReturn, Self, TypeAliasType

import cloudpickle

from executor.declare.sources import Source
from executor.declare.steps import Step, StepFunction, not_run
from executor.errors import UsageError
from executor.identity.values import is_found_by_name
from executor.store.artifacts import Artifact

if TYPE_CHECKING:
    from executor.identity.graph import Graph, Node

_CachedFunction = type(functools.cache(print))
# By its pickle, each function that this process has loaded. A warm one keeps its script's globals and caches.
_loaded: dict[bytes, tuple[Any, dict[int, Any]]] = {}


class CallPickler:
    """Pickles a step's function and then its arguments, with each artifact replaced by a reference.

    A script's function is pickled by value, which is slow. So that is done once, and each call's pickler
    continues from its memo: objects that the arguments share with the function stay shared.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._functions: dict[tuple[StepFunction[...], int], _Pickler] = {}

    def pack(self, node: Node) -> bytes:
        # Code that looks names up as it runs needs more of its script than the pickler can see it use.
        scripts = [module for module in self._graph.code.whole_scripts if module.namespace]
        # Nothing refers to a class that only `__subclasses__()` finds.
        classes = [each for each in self._graph.code.effects if each.is_plain_subclass]
        key = node.step.function, len(scripts) + len(classes)
        if (start := self._functions.get(key)) is None:
            spaces = [
                (each.module.namespace or {}, [getattr(each.statement, "name", "")]) for each in classes
            ]
            spaces += [(each.namespace or {}, each.names_on_import) for each in scripts]
            names = {name: namespace.get(name) for namespace, defined in spaces for name in defined}
            names = {name: value for name, value in names.items() if try_to_pickle(value)}
            start = _Pickler(self._graph, node)
            start.add((names, node.step.function), node.name)
            if not start.has_artifact:  # References to artifacts differ between nodes.
                self._functions[key] = start
        return _Pickler(self._graph, node, after=start).add(node.step.arguments, node.name)


def unpack_call(
    call: bytes, sources: Sequence[Source], bind: Callable[[str, str], Artifact]
) -> tuple[StepFunction[...], Mapping[str, Any]]:
    """The inverse of `CallPickler.pack`. `bind(hash, name)` gives the artifact for an input."""
    stream, references = io.BytesIO(call), []

    def look_up(kind: str, *key: Any) -> Artifact:
        references.append(key)
        return sources[key[0]] if kind == "source" else bind(*key)

    unpickler: Any
    if start := next(filter(call.startswith, _loaded), None):
        stream.seek(len(start))
        (names, function), memo = _loaded[start]
        unpickler = _ResumingUnpickler(stream)
        unpickler.look_up, unpickler.memo = look_up, memo.copy()
    else:
        unpickler = _Unpickler(stream)
        unpickler.look_up = look_up
        names, function = unpickler.load()
        if not references:
            _loaded[call[: stream.tell()]] = (names, function), unpickler.memo.copy()
    arguments = unpickler.load()
    for value in (function.body, *names.values(), *arguments.values()):
        value = getattr(value, "body", value)
        if isinstance(value, types.FunctionType) and value.__globals__.get("__name__") == "__main__":
            value.__globals__.update(names)
            # So that the step can itself pickle the script's functions and classes, as multiprocessing does.
            vars(sys.modules["__main__"]).update(value.__globals__)
    return function, arguments


def pickled(value: Any, what: str) -> bytes:
    return _Pickler().add(value, what)


def try_to_pickle(value: Any) -> bytes | None:
    try:
        return pickled(value, "A constant")
    except UsageError:  # Most constants need not be sent: the worker's own import recreates them.
        return None


class _Pickler(cloudpickle.Pickler):
    memo: Any  # The objects pickled so far.
    globals_ref: dict[int, Any]  # The globals that their functions share.

    def __init__(
        self, graph: Graph | None = None, node: Node | None = None, after: Self | None = None
    ) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        self._graph, self._node = graph, node
        self._aliases: set[TypeAliasType] = set()
        self.has_artifact = False
        if after:
            self._buffer.write(after._buffer.getvalue())
            self.memo, self.globals_ref = after.memo, after.globals_ref.copy()

    def add(self, value: Any, what: str) -> bytes:
        """Pickle one more value. Returns all that has been pickled."""
        try:
            self.dump(value)
        except Exception as error:
            raise UsageError(
                f"{what} cannot be sent to a worker: {error}. If it uses a global such as a lock, a client "
                "or an open file, make that inside the step, or move both into a module that the script "
                "imports."
            ) from None
        return self._buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        self.has_artifact |= isinstance(value, Artifact)
        if isinstance(value, Step):
            hash = self._graph.hashes.get(value) if self._graph else None
            is_input = self._node and hash in self._node.inputs
            return (_reference, ("step", hash, value.name)) if is_input else (_UndeclaredInput, (value.name,))
        if isinstance(value, Source) and self._graph and self._node:
            pinned = self._graph.pinned_already(value)
            for index, source in enumerate(self._node.sources):
                if source is pinned:
                    return _reference, ("source", index)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name that tracebacks need.
            return _code, (marshal.dumps(value), _notebook_cell(value.co_filename))
        if isinstance(value, NewType) and value.__module__ == "__main__":  # These two pickle by name.
            return NewType, (value.__name__, value.__supertype__)
        if isinstance(value, TypeAliasType) and value.__module__ == "__main__":
            return _alias, (value.__name__, self._alias_value(value), value.__type_params__)
        if isinstance(value, _CachedFunction) and (
            value.__module__ == "__main__" or not is_found_by_name(value)
        ):
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, types.FunctionType) and _is_single_dispatch(value):
            return (
                functools.singledispatch,
                (vars(value)["__wrapped__"],),
                dict(vars(value)["registry"]),
                None,
                None,
                _register,
            )
        if isinstance(value, type) and value.__module__ == "builtins" and (name := _exported_as(value)):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)

    def _alias_value(self, alias: TypeAliasType) -> Any:
        """Return a type alias's value, or Any if it is recursive or needs a TYPE_CHECKING import."""
        if alias not in self._aliases:
            self._aliases.add(alias)
            with contextlib.suppress(NameError):
                return alias.__value__
        return Any


def _is_single_dispatch(function: types.FunctionType) -> bool:
    """Whether it comes from `functools.singledispatch`, and must be sent by value."""
    is_wrapper = function.__code__.co_qualname == "singledispatch.<locals>.wrapper"
    return is_wrapper and (function.__module__ == "__main__" or not is_found_by_name(function))


def _register(function: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


@functools.cache
def _exported_as(cls: type) -> str | None:
    """Where to import a class of a Rust extension, such as `safe_open`. Each claims to be a builtin."""
    for name, module in [] if is_found_by_name(cls) else list(sys.modules.items()):
        found = getattr(module, "__dict__", {})
        if found.get(cls.__name__) is cls and str(found.get("__file__")).endswith(".so"):
            return f"{name}:{cls.__name__}"
    return None


def _alias(name: str, value: Any, parameters: tuple[Any, ...]) -> Any:
    return TypeAliasType(name, value, type_params=parameters)


def _notebook_cell(file: str) -> Any:
    """Return a notebook cell's source, for tracebacks. In `linecache`, cells have no modification time."""
    entry: Any = linecache.cache.get(file, ())
    return entry if entry[1:2] == (None,) else None


def _code(marshalled: bytes, cell: Any) -> types.CodeType:
    code = marshal.loads(marshalled)
    if cell:
        linecache.cache.setdefault(code.co_filename, cell)
    return code


class _WithReferences:
    look_up: Callable[..., Artifact]

    def find_class(self, module: str, name: str) -> Any:
        is_a_reference = (module, name) == (__name__, _reference.__name__)
        return self.look_up if is_a_reference else super().find_class(module, name)  # type: ignore[misc]


class _Unpickler(_WithReferences, pickle.Unpickler):
    pass


class _ResumingUnpickler(_WithReferences, pickle._Unpickler):
    """The slower unpickler, written in Python. Only it can continue from another's memo."""


def _reference(*key: Any) -> NoReturn:
    raise AssertionError("A placeholder: the unpickler replaces it with its own lookup.")


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _UndeclaredInput(Artifact):
    """A step that the running step sees as a global, but did not take as an argument. Reading it fails."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self) -> Any:
        raise not_run(self.name)

    path = url = result = property(_refuse)
