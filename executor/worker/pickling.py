"""Live objects on their way to a worker: a step's call, and what a script or a notebook defines."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import marshal
import pickle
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


class Packer:
    """Pickles a step's function and then its arguments, with each artifact replaced by a reference.

    A script's function travels whole, which is slow to pickle. So that is done once for all its calls, and
    each call's pickler carries on from there: what the arguments share with the function stays shared.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._functions: dict[tuple[StepFunction[...], int], _Pickler] = {}

    def pack(self, node: Node) -> bytes:
        # Code that looks names up as it runs needs more of its script than the pickler can see it use.
        scripts = [module for module in self._graph.code.whole_scripts if module.namespace]
        key = node.step.function, len(scripts)
        if (start := self._functions.get(key)) is None:
            names = {
                name: (each.namespace or {}).get(name) for each in scripts for name in each.names_on_import
            }
            names = {name: value for name, value in names.items() if try_to_pickle(value)}
            start = _Pickler(self._graph, node)
            start.add((node.step.function, names), node.name)
            if not start.met_an_artifact:  # How one is referred to depends on the node.
                self._functions[key] = start
        return _Pickler(self._graph, node, after=start).add(node.step.arguments, node.name)


def unpack_call(
    call: bytes, sources: Sequence[Source], bind: Callable[[str, str], Artifact]
) -> tuple[StepFunction[...], Mapping[str, Any]]:
    """The inverse of `Packer.pack`. `bind(hash, name)` gives the artifact for an input."""
    unpickler = _Unpickler(io.BytesIO(call))
    unpickler.look_up = lambda kind, *key: sources[key[0]] if kind == "source" else bind(*key)
    (function, names), arguments = unpickler.load(), unpickler.load()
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
    except UsageError:  # Most constants never need to travel, because the worker's import makes them too.
        return None


class _Pickler(cloudpickle.Pickler):
    memo: Any  # What has been pickled, which is not pickled again,
    globals_ref: dict[int, Any]  # and the globals that its functions will share.

    def __init__(
        self, graph: Graph | None = None, node: Node | None = None, after: Self | None = None
    ) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        self._graph, self._node = graph, node
        self._aliases: set[TypeAliasType] = set()
        self.met_an_artifact = False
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
        self.met_an_artifact |= isinstance(value, Artifact)
        if isinstance(value, Step):
            hash = self._graph.hashes.get(value) if self._graph else None
            is_input = self._node and hash in self._node.inputs
            return (_reference, ("step", hash, value.name)) if is_input else (_Undeclared, (value.name,))
        if isinstance(value, Source) and self._graph and self._node:
            pinned = self._graph.pinned_already(value)
            for index, source in enumerate(self._node.sources):
                if source is pinned:
                    return _reference, ("source", index)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name that tracebacks need.
            return _code, (marshal.dumps(value), _cell(value.co_filename))
        if isinstance(value, NewType) and value.__module__ == "__main__":  # These two pickle by name.
            return NewType, (value.__name__, value.__supertype__)
        if isinstance(value, TypeAliasType) and value.__module__ == "__main__":
            return _alias, (value.__name__, self._meaning(value), value.__type_params__)
        if isinstance(value, _CachedFunction) and (
            value.__module__ == "__main__" or not is_found_by_name(value)
        ):
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _meaning(self, alias: TypeAliasType) -> Any:
        """Any, for one that names itself or what only a type checker imports."""
        if alias not in self._aliases:
            self._aliases.add(alias)
            with contextlib.suppress(NameError):
                return alias.__value__
        return Any


def _alias(name: str, meaning: Any, parameters: tuple[Any, ...]) -> Any:
    return TypeAliasType(name, meaning, type_params=parameters)


def _cell(file: str) -> Any:
    """The lines of a notebook's cell, for tracebacks. Python keeps them with no modification time."""
    entry: Any = linecache.cache.get(file, ())
    return entry if entry[1:2] == (None,) else None


def _code(marshalled: bytes, cell: Any) -> types.CodeType:
    code = marshal.loads(marshalled)
    if cell:
        linecache.cache.setdefault(code.co_filename, cell)
    return code


class _Unpickler(pickle.Unpickler):
    look_up: Callable[..., Artifact]

    def find_class(self, module: str, name: str) -> Any:
        is_a_reference = (module, name) == (__name__, _reference.__name__)
        return self.look_up if is_a_reference else super().find_class(module, name)


def _reference(*key: Any) -> NoReturn:
    raise AssertionError("This stands in a pickle for the unpickler's own lookup, and is never called.")


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Undeclared(Artifact):
    """A step that the running one can name, as a global, but did not take as an argument."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self) -> Any:
        raise not_run(self.name)

    path = url = result = property(_refuse)
