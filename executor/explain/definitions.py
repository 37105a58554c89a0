"""Checks which definitions still exist, to tell an edit or rename from a switch to another function."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator
from types import FunctionType

from executor.declare.steps import StepFunction
from executor.errors import UsageError
from executor.explain.versions import Kind, Term, Version
from executor.identity.code_hash import CodeHasher
from executor.identity.graph import Graph
from executor.identity.modules import Module

_LAMBDA = "<lambda>"


class Definitions:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.is_gone = functools.cache(self._is_gone)
        self.lacks_step = functools.cache(self._lacks_step)
        self._loaded = functools.cache(_loaded)
        self._digests = functools.cache(self._digests_of)
        self._count = functools.cache(self._count_of)

    def is_name_clash(self, old: Term, new: Term, is_argument: bool) -> bool:
        """Whether two functions with one name may be different functions that both still exist."""
        name = old.label
        if name != new.label or old.code.get(name) in (None, new.code.get(name)):
            return False
        if name == _LAMBDA or self._count(name, False) < 2:
            return name == _LAMBDA and is_argument
        if is_argument and self._count(name, False) > len(self._digests(name)):
            return True  # Nested functions cannot be looked up.
        return old.code[name] in self._digests(name)

    def is_step_gone(self, old: Version) -> bool:
        """Whether `old`'s function is gone. A library's of that name counts only with the same parameters."""
        same_name = (each for each in self._loaded(old.function) if isinstance(each, StepFunction))
        return self.lacks_step(old.function) and not any(
            each.signature.parameters.keys() ^ old.identity["arguments"].keys() <= each.settings.keys()
            for each in same_name
        )

    def _lacks_step(self, name: str) -> bool:
        """Whether the project no longer has a step function of this name."""
        return not self._is_in_use(name) and not self._count(name, False)

    def _is_gone(self, kind: Kind, name: str) -> bool:
        """Whether there is no longer a function or a class of this name."""
        wanted = type if kind is Kind.RECORD else StepFunction
        if self._is_in_use(name) or any(isinstance(value, wanted) for value in self._loaded(name)):
            return False
        return not self._count(name, True)

    def _is_in_use(self, name: str) -> bool:
        return name == _LAMBDA or any(node.function == name for node in self._graph.nodes.values())

    def _count_of(self, name: str, in_classes: bool) -> int:
        return sum(_count_in(module, name, in_classes) for module in self._graph.code.snapshot.modules())

    def _digests_of(self, name: str) -> set[str | None]:
        snapshot, found = self._graph.code.snapshot, set()
        for module in snapshot.modules():
            value = (module.namespace or {}).get(name)
            if isinstance(body := value.body if isinstance(value, StepFunction) else value, FunctionType):
                with contextlib.suppress(UsageError):  # An unhashable function was never part of a step.
                    found.add(CodeHasher(snapshot).of(body).get(name))
        return found


def _loaded(name: str) -> list[object]:
    """The values of this name in all imported modules."""
    namespaces = (getattr(module, "__dict__", {}) for module in sys.modules.copy().values())
    return [namespace[name] for namespace in namespaces if name in namespace]


def _count_in(module: Module, name: str, in_classes: bool) -> int:
    if not module.source:  # As in a notebook.
        return callable((module.namespace or {}).get(name))
    try:
        is_mentioned = module.is_python and name.encode() in module.source
        return sum(each == name for each in _names(module.tree, in_classes)) if is_mentioned else 0
    except UsageError:
        return 1


def _names(tree: ast.AST, in_classes: bool) -> Iterator[str]:
    stack = [tree]
    while stack:
        if isinstance(node := stack.pop(), ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        if in_classes or not isinstance(node, ast.ClassDef):
            stack += ast.iter_child_nodes(node)
