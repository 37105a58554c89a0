"""Choosing where a launch runs. Only the backend that is used gets imported."""

from collections.abc import Mapping

from executor.backends import Site
from executor.config.settings import Settings
from executor.identity.graph import Graph
from executor.plan.quoter import Quoter
from executor.plan.state import StepState
from executor.store.ledger import Ledger


def open_site(
    settings: Settings, graph: Graph, ledger: Ledger, steps: Mapping[str, StepState], quoter: Quoter
) -> Site:
    if settings.regions:
        from executor.backends.fleet.site import FleetSite

        return FleetSite(settings, graph, ledger, steps, quoter)
    from executor.backends.local.site import LocalSite

    return LocalSite(settings, graph, quoter)
