"""From declared steps to a graph of hashed nodes, in which equal work appears once."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from executor.declare.arguments import is_instance_of_dataclass
from executor.declare.sources import Source
from executor.declare.steps import Step, StepFunction
from executor.errors import UsageError
from executor.identity.code_hash import CodeHasher
from executor.identity.snapshot import Snapshot
from executor.identity.values import Encoder, is_defined_in_a_file
from executor.store.artifacts import Artifact
from executor.store.digests import digest

_RECURSION_FOR_LONG_EXPRESSIONS = 10_000  # Each `elif`, and each term of a sum, is a level of a syntax tree.


@dataclass(frozen=True)
class Node:
    hash: str
    name: str
    step: Step
    identity: dict[str, Any]  # Exactly what was hashed.
    inputs: tuple[str, ...]
    sources: tuple[Source, ...]  # Pinned.

    @property
    def function(self) -> str:
        return self.step.function.__name__

    @property
    def program(self) -> tuple[str, ...]:
        """What it runs. All `command` steps share one function, and differ in the code that they carry."""
        return self.function, *(source.location for source in self.sources if source.is_program)


class Graph:
    """Nodes by hash, each after its inputs, all hashed against one snapshot of the project."""

    def __init__(self) -> None:
        self.code = CodeHasher(Snapshot())
        self.nodes: dict[str, Node] = {}
        self.hashes: dict[Step, str] = {}
        self._pinned: dict[tuple[type, str], Source] = {}
        self._functions: dict[StepFunction[...], tuple[dict[str, Any], _Holes]] = {}

    def add(self, steps: Iterable[Step]) -> list[str]:
        """Hash `steps` and everything that they depend on. Returns their hashes."""
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_FOR_LONG_EXPRESSIONS))
        targets = list(steps)
        stack = targets[::-1]
        drafts: dict[Step, tuple[dict[str, Any], _Holes]] = {}
        while stack:
            step = stack[-1]
            if step in self.hashes:
                stack.pop()
            elif step in drafts:
                self._finish(step, *drafts.pop(step))
            else:
                drafts[step] = _, holes = self._draft(step)
                upstream = [artifact for _, artifact in holes if isinstance(artifact, Step)]
                if any(other in drafts for other in upstream):
                    raise UsageError(
                        f"The step {step.name!r} depends on itself, through a variable it captured."
                    )
                stack += upstream[::-1]
        return [self.hashes[step] for step in targets]

    def upstream(self, hashes: Iterable[str]) -> list[str]:
        """`hashes` and all that they depend on, each after its inputs."""
        ordered: dict[str, None] = {}
        stack = [(hash, False) for hash in reversed(list(hashes))]
        while stack:
            hash, inputs_done = stack.pop()
            if inputs_done:
                ordered[hash] = None
            elif hash not in ordered:
                stack.append((hash, True))
                stack += [(other, False) for other in reversed(self.nodes[hash].inputs)]
        return list(ordered)

    def sinks(self, hashes: Sequence[str]) -> list[str]:
        """Those of `hashes` that none of the others is built on."""
        inputs = {other for hash in self.upstream(hashes) for other in self.nodes[hash].inputs}
        return [hash for hash in hashes if hash not in inputs]

    def rename(self, hash: str, name: str) -> None:
        self.nodes[hash] = dataclasses.replace(self.nodes[hash], name=name)

    def pinned(self, source: Source) -> Source:
        """`source` with its content named. It is looked at once, however many steps use it."""
        key = _source_key(source)
        if key not in self._pinned:
            try:
                self._pinned[key] = (twin := copy.copy(source)).pinned_to(twin.pin())
            except OSError as error:
                raise UsageError(f"Cannot read the source {source.location}: {error}") from None
        return self._pinned[key]

    def pinned_already(self, source: Source) -> Source | None:
        return self._pinned.get(_source_key(source))

    def _encoder(self, holes: "_Holes") -> Encoder:
        def hole(artifact: Artifact) -> dict[str, Any]:
            holes.append(({}, artifact))
            return holes[-1][0]

        return Encoder(self.code.of, self.code.methods_of, hole)

    def _draft(self, step: Step) -> tuple[dict[str, Any], "_Holes"]:
        """The step's identity, with a hole for each artifact, since those may have no hash yet."""
        if step.function not in self._functions:
            self._functions[step.function] = self._draft_function(step.function)
        function, captured_holes = self._functions[step.function]
        holes = list(captured_holes)
        encoder = self._encoder(holes)
        arguments = {
            name: encoder.encode(value, f"{step.function.__name__}'s argument {name}")
            for name, value in step.arguments.items()
        }
        return function | {"arguments": arguments}, holes

    def _draft_function(self, function: StepFunction[...]) -> tuple[dict[str, Any], "_Holes"]:
        holes: _Holes = []
        identity: dict[str, Any] = {"function": function.__name__}
        if function.version is None:
            identity["code"] = self.code.of(function.body)
        else:
            identity["version"] = function.version
            self.code.snapshot.module_of(getattr(function.body, "__globals__", globals()))  # Workers need it.
        if not is_defined_in_a_file(function.body):
            identity["captured"] = self._encoder(holes).captured(
                function.body, function.__name__, defaults=False
            )
        return identity, holes

    def _finish(self, step: Step, identity: dict[str, Any], holes: "_Holes") -> None:
        inputs, sources = {}, {}
        for hole, artifact in holes:
            if isinstance(artifact, Step):
                hole["step"] = inputs[self.hashes[artifact]] = self.hashes[artifact]
            elif isinstance(artifact, Source):
                source = self.pinned(artifact)
                hole["source"], sources[id(source)] = source.pinned, source
            else:
                raise UsageError(f"{step.name} was given {artifact!r}, which is neither a Step nor a Source.")
        hash = self.hashes[step] = digest(identity)
        if hash not in self.nodes:
            self.nodes[hash] = Node(hash, step.name, step, identity, tuple(inputs), tuple(sources.values()))


def _source_key(source: Source) -> tuple[type, str]:
    return type(source), repr(sorted(item for item in vars(source).items() if item[0] != "_only_name"))


type _Holes = list[tuple[dict[str, Any], Artifact]]


def steps_in(shape: Any, allow_none: bool = False) -> list[Step]:
    """The steps in a step, or in a list, dict or dataclass of them."""
    found = list(_steps_in(shape))
    if not found and not allow_none:
        hint = " Call it, to make a step." if callable(shape) else ""
        raise UsageError(f"Expected a step, or a list, dict or dataclass of steps, but got {shape!r}.{hint}")
    return found


def _steps_in(shape: Any) -> Iterator[Step]:
    if isinstance(shape, Step):
        yield shape
    elif isinstance(shape, StepFunction):
        raise UsageError(f"{shape.__name__} is a step function. Call it, to make a step.")
    else:
        for part in children_of(shape).values():
            yield from _steps_in(part)


def children_of(shape: Any) -> Mapping[Any, Any]:
    if is_instance_of_dataclass(shape):
        return {field.name: getattr(shape, field.name) for field in dataclasses.fields(shape)}
    if isinstance(shape, list | tuple):
        return dict(enumerate(shape))
    return shape if isinstance(shape, Mapping) else {}


def map_steps(shape: Any, change: Callable[[Step], Step]) -> Any:
    """The same shape, with each step changed."""
    if isinstance(shape, Step):
        return change(shape)
    parts = {key: map_steps(part, change) for key, part in children_of(shape).items()}
    if is_instance_of_dataclass(shape):
        twin = copy.copy(shape)
        for name, part in parts.items():
            object.__setattr__(twin, name, part)
        return twin
    if isinstance(shape, list | tuple):
        return getattr(type(shape), "_make", type(shape))(parts.values())
    return parts if isinstance(shape, Mapping) else shape
