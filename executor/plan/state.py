"""How each step of a launch stands: the driver writes these rows, and displays and summaries read them."""

import time
from dataclasses import dataclass, field
from enum import StrEnum

from executor.hardware.places import Place
from executor.identity.graph import Node
from executor.store.heartbeat import Status
from executor.store.outputs import Output

_HERE = Place()


class State(StrEnum):
    PLANNED = "planned"
    RUNNING = "running"
    ELSEWHERE = "elsewhere"  # Another driver holds it.
    CACHED = "cached"
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"
    PAUSED = "paused"
    PRUNED = "pruned"


@dataclass
class StepState:
    node: Node
    state: State = State.PLANNED
    why: str | None = None
    attempts: int = 0
    region: str | None = None
    place: Place = _HERE  # Where the plan expects it to run.
    moved_bytes: int = 0  # What the plan expects to copy into its region.
    output: Output | None = None
    error: str | None = None
    log: str | None = None
    status: Status = field(default_factory=Status)
    started: float = 0
    seconds: float = 0
    first_progress: tuple[float, int] | None = None

    def begin(self) -> None:
        self.status, self.started, self.first_progress = Status(), time.monotonic(), None

    def update(self, status: Status) -> None:
        if status.done and not self.first_progress:
            self.first_progress = time.monotonic(), status.done
        self.status = status

    @property
    def seconds_left(self) -> float | None:
        """At the pace since the first unit of work, which leaves out loading and compiling."""
        if not self.first_progress or self.status.done <= self.first_progress[1]:
            return None
        since, done_then = self.first_progress
        pace = (time.monotonic() - since) / (self.status.done - done_then)
        return pace * max(0, self.status.total - self.status.done)
