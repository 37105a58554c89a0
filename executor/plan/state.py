"""The state of each step in a launch. It lives in one `StepTable`, and changes only through its methods."""

import time
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from executor.hardware.places import Place
from executor.identity.graph import Graph, Node
from executor.plan.planner import Plan
from executor.store.heartbeat import Status
from executor.store.ledger import Commit, Head, Ledger
from executor.store.outputs import Output
from executor.store.records import Ending, Outcome

_NO_ATTEMPT, _HERE, _NO_STATUS = Head(), Place(), Status()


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


@dataclass(frozen=True, slots=True)
class StepState:
    node: Node
    state: State = State.PLANNED
    why: str | None = None
    head: Head = _NO_ATTEMPT  # Its latest attempt in the store.
    region: str | None = None
    place: Place = _HERE  # Where the plan expects it to run.
    moved_bytes: int = 0  # What the plan expects to copy into its region.
    output: Output | None = None
    error: str | None = None
    log: str | None = None
    status: Status = _NO_STATUS
    started: float = 0
    seconds: float = 0
    first_progress: tuple[float, int] | None = None

    @property
    def attempts(self) -> int:
        return self.head.attempt

    @property
    def seconds_left(self) -> float | None:
        """The time left, at the pace since the first unit of work. That leaves out loading and compiling."""
        if not self.first_progress or self.status.done <= self.first_progress[1]:
            return None
        since, done_then = self.first_progress
        pace = (time.monotonic() - since) / (self.status.done - done_then)
        return pace * max(0, self.status.total - self.status.done)


class StepTable(Mapping[str, StepState]):
    """The steps that a launch has planned so far, by hash."""

    def __init__(self, graph: Graph, ledger: Ledger) -> None:
        self._graph, self._ledger = graph, ledger
        self._steps: dict[str, StepState] = {}

    def __getitem__(self, hash: str) -> StepState:
        return self._steps[hash]

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __contains__(self, hash: object) -> bool:
        return hash in self._steps

    def values(self) -> ValuesView[StepState]:
        return self._steps.values()

    def items(self) -> ItemsView[str, StepState]:
        return self._steps.items()

    def planned(self) -> list[StepState]:
        return [step for step in self._steps.values() if step.state is State.PLANNED]

    def input_commits(self, hash: str) -> dict[str, Commit]:
        """The commit of each of a step's inputs that is finished."""
        outputs = (self[other].output for other in self[hash].node.inputs)
        return {output.hash: output.commit for output in outputs if output}

    def used_attempts(self) -> dict[str, int]:
        """The attempt whose output each finished step has."""
        return {hash: step.output.commit.attempt for hash, step in self._steps.items() if step.output}

    def apply(self, plan: Plan) -> None:
        """Take in a new plan. What this launch has done, failed or skipped keeps that state."""
        for hash in (hash for hash in self._graph.nodes if hash in plan.commits or hash in plan.why):
            step, commit = self._steps.get(hash), plan.commits.get(hash)
            node, head = step.node if step else self._graph.nodes[hash], plan.heads.get(hash, _NO_ATTEMPT)
            if (
                step
                and step.state is State.CACHED
                and step.output
                and (step.output.commit, step.head) == (commit, head)
            ):
                continue
            changes: dict[str, Any] = {"head": head}
            if commit:
                state = State.DONE if step and step.state is State.DONE else State.CACHED
                changes |= {"state": state, "output": Output(self._ledger, hash, commit, node.name)}
            elif not step or step.state not in (State.FAILED, State.SKIPPED):
                changes |= {
                    "state": State.PLANNED,
                    "output": None,
                    "why": (step and step.why) or plan.why[hash],
                }
            self._steps[hash] = replace(step, **changes) if step else StepState(node, **changes)

    def set_state(self, hash: str, state: State) -> None:
        self._update(hash, state=state)

    def set_reason(self, hash: str, why: str | None) -> None:
        self._update(hash, why=why)

    def set_place(self, hash: str, place: Place, moved_bytes: int) -> None:
        self._update(hash, place=place, region=place.region, moved_bytes=moved_bytes)

    def set_error(self, hash: str, error: str | None) -> None:
        self._update(hash, error=error)

    def set_log(self, hash: str, key: str | None) -> None:
        self._update(hash, log=key and self._ledger.files.url(key))

    def set_head(self, hash: str, head: Head) -> None:
        self._update(hash, head=head)

    def started(self, hash: str, region: str | None) -> None:
        """Record that an attempt was submitted, or found running."""
        self._update(hash, region=region, status=Status(), started=time.monotonic(), first_progress=None)

    def progressed(self, hash: str, status: Status, region: str | None) -> None:
        first = self[hash].first_progress or ((time.monotonic(), status.done) if status.done else None)
        self._update(hash, status=status, first_progress=first, region=region)

    def ended(self, ending: Ending) -> None:
        """Record the end of an attempt. One that was superseded or never started may have no claim."""
        step = self[ending.hash]
        head = (
            step.head
            if ending.outcome in (Outcome.SUPERSEDED, Outcome.UNSTARTED)
            else step.head.after(ending)
        )
        seconds = step.seconds + time.monotonic() - step.started
        self._update(ending.hash, head=head, seconds=seconds, error=ending.error)

    def committed(self, hash: str, commit: Commit) -> None:
        self._update(hash, output=Output(self._ledger, hash, commit, self[hash].node.name), error=None)

    def _update(self, hash: str, **changes: Any) -> None:
        self._steps[hash] = replace(self._steps[hash], **changes)
