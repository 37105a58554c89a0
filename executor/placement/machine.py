"""What is free on this machine."""

from executor.placement import Place, Task
from executor.resources import to_bytes


class Machine:
    """A request larger than the machine gets all of it, and its devices serve one step at a time."""

    def __init__(self, slots: int, cpus: float, memory: int) -> None:
        self._total = (slots, cpus, memory, 1)
        self._held: dict[str, tuple[float, ...]] = {}

    def take(self, task: Task) -> Place | None:
        wanted = task.resources
        need = tuple(
            map(min, (1, wanted.cpus, to_bytes(wanted.memory), bool(wanted.accelerator)), self._total)
        )
        for total, *parts in zip(self._total, need, *self._held.values(), strict=True):
            if sum(parts) > total + 1e-9:
                return None
        self._held[task.hash] = need
        return Place()

    def release(self, hash: str) -> None:
        self._held.pop(hash, None)

    def shun(self, hash: str) -> None:
        pass

    def why_not(self, task: Task) -> str:
        return "this machine is busy"

    def has_better(self, task: Task, at_once: bool) -> bool:
        return False
