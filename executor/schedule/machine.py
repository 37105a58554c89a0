"""What is free on this machine."""

from collections.abc import Callable

from executor.declare.resources import to_bytes
from executor.hardware.places import Place
from executor.schedule.capacity import Task


class Machine:
    """A request larger than the machine gets all of it, and its devices serve one step at a time.

    `quoted` gives the memory that a task is expected to need, and may refuse it.
    """

    def __init__(
        self, slots: int, cpus: float, memory: int, quoted: Callable[[str], int] = lambda _: 0
    ) -> None:
        self._total, self._quoted = (slots, cpus, memory, 1), quoted
        self._crowded: set[str] = set()  # These ran out of memory with others beside them,
        self._alone: set[str] = set()  # and these get the whole machine.
        self._held: dict[str, tuple[float, ...]] = {}

    def take(self, task: Task) -> Place | None:
        if len(self._held) >= self._total[0]:
            return None
        wanted = task.resources
        memory = max(to_bytes(wanted.memory), self._quoted(task.hash))
        asked = (
            self._total if task.hash in self._alone else (1, wanted.cpus, memory, bool(wanted.accelerator))
        )
        need = tuple(map(min, asked, self._total))
        for total, *parts in zip(self._total, need, *self._held.values(), strict=True):
            if sum(parts) > total + 1e-9:
                return None
        self._held[task.hash] = need
        return Place()

    def release(self, hash: str) -> None:
        self._held.pop(hash, None)

    def avoid_region(self, hash: str) -> None:
        pass

    def out_of_memory(self, task: Task, move_up: bool) -> bool:
        if self._held.keys() - {task.hash}:
            self._crowded.add(task.hash)
        has_more = task.hash in self._crowded and task.hash not in self._alone
        if move_up:
            self._alone.add(task.hash)
        return has_more

    def why_not(self, task: Task) -> str:
        return "this machine is busy"

    def has_better(self, task: Task, immediately: bool) -> bool:
        return False
