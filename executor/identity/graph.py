"""Hashes declared steps into a graph, in which identical steps are one node."""

import copy
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
from stepwell_common import secrets
from stepwell_common.variables import is_secret_variable

ENV = "env"
_RECURSION_LIMIT = 10_000  # Each `elif`, and each term of a sum, adds a level to a syntax tree.

type _Slots = list[tuple[dict[str, Any], Artifact]]  # Each dict is filled in once its artifact has a hash.
type _Draft = tuple[dict[str, Any], _Slots]


@dataclass(frozen=True)
class Node:
    hash: str
    name: str
    step: Step
    identity: dict[str, Any]  # Exactly what was hashed.
    inputs: tuple[str, ...]
    sources: tuple[Source, ...]  # Pinned.
    packages: frozenset[str] = frozenset()  # The top-level names of the libraries that its code imports.

    @property
    def function(self) -> str:
        return self.step.function.__name__

    @property
    def env(self) -> str:
        """A digest of its `options(env=)`, or "" if it has none."""
        return _env_digest(self.step)

    @property
    def program(self) -> tuple[str, ...]:
        """What the step runs: its function and, since all `command` steps share one, their code files."""
        return self.function, *(source.location for source in self.sources if source.is_program)


class Graph:
    """Nodes by hash, in topological order, all hashed against one snapshot of the project."""

    def __init__(self) -> None:
        secrets.remember_environment()  # The experiment may have loaded more.
        self.code = CodeHasher(Snapshot())
        self.nodes: dict[str, Node] = {}
        self.hashes: dict[Step, str] = {}
        self._pinned: dict[tuple[type, str], Source] = {}
        self._functions: dict[StepFunction[...], _Draft] = {}
        self._packages: dict[Step, set[str]] = {}

    def add(self, steps: Iterable[Step]) -> list[str]:
        """Hash `steps` and everything that they depend on. Returns their hashes."""
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
        targets = list(steps)
        stack = targets[::-1]
        drafts: dict[Step, _Draft] = {}
        while stack:
            step = stack[-1]
            if step in self.hashes:
                stack.pop()
            elif step in drafts:
                self._finish(step, *drafts.pop(step))
            else:
                drafts[step] = _, slots = self._draft(step)
                upstream = [artifact for _, artifact in slots if isinstance(artifact, Step)]
                if any(other in drafts for other in upstream):
                    raise UsageError(f"The step {step.name!r} depends on itself through a captured variable.")
                stack += upstream[::-1]
        return [self.hashes[step] for step in targets]

    def upstream(self, hashes: Iterable[str]) -> list[str]:
        """Return `hashes` and their transitive inputs, in topological order."""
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
        """Return those of `hashes` that none of the others depends on."""
        inputs = {other for hash in self.upstream(hashes) for other in self.nodes[hash].inputs}
        return [hash for hash in hashes if hash not in inputs]

    def rename(self, hash: str, name: str) -> None:
        self.nodes[hash] = dataclasses.replace(self.nodes[hash], name=secrets.mask(name))

    def pinned(self, source: Source) -> Source:
        """Pin `source` to its content. Each source is read once, however many steps use it."""
        key = _source_key(source)
        if key not in self._pinned:
            try:
                self._pinned[key] = (clone := copy.copy(source)).pinned_to(clone.pin())
            except OSError as error:
                raise UsageError(f"Cannot read the source {source.location}: {error}") from None
        return self._pinned[key]

    def pinned_already(self, source: Source) -> Source | None:
        return self._pinned.get(_source_key(source))

    def _encoder(self, function: StepFunction[...], slots: _Slots, packages: set[str]) -> Encoder:
        def slot(artifact: Artifact) -> dict[str, Any]:
            slots.append(({}, artifact))
            return slots[-1][0]

        code, reads = self.code, self.code.reads.get(function.body, frozenset())

        def hashed(how: Callable[..., Any], value: Any) -> Any:
            digests = how(value, reads)
            packages.update(code.libraries[value])
            return digests

        return Encoder(partial(hashed, code.of), partial(hashed, code.methods_of), slot)

    def _draft(self, step: Step) -> _Draft:
        """Build the step's identity, with an empty slot for each artifact, which may have no hash yet."""
        if step.function not in self._functions:
            self._functions[step.function] = self._draft_function(step.function)
        function, captured_slots = self._functions[step.function]
        slots = list(captured_slots)
        self._packages[step] = set(self.code.libraries.get(step.function.body, ()))
        encoder = self._encoder(step.function, slots, self._packages[step])
        arguments = {
            name: encoder.encode(value, f"{step.function.__name__}'s argument {name}")
            for name, value in step.hashed_arguments.items()
        }
        if (version_for := step.function.version_for) and (version := version_for(step.arguments)):
            function = function | {"version": str(version)}
        return function | {"arguments": arguments}, slots

    def _draft_function(self, function: StepFunction[...]) -> _Draft:
        slots: _Slots = []
        identity: dict[str, Any] = {"function": function.__name__}
        if function.version is None:
            identity["code"] = self.code.of(function.body)
        else:
            identity["version"] = function.version
            # Workers need its module, whose imports also stand in for those of the unhashed code.
            if module := self.code.snapshot.module_of(getattr(function.body, "__globals__", globals())):
                self.code.libraries[function.body] = {n.partition(".")[0] for n in module.imported_names()}
            if edits := self.code.edits.reached_by(f"{function.__module__}.{function.__name__}"):
                identity["edits"] = edits
            # A library's version is not the user's to raise, so what the script sets for it must count.
            package = function.__module__.partition(".")[0]
            if not module and package != "executor" and (settings := self.code.settings_of((package, "jax"))):
                identity["edits"] = edits | settings
        if not is_defined_in_a_file(function.body):
            encoder = self._encoder(function, slots, self.code.libraries.setdefault(function.body, set()))
            identity["captured"] = encoder.captured(function.body, function.__name__, defaults=False)
        scope = getattr(function.body, "__globals__", {})
        secrets.remember([identity.get("captured"), {k: v for k, v in scope.items() if isinstance(v, str)}])
        return identity, slots

    def _finish(self, step: Step, identity: dict[str, Any], slots: _Slots) -> None:
        inputs, sources = {}, {}
        for slot, artifact in slots:
            if isinstance(artifact, Step):
                slot["step"] = inputs[self.hashes[artifact]] = self.hashes[artifact]
            elif isinstance(artifact, Source):
                source = self.pinned(artifact)
                slot["source"], sources[id(source)] = source.pinned, source
            else:
                raise UsageError(f"{step.name} was given {artifact!r}, which is neither a Step nor a Source.")
        hash = digest(identity)
        # `env` stays out of the hash, but two steps of one graph that differ in it must not be merged.
        if hash in self.nodes and self.nodes[hash].env != (env := _env_digest(step)):
            hash = digest(identity := identity | {ENV: env})
        self.hashes[step] = hash
        secrets.remember([identity["arguments"], step.how.variables])
        secrets.remember_values(os.environ.get(name, "") for name in step.how.secrets)
        packages = frozenset(self._packages.pop(step).union(*(each.packages for each in sources.values())))
        if hash not in self.nodes:
            name = secrets.mask(step.name)
            self.nodes[hash] = Node(
                hash, name, step, identity, tuple(inputs), tuple(sources.values()), packages
            )


def _env_digest(step: Step) -> str:
    variables = {
        name: value for name, value in step.how.variables.items() if not is_secret_variable(name, value)
    }
    return digest([variables, step.how.runtime_env])[:16] if variables or step.how.runtime_env else ""


def _source_key(source: Source) -> tuple[type, str]:
    return type(source), repr(sorted(item for item in vars(source).items() if item[0] != "_only_name"))


def steps_in(tree: Any, allow_none: bool = False) -> list[Step]:
    """Collect the steps from a step, or from nested lists, dicts and dataclasses of steps."""
    found = list(_steps_in(tree))
    if not found and not allow_none:
        hint = " Call it to make a step." if callable(tree) else ""
        raise UsageError(f"Expected a step, or a list, dict or dataclass of steps, but got {tree!r}.{hint}")
    return found


def _steps_in(tree: Any) -> Iterator[Step]:
    if isinstance(tree, Step):
        yield tree
    elif isinstance(tree, StepFunction):
        raise UsageError(f"{tree.__name__} is a step function. Call it to make a step.")
    else:
        for child in children_of(tree).values():
            yield from _steps_in(child)


def children_of(tree: Any) -> Mapping[Any, Any]:
    if is_instance_of_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    return tree if isinstance(tree, Mapping) else {}


def map_steps(tree: Any, change: Callable[[Step], Step]) -> Any:
    """Apply `change` to each step in `tree`, keeping its structure."""
    if isinstance(tree, Step):
        return change(tree)
    children = {key: map_steps(child, change) for key, child in children_of(tree).items()}
    if is_instance_of_dataclass(tree):
        clone = copy.copy(tree)
        for name, child in children.items():
            object.__setattr__(clone, name, child)
        return clone
    if isinstance(tree, list | tuple):
        return getattr(type(tree), "_make", type(tree))(children.values())
    return children if isinstance(tree, Mapping) else tree
