"""Deciding what runs next. There is no I/O and no clock here, so tests can simulate any history of events."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from executor.errors import UsageError
from executor.hardware.places import Place
from executor.plan.state import State, StepTable
from executor.schedule.capacity import Capacity, Task
from executor.store.records import Outcome

# How often in a row each kind of ending may happen, with no new checkpoint in between, and still be retried.
# A step's own exceptions count against its `retries`.
MAX_RETRIES = {Outcome.LOST: 10, Outcome.STOPPED: 20, Outcome.UNSTARTED: 2, Outcome.OUT_OF_MEMORY: 3}
# The paths and numbers in an error, which differ between two members that one bug hits. Its frames stay.
_PATHS_AND_NUMBERS = re.compile(
    r"""(?<!File ")(?<![\w.-])/[^\s'"]+|0x[0-9a-f]+|(?<!line )(?<!\d)\d[\d.e+-]*"""
)


@dataclass
class Canaries:
    """Which families of sibling tasks have proved that they work, and who is finding out for the others."""

    proven: set[Hashable] = field(default_factory=set)
    trying: dict[Hashable, str] = field(default_factory=dict)
    errors: dict[Hashable, set[str]] = field(default_factory=lambda: defaultdict(set))

    def holds_back(self, task: Task) -> bool:
        return task.siblings is not None and task.siblings not in self.proven and task.siblings in self.trying


class Scheduler:
    """Starts tasks as capacity allows, earliest first, and retries them. Each must come after its inputs."""

    def __init__(
        self, tasks: Iterable[Task], steps: StepTable, capacity: Capacity, canaries: Canaries | None = None
    ) -> None:
        self.tasks = {task.hash: task for task in tasks}
        self._steps = steps
        self.failure_counts: dict[str, Counter[Outcome]] = defaultdict(Counter)
        self.halted: str | None = None  # Why nothing more will be started.
        self.capacity, self._canaries = capacity, canaries or Canaries()
        self._position = {hash: position for position, hash in enumerate(self.tasks)}
        self._missing = {hash: len(task.inputs) for hash, task in self.tasks.items()}
        self._dependents: dict[str, list[str]] = defaultdict(list)
        # One queue for each kind of request, so that a blocked kind is passed over in one look.
        self._ready: dict[Hashable, list[tuple[int, str]]] = {}
        self._queued_under: dict[str, Hashable] = {}
        self._changed_from: dict[str, State] = {}
        for task in self.tasks.values():
            for other in task.inputs:
                self._dependents[other].append(task.hash)
            if not task.inputs:
                self._enqueue(task)

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def next_start(self) -> tuple[str, Place | UsageError] | None:
        """Mark the next task that can start as running. Returns its place, or why it can never have one."""
        for queue in sorted(self._ready.values(), key=lambda queue: queue[0]) if not self.halted else ():
            task = self.tasks[queue[0][1]]
            if self._canaries.holds_back(task):
                continue
            place: Place | UsageError | None
            try:
                place = self.capacity.take(task)
            except UsageError as error:
                place = error
            if place:
                self._dequeue(task)
                self._canaries.trying[task.siblings] = task.hash
                self._set(task.hash, State.RUNNING)
                return task.hash, place
        return None

    def waiting(self) -> dict[str, str]:
        """Why each task that has its inputs has not started."""
        reasons: dict[str, str] = {}
        for queue in self._ready.values():
            first = self.tasks[queue[0][1]]
            held_back = self._canaries.holds_back(first)
            reason = "another member must show progress first" if held_back else self.capacity.why_not(first)
            reasons |= {hash: reason for _, hash in queue}
        return reasons

    def changes(self) -> list[str]:
        """The tasks whose state has changed, or that have been restarted, since the last call."""
        before, self._changed_from = self._changed_from, {}
        return [h for h, was in before.items() if was is State.RUNNING or self._steps[h].state is not was]

    def advanced(self, hash: str, saved: bool = True) -> None:
        """Record real progress, which releases its siblings. If it is `saved`, losses are counted afresh."""
        self._canaries.proven.add(self.tasks[hash].siblings)
        for outcome in (Outcome.LOST, Outcome.STOPPED, Outcome.UNSTARTED) if saved else ():
            self.failure_counts[hash].pop(outcome, None)

    def held_elsewhere(self, hash: str) -> None:
        self.capacity.release(hash)
        self._set(hash, State.ELSEWHERE)

    def requeue(self, hash: str) -> None:
        self._leave(hash, State.PLANNED)
        # It may have to stay away from a region, which must not hold up the others of its kind.
        self._enqueue(self.tasks[hash], apart=True)

    def finished(self, hash: str, state: State = State.DONE) -> None:
        self._canaries.proven.add(self.tasks[hash].siblings)
        self._leave(hash, state)
        for other in self._dependents[hash]:
            self._missing[other] -= 1
            if not self._missing[other] and self._steps[other].state is State.PLANNED:
                self._enqueue(self.tasks[other])

    def ended(self, hash: str, outcome: Outcome, error: str = "") -> None:
        if outcome is Outcome.DONE:
            self.finished(hash)
        elif outcome is Outcome.PAUSED:
            self.advanced(hash)
            self._leave(hash, State.PAUSED)
        elif outcome is Outcome.SUPERSEDED or (self.halted and outcome is Outcome.STOPPED):
            self._leave(hash, State.PLANNED)
        else:
            self.failure_counts[hash][outcome] += 1
            if self._may_retry(self.tasks[hash], outcome):
                self.requeue(hash)
            else:
                self.failed(hash, error)

    def failed(self, hash: str, error: str | None) -> None:
        """Fail a task and skip its dependents. With no `error` (a cancel), it does not count as a canary."""
        if hash in self._queued_under:
            self._dequeue(self.tasks[hash])
        self._leave(hash, State.FAILED)
        stack = list(self._dependents[hash])
        while stack:
            if self._steps[other := stack.pop()].state is State.PLANNED:
                self._set(other, State.SKIPPED)
                stack += self._dependents[other]
        siblings = self.tasks[hash].siblings
        if error is not None and siblings is not None and siblings not in self._canaries.proven:
            bug = _PATHS_AND_NUMBERS.sub("#", error)
            if bug in self._canaries.errors[siblings]:
                self.halted = "Two members failed in the same way before any had made progress."
            self._canaries.errors[siblings].add(bug)

    def _may_retry(self, task: Task, outcome: Outcome) -> bool:
        tries, budget = self.failure_counts[task.hash][outcome], MAX_RETRIES.get(outcome, task.retries)
        if outcome is not Outcome.OUT_OF_MEMORY:
            return tries <= budget
        # First it may shrink itself, and then it has as many tries again on each larger machine.
        move_up = tries % (budget + 1) == 0
        return self.capacity.out_of_memory(task, move_up) or not move_up

    def _enqueue(self, task: Task, apart: bool = False) -> None:
        kind = self._queued_under[task.hash] = task.hash if apart else (task.resources, task.siblings)
        heapq.heappush(self._ready.setdefault(kind, []), (self._position[task.hash], task.hash))

    def _dequeue(self, task: Task) -> None:
        kind = self._queued_under.pop(task.hash)
        queue = self._ready[kind]
        if queue[0][1] == task.hash:
            heapq.heappop(queue)
        else:
            queue.remove((self._position[task.hash], task.hash))
            heapq.heapify(queue)
        if not queue:
            del self._ready[kind]

    def _leave(self, hash: str, state: State) -> None:
        self.capacity.release(hash)
        if self._canaries.trying.get(self.tasks[hash].siblings) == hash:
            del self._canaries.trying[self.tasks[hash].siblings]
        self._set(hash, state)

    def _set(self, hash: str, state: State) -> None:
        self._changed_from.setdefault(hash, self._steps[hash].state)
        self._steps.set_state(hash, state)
