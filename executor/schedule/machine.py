"""Tracks the free slots, CPUs, memory and accelerators of this machine."""

from collections.abc import Callable

from executor.declare.resources import Resources, to_bytes
from executor.hardware.accelerators import gpus_to_use
from executor.hardware.places import Place
from executor.schedule.capacity import Task


class Machine:
    """Local capacity. An oversized request gets the whole machine.

    `gpus` are handed out by id. Other accelerators serve one step at a time, and None means that there are
    none to hide from the rest. `quoted` returns a task's expected memory, and may raise to refuse the task.
    """

    def __init__(
        self,
        slots: int,
        cpus: float,
        memory: int,
        quoted: Callable[[str], int] = lambda _: 0,
        gpus: tuple[str, ...] | None = None,
        gpu_kind: str = "",
    ) -> None:
        self._gpus, self._gpu_kind, self._devices = gpus, gpu_kind, len(gpus or ()) or 1
        self._total, self._quoted_memory = (slots, cpus, memory, self._devices), quoted
        self._oom_while_sharing: set[str] = set()
        self._exclusive: set[str] = set()  # Their retries get the whole machine.
        self._held: dict[str, tuple[float, ...]] = {}
        self._gpus_held: dict[str, tuple[str, ...]] = {}

    def concurrency(self, resources: Resources) -> int:
        """How many steps with this request the slots and devices allow at once."""
        slots, devices = self._total[0], self._devices_for(resources)
        return min(slots, self._devices // devices) if devices else slots

    def take(self, task: Task) -> Place | None:
        if len(self._held) >= self._total[0]:
            return None
        wanted, devices = task.resources, self._devices_for(task.resources)
        memory = max(to_bytes(wanted.memory), self._quoted_memory(task.hash))
        asked = (1, wanted.cpus, memory, devices)
        need = self._total if task.hash in self._exclusive else tuple(map(min, asked, self._total))
        for total, *amounts in zip(self._total, need, *self._held.values(), strict=True):
            if sum(amounts) > total + 1e-9:
                return None
        self._held[task.hash] = need
        if self._gpus is None or (devices and not self._gpus):
            return Place()
        in_use = {gpu for held in self._gpus_held.values() for gpu in held}
        self._gpus_held[task.hash] = tuple(gpu for gpu in self._gpus if gpu not in in_use)[:devices]
        return Place(gpus=self._gpus_held[task.hash])

    def release(self, hash: str) -> None:
        self._held.pop(hash, None)
        self._gpus_held.pop(hash, None)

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

    def _devices_for(self, resources: Resources) -> int:
        return gpus_to_use(resources, self._gpu_kind, self._devices) if resources.accelerator else 0
