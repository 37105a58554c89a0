"""A fleet of regions, for one launch."""

import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from executor.backends.fleet.regions import status_of
from executor.backends.fleet.router import Router
from executor.backends.ray import coordinator
from executor.backends.remote import libraries
from executor.backends.remote.messages import AgentConfig
from executor.backends.remote.package import local_source_files, make_package, project_root
from executor.backends.remote.regions import ClusterStatus
from executor.backends.remote.variables import named_variables
from executor.config.settings import Settings
from executor.errors import StoreError, UsageError
from executor.hardware.places import Place
from executor.identity.graph import Graph
from executor.plan.quoter import Quoter
from executor.plan.state import StepState
from executor.schedule.capacity import Task
from executor.schedule.fleet import Fleet, InputData
from executor.schedule.locality import Locality
from executor.store.ledger import Ledger
from executor.worker.bundle import make_bundle


class FleetSite:
    def __init__(
        self, settings: Settings, graph: Graph, ledger: Ledger, steps: Mapping[str, StepState], quoter: Quoter
    ) -> None:
        self._settings, self._graph, self._ledger, self._steps = settings, graph, ledger, steps
        self._locality = Locality(settings, ledger, steps)
        self._quoter = quoter
        self._backend: Router | None = None
        self._sent = frozenset[str]()

    def preview(self, steps: list[StepState]) -> Iterator[tuple[Place, int]]:
        def expected_bytes(step: StepState) -> int:
            _, estimate = self._quoter.terms(step.node.hash, step.place)
            return int(estimate.output_bytes) if estimate else 0

        def input_data(hash: str) -> list[InputData]:
            # An input that is not made yet draws its readers to its region, even if its size is unknown.
            unmade = [
                self._steps[other] for other in self._steps[hash].node.inputs if not self._steps[other].output
            ]
            return self._locality(hash) + [
                InputData(step.node.hash, expected_bytes(step), frozenset({step.region or ""}))
                for step in unmade
            ]

        fleet = self._with_status(Fleet(self._settings, input_data, self._quoter))
        for step in steps:
            fleet.check(step.node.name, step.node.step.how.resources)
            self._check_environment(step)
        for step in steps:
            try:
                place = fleet.preview(Task(step.node.hash, (), step.node.step.how.resources))
            except UsageError as error:
                raise UsageError(f"{step.node.name} cannot be placed. {error}") from None
            yield place, fleet.send(step.node.hash, place.region)

    def prepare(self) -> Settings:
        if self._backend is None:
            regions = self._settings.regions.items()
            shares = {
                name: replace(region, store=self._ledger.region_root(region.store))
                for name, region in regions
            }
            self._settings = replace(self._settings, regions=shares)
            self._locality = Locality(self._settings, self._ledger, self._steps)
            self.backend()  # Packing the project is one of the checks.
        return self._settings

    def capacity(self) -> Fleet:
        return self._fleet

    def backend(self) -> Router:
        bundle = make_bundle(self._graph)
        if self._backend is None or not self._backend.bundle.covers(bundle):
            self.close()
            root = project_root()
            exclude = [*local_source_files(self._graph), *self._settings.token_files]
            package = make_package(root, bundle, exclude)
            self._sent = package.paths
            config = AgentConfig(
                self._settings,
                bundle,
                str(root),
                libraries.versions_to_match(self._graph),
                named_variables(self._graph, self._settings.untracked),
            )
            self._backend = Router(self._fleet, self._ledger, package, config)
        return self._backend

    def uploads(self) -> Mapping[str, Container[str]]:
        return {name: self._sent for name, region in self._settings.regions.items() if region.slurm is None}

    def start_coordinator(self, secrets: Iterable[str]) -> str:
        return coordinator.submit(self._settings, self._graph, self._ledger, secrets)

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    def _check_environment(self, step: StepState) -> None:
        how, regions = step.node.step.how, self._settings.regions
        others = [name for name in how.resources.regions or regions if not regions[name].ray]
        if others and (keys := sorted(how.runtime_env.keys() - {"py_executable"})):
            raise UsageError(
                f"{step.node.name} has env={{{keys[0]!r}: ...}}, which only Ray can set up, and may run in "
                f"{others[0]}. Use py_executable, or name Ray regions in its Resources(regions=...)."
            )

    @functools.cached_property
    def _fleet(self) -> Fleet:
        return self._with_status(Fleet(self._settings, self._locality, self._quoter))

    def _with_status(self, fleet: Fleet) -> Fleet:
        for status in self._initial_statuses:
            fleet.observe(status.region, status.hosts, status.problem)
        return fleet

    @functools.cached_property
    def _initial_statuses(self) -> list[ClusterStatus]:
        with ThreadPoolExecutor() as pool:
            statuses = list(pool.map(lambda name: status_of(name, self._settings), self._settings.regions))
        if all(status.problem for status in statuses):
            problems = "; ".join(f"{status.region}: {status.problem}" for status in statuses)
            fix = "Check stepwell.toml, or run with --local."
            raise StoreError(f"No region can be reached ({problems}). {fix}")
        return statuses
