"""Draws a plan as a tree or a Mermaid graph. Matching steps of a sweep's members fold into one box."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from executor.plan.state import StepState
from stepwell_common.text import printable, table

_MAX_UNFOLDED = 3  # Up to this many named calls of one function get a box each.
_MAX_INDENT = 60


class GraphStep(NamedTuple):
    hash: str
    name: str
    function: str
    inputs: Iterable[str]
    state: str
    why: str | None


@dataclass(eq=False)
class _Box:
    number: int
    role: str
    inputs: list["_Box"]
    steps: list[GraphStep] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.steps[0].name if len(self.steps) == 1 else f"{self.role} ×{len(self.steps):,}"

    @property
    def states(self) -> str:
        counts = Counter("to run" if step.state == "planned" else step.state for step in self.steps)
        return ", ".join(f"{number:,} " * (len(self.steps) > 1) + state for state, number in counts.items())

    @property
    def why(self) -> str:
        # Drop member prefixes from upstream names, so that equal reasons fold together.
        whys = (re.sub(r"upstream \S+/", "upstream ", step.why or "") for step in self.steps)
        reasons = Counter(filter(None, whys)).most_common()
        return reasons[0][0] + ", among others" * (len(reasons) > 1) if reasons else ""


def draw(states: Iterable[StepState], style: str) -> str:
    steps = (
        GraphStep(s.node.hash, s.node.name, s.node.function, s.node.inputs, s.state, s.why) for s in states
    )
    return draw_steps(list(steps), style)


def draw_steps(steps: list[GraphStep], style: str) -> str:
    """Draw `steps`, which must be in topological order."""
    boxes = _folded(steps)
    return _mermaid(boxes) if style == "mermaid" else _tree(boxes)


def _folded(steps: list[GraphStep]) -> list[_Box]:
    calls = Counter(step.function for step in steps)
    boxes: dict[tuple[str, str, tuple[int, ...]], _Box] = {}
    box_of: dict[str, _Box] = {}
    for step in steps:
        is_named = "/" in step.name or calls[step.function] <= _MAX_UNFOLDED or step.function == "command"
        role = step.name.rpartition("/")[2].removesuffix(f"-{step.hash[:6]}") if is_named else step.function
        inputs = sorted({box_of[other] for other in step.inputs}, key=lambda box: box.number)
        key = role, step.function, tuple(box.number for box in inputs)
        box_of[step.hash] = boxes.setdefault(key, _Box(len(boxes), role, inputs))
        box_of[step.hash].steps.append(step)
    return list(boxes.values())


def _tree(boxes: list[_Box]) -> str:
    """Draw each box under its last input, and name its other inputs."""
    children = defaultdict(list)
    for box in boxes:
        children[box.inputs[-1] if box.inputs else None].append(box)
    lines, stack = [], [(box, "", "") for box in reversed(children[None])]
    while stack:
        box, branch, indent = stack.pop()
        others = ", ".join(other.title for other in box.inputs[:-1])
        lines.append([branch + box.title + f" (also from {others})" * bool(others), box.states, box.why])
        for child in reversed(children[box]):
            fork, trunk = ("└─ ", "   ") if child is children[box][-1] else ("├─ ", "│  ")
            stack.append((child, indent + fork, (indent + trunk)[-_MAX_INDENT:]))
    return table(lines)


def _mermaid(boxes: list[_Box]) -> str:
    lines = ["flowchart TD"]
    for box in boxes:
        label = "<br>".join(map(_escaped, filter(None, [box.title, box.states, box.why])))
        lines.append(f'  n{box.number}["{label}"]')
        lines += (f"  n{other.number} --> n{box.number}" for other in box.inputs)
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9 ,./\u00a1-\u2027-]", lambda match: f"#{ord(match[0])};", printable(text))
