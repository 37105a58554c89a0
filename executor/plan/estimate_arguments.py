"""A step's arguments as its estimate sees them: a copy, with each artifact as it stands just now."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from executor.declare.arguments import is_instance_of_dataclass
from executor.declare.sources import Source
from executor.declare.steps import Step
from executor.identity.graph import Graph
from executor.plan.state import StepState


class Arguments(Mapping[str, Any]):
    """A lazy copy of a step's arguments, so that a long chain of steps upstream costs nothing."""

    def __init__(self, step: Step, graph: Graph, steps: Mapping[str, StepState]) -> None:
        self.met_unfinished = False  # Among the arguments that were asked for.
        self._arguments, self._graph, self._steps = step.arguments, graph, steps

    def __getitem__(self, name: str) -> Any:
        return self._view(self._arguments[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)

    def _view(self, value: Any) -> Any:
        if isinstance(value, Step):
            step = self._steps.get(self._graph.hashes.get(value, ""))
            self.met_unfinished |= not (step and step.output)
            arguments = Arguments(value, self._graph, self._steps)
            return dataclasses.replace(value, arguments=arguments, output=step.output if step else None)
        if isinstance(value, Source):
            return self._graph.pinned_already(value) or value
        if is_instance_of_dataclass(value):
            twin = copy.copy(value)
            for name in (field.name for field in dataclasses.fields(value) if hasattr(value, field.name)):
                object.__setattr__(twin, name, self._view(getattr(value, name)))
            return twin
        if isinstance(value, dict):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = self._view(item)
            return twin
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self._view, value))
        return type(value)(map(self._view, value)) if type(value) in (list, tuple, set, frozenset) else value
