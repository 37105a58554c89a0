import functools
from collections.abc import Container, Iterable, Iterator, Mapping

from executor.backends.local.pool import LocalBackend
from executor.config.settings import Settings
from executor.errors import UsageError
from executor.hardware.accelerators import kind_of
from executor.hardware.devices import available_cpus
from executor.hardware.machine import gpu_ids, total_memory
from executor.hardware.places import Place
from executor.identity.graph import Graph
from executor.plan.quoter import Quoter
from executor.plan.state import StepState
from executor.schedule.machine import Machine
from executor.worker.bundle import make_bundle


class LocalSite:
    def __init__(self, settings: Settings, graph: Graph, quoter: Quoter) -> None:
        self._settings, self._graph, self._quoter = settings, graph, quoter
        self._slots = settings.workers or available_cpus()
        self._backend: LocalBackend | None = None
        self._steps_bundled = 0

    def preview(self, steps: list[StepState]) -> Iterator[tuple[Place, int]]:
        machine = self.capacity()
        place = functools.cache(lambda resources: Place(concurrency=machine.concurrency(resources)))
        for step in steps:
            yield place(step.node.step.how.resources), 0

    def prepare(self) -> Settings:
        return self._settings

    def capacity(self) -> Machine:
        cpus, devices = max(self._slots, available_cpus()), self._gpus and self._quoter.offers.local_devices
        kind = kind_of(devices.accelerator) if devices else ""
        return Machine(self._slots, cpus, total_memory(), self._quoter.local_memory, self._gpus, kind)

    def backend(self) -> LocalBackend:
        if self._backend and self._steps_bundled == len(self._graph.hashes):
            return self._backend
        self._steps_bundled = len(self._graph.hashes)
        # A graph that grows between rounds can reach code that the warm workers were never given.
        bundle = make_bundle(self._graph)
        if self._backend is None or not self._backend.bundle.covers(bundle):
            self.close()
            self._backend = LocalBackend(bundle, max_idle=self._slots)
        return self._backend

    def uploads(self) -> Mapping[str, Container[str]]:
        return {}

    def start_coordinator(self, secrets: Iterable[str]) -> str:
        raise UsageError("coordinator is set, but this launch uses no regions. Unset it, or omit --local.")

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    @functools.cached_property
    def _gpus(self) -> tuple[str, ...] | None:
        return gpu_ids(self._settings.accelerator)
