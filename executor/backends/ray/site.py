"""A fleet of regions, for the length of one launch."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from executor.backends.ray import coordinator, libraries
from executor.backends.ray.api import Cluster, Unreachable
from executor.backends.ray.backend import RayBackend
from executor.backends.ray.link import Survey
from executor.backends.ray.messages import Briefing
from executor.backends.ray.package import make_package, project_root
from executor.config.settings import Settings
from executor.errors import StoreError, UsageError
from executor.hardware.places import Place
from executor.identity.graph import Graph
from executor.plan.quoter import Quoter
from executor.plan.state import StepState
from executor.schedule.capacity import Task
from executor.schedule.fleet import Fleet, InputData
from executor.schedule.locality import Locality
from executor.store.files import local_path
from executor.store.ledger import Ledger
from executor.worker.bundle import make_bundle


class RaySite:
    def __init__(
        self, settings: Settings, graph: Graph, ledger: Ledger, rows: Mapping[str, StepState], quoter: Quoter
    ) -> None:
        self._settings, self._graph, self._ledger, self._rows = settings, graph, ledger, rows
        self._locality = Locality(settings, ledger, rows)
        self._quoter = quoter
        self._backend: RayBackend | None = None

    def preview(self, rows: list[StepState]) -> Iterator[tuple[Place, int]]:
        def expected_bytes(row: StepState) -> int:
            _, estimate = self._quoter.terms(row.node.hash, row.place)
            return int(estimate.output_bytes) if estimate else 0

        def cargo(hash: str) -> list[InputData]:
            # An input that is not made yet draws its readers to its region, even if its size is unknown.
            unmade = [
                self._rows[other] for other in self._rows[hash].node.inputs if not self._rows[other].output
            ]
            return self._locality(hash) + [
                InputData(row.node.hash, expected_bytes(row), frozenset({row.region or ""})) for row in unmade
            ]

        fleet = self._surveyed(Fleet(self._settings, cargo, self._quoter))
        for row in rows:
            fleet.check(row.node.name, row.node.step.how.resources)
        for row in rows:
            try:
                place = fleet.preview(Task(row.node.hash, (), row.node.step.how.resources))
            except UsageError as error:
                raise UsageError(f"{row.node.name} cannot be placed. {error}") from None
            yield place, fleet.send(row.node.hash, place.region)

    def prepare(self) -> Settings:
        if self._backend is None:
            regions = self._settings.regions.items()
            shares = {
                name: replace(region, store=self._ledger.region_root(region.store))
                for name, region in regions
            }
            self._settings = replace(self._settings, regions=shares)
            self._locality = Locality(self._settings, self._ledger, self._rows)
            self.backend()  # Packing the project is one of the checks.
        return self._settings

    def capacity(self) -> Fleet:
        return self._fleet

    def backend(self) -> RayBackend:
        bundle = make_bundle(self._graph)
        if self._backend is None or not self._backend.bundle.serves(bundle):
            self.close()
            root = project_root()
            sources = {
                source for node in self._graph.nodes.values() for source in node.sources if source.is_copied
            }
            data = [file for source in sources if local_path(source.url) for file in source.files]
            package = make_package(root, bundle, without=[*data, *self._settings.token_files])
            briefing = Briefing(self._settings, bundle, str(root), libraries.that_matter(self._graph))
            self._backend = RayBackend(self._fleet, self._ledger, package, briefing)
        return self._backend

    def hand_over(self, secrets: Iterable[str]) -> str:
        return coordinator.submit(self._settings, self._graph, self._ledger, secrets)

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    @functools.cached_property
    def _fleet(self) -> Fleet:
        return self._surveyed(Fleet(self._settings, self._locality, self._quoter))

    def _surveyed(self, fleet: Fleet) -> Fleet:
        for survey in self._first_surveys:
            fleet.observe(survey.region, survey.hosts, survey.problem)
        return fleet

    @functools.cached_property
    def _first_surveys(self) -> list[Survey]:
        def survey(name: str) -> Survey:
            try:
                return Survey(name, Cluster(self._settings.regions[name]).hosts())
            except Unreachable as error:
                return Survey(name, [], str(error))

        with ThreadPoolExecutor() as pool:
            surveys = list(pool.map(survey, self._settings.regions))
        if all(survey.problem for survey in surveys):
            problems = "; ".join(f"{survey.region}: {survey.problem}" for survey in surveys)
            raise StoreError(
                f"No region can be reached ({problems}). Check stepwell.toml, or run with --local."
            )
        return surveys
