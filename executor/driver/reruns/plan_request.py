"""How `stepwell why`, `keep` and `gc --keep` get at an experiment's graph: they start its own launch.

Only that is sure to give the same hashes. The launch finds the request in its environment, and opens an
`InspectionSession`, which answers it and runs nothing.
"""

import json
import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

VARIABLE = "_STEPWELL_PLAN_REQUEST"


class Inspector(NamedTuple):
    """A function that the launch calls on each step of one kind. Its result is the step's `details`."""

    target: str  # as "module:function"
    step_function: str
    keywords: dict[str, Any]


@dataclass(frozen=True)
class PlanRequest:
    report: str  # A file, which gets a line of JSON for each step.
    keep: bool
    dry_run: bool
    steps: list[str]  # If any, only these are meant.
    inspector: Inspector | None = None

    @classmethod
    def from_environment(cls) -> Self | None:
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def reply(self, steps: list[dict[str, Any]]) -> None:
        with open(self.report, "a") as file:
            file.writelines(json.dumps(step) + "\n" for step in steps)
