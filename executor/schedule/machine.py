"""Tracks the free slots, CPUs, memory and accelerators of this machine."""

from collections.abc import Callable

from executor.declare.resources import to_bytes
from executor.hardware.places import Place
from executor.schedule.capacity import Task


class Machine:
    """Local capacity. An oversized request gets the whole machine, and accelerators serve one step at a time.

    `quoted` returns a task's expected memory, and may raise to refuse the task.
    """

    def __init__(
        self, slots: int, cpus: float, memory: int, quoted: Callable[[str], int] = lambda _: 0
    ) -> None:
        self._total, self._quoted_memory = (slots, cpus, memory, 1), quoted
        self._oom_while_sharing: set[str] = set()
        self._exclusive: set[str] = set()  # Their retries get the whole machine.
        self._held: dict[str, tuple[float, ...]] = {}

    def take(self, task: Task) -> Place | None:
        if len(self._held) >= self._total[0]:
            return None
        wanted = task.resources
        memory = max(to_bytes(wanted.memory), self._quoted_memory(task.hash))
        asked = (1, wanted.cpus, memory, bool(wanted.accelerator))
        need = self._total if task.hash in self._exclusive else tuple(map(min, asked, self._total))
        for total, *amounts in zip(self._total, need, *self._held.values(), strict=True):
            if sum(amounts) > total + 1e-9:
                return None
        self._held[task.hash] = need
        return Place()

    def release(self, hash: str) -> None:
        self._held.pop(hash, None)

    def avoid_region(self, hash: str) -> None:
        pass

    def out_of_memory(self, task: Task, move_up: bool) -> bool:
        if self._held.keys() - {task.hash}:
            self._oom_while_sharing.add(task.hash)
        has_more = task.hash in self._oom_while_sharing and task.hash not in self._exclusive
        if move_up:
            self._exclusive.add(task.hash)
        return has_more

    def why_not(self, task: Task) -> str:
        return "this machine is busy"

    def has_better(self, task: Task, immediately: bool) -> bool:
        return False
