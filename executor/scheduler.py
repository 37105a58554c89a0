"""Deciding what runs next. There is no I/O and no clock here, so tests can simulate any history of events."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from executor.resources import Resources, to_bytes
from executor.store.records import Outcome

# How often in a row each kind of ending may happen, with no work finished in between, and still be retried.
# A step's own exceptions count against its `retries`.
BUDGETS = {Outcome.LOST: 5, Outcome.STOPPED: 20, Outcome.UNSTARTED: 2, Outcome.OUT_OF_MEMORY: 3}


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


@dataclass(frozen=True)
class Task:
    hash: str
    inputs: tuple[str, ...]  # Those that are not finished yet.
    resources: Resources = field(default_factory=Resources)
    retries: int = 0
    siblings: Hashable = None  # Tasks that share this wait until one of them has shown real progress.


@dataclass
class Machine:
    """What is free on this machine. A request larger than the machine gets all of it."""

    slots: int
    cpus: float
    memory: int

    def __post_init__(self) -> None:
        self._total = (self.slots, self.cpus, self.memory, 1)
        self._held: dict[str, tuple[float, ...]] = {}

    def take(self, task: Task) -> bool:
        wanted = task.resources
        asked = (1, wanted.cpus, to_bytes(wanted.memory), bool(wanted.accelerator))
        need = tuple(map(min, asked, self._total))
        if any(
            sum(parts) > total + 1e-9
            for total, *parts in zip(self._total, need, *self._held.values(), strict=True)
        ):
            return False
        self._held[task.hash] = need
        return True

    def release(self, hash: str) -> None:
        self._held.pop(hash, None)


@dataclass
class Canaries:
    """Which families of sibling tasks have proved that they work, and who is finding out for the others."""

    proven: set[Hashable] = field(default_factory=set)
    trying: dict[Hashable, str] = field(default_factory=dict)
    errors: dict[Hashable, set[str]] = field(default_factory=lambda: defaultdict(set))

    def holds_back(self, task: Task) -> bool:
        return task.siblings is not None and task.siblings not in self.proven and task.siblings in self.trying


class Scheduler:
    """Tasks must come after their inputs. Among those that could start, the earliest goes first."""

    def __init__(self, tasks: Iterable[Task], machine: Machine, canaries: Canaries | None = None) -> None:
        self.tasks = {task.hash: task for task in tasks}
        self.states = dict.fromkeys(self.tasks, State.PLANNED)
        self.setbacks: dict[str, Counter[Outcome]] = defaultdict(Counter)
        self.halted: str | None = None  # Why nothing more will be started.
        self._machine, self._canaries = machine, canaries or Canaries()
        self._position = {hash: position for position, hash in enumerate(self.tasks)}
        self._missing = {hash: len(task.inputs) for hash, task in self.tasks.items()}
        self._dependents: dict[str, list[str]] = defaultdict(list)
        # One queue for each kind of request, so that a blocked kind is passed over in one look.
        self._ready: dict[Hashable, list[tuple[int, str]]] = {}
        self._changes: list[str] = []
        for task in self.tasks.values():
            for other in task.inputs:
                self._dependents[other].append(task.hash)
            if not task.inputs:
                self._enqueue(task)

    def next_start(self) -> str | None:
        """A task that can start now. It counts as running from here on."""
        if self.halted:
            return None
        for kind, queue in sorted(self._ready.items(), key=lambda item: item[1][0]):
            task = self.tasks[queue[0][1]]
            if not self._canaries.holds_back(task) and self._machine.take(task):
                heapq.heappop(queue)
                if not queue:
                    del self._ready[kind]
                self._canaries.trying[task.siblings] = task.hash
                self._set(task.hash, State.RUNNING)
                return task.hash
        return None

    def changes(self) -> Iterator[str]:
        """The tasks whose state has changed since the last call."""
        changed, self._changes = self._changes, []
        return iter(dict.fromkeys(changed))

    def advanced(self, hash: str) -> None:
        """The task has finished real work, so it is sound, and its bad luck so far is forgiven."""
        self._canaries.proven.add(self.tasks[hash].siblings)
        for outcome in (Outcome.LOST, Outcome.STOPPED, Outcome.UNSTARTED):
            self.setbacks[hash].pop(outcome, None)

    def held_elsewhere(self, hash: str) -> None:
        self._machine.release(hash)
        self._set(hash, State.ELSEWHERE)

    def requeue(self, hash: str) -> None:
        self._leave(hash, State.PLANNED)
        self._enqueue(self.tasks[hash])

    def finished(self, hash: str, state: State = State.DONE) -> None:
        self._canaries.proven.add(self.tasks[hash].siblings)
        self._leave(hash, state)
        for other in self._dependents[hash]:
            self._missing[other] -= 1
            if not self._missing[other]:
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
            self.setbacks[hash][outcome] += 1
            if self.setbacks[hash][outcome] <= BUDGETS.get(outcome, self.tasks[hash].retries):
                self.requeue(hash)
            else:
                self.failed(hash, error)

    def failed(self, hash: str, error: str) -> None:
        self._leave(hash, State.FAILED)
        stack = list(self._dependents[hash])
        while stack:
            if self.states[other := stack.pop()] is State.PLANNED:
                self._set(other, State.SKIPPED)
                stack += self._dependents[other]
        siblings = self.tasks[hash].siblings
        if siblings is not None and siblings not in self._canaries.proven:
            if error in self._canaries.errors[siblings]:
                self.halted = "Two members failed in the same way before any had made progress."
            self._canaries.errors[siblings].add(error)

    def _enqueue(self, task: Task) -> None:
        queue = self._ready.setdefault((task.resources, task.siblings), [])
        heapq.heappush(queue, (self._position[task.hash], task.hash))

    def _leave(self, hash: str, state: State) -> None:
        self._machine.release(hash)
        if self._canaries.trying.get(self.tasks[hash].siblings) == hash:
            del self._canaries.trying[self.tasks[hash].siblings]
        self._set(hash, state)

    def _set(self, hash: str, state: State) -> None:
        self.states[hash] = state
        self._changes.append(hash)
