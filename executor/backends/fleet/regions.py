"""Choosing each region's backend."""

from executor.backends.allocations.pool import AllocationPool
from executor.backends.allocations.provider import Provider
from executor.backends.ray.api import Cluster
from executor.backends.ray.connection import RegionConnection
from executor.backends.remote.messages import AgentConfig
from executor.backends.remote.package import Package
from executor.backends.remote.regions import ClusterStatus, Emit, RegionBackend, Unreachable
from executor.backends.skypilot.provider import SkyPilot
from executor.backends.slurm.provider import Slurm
from executor.config.settings import Settings
from executor.store.ledger import Ledger


def status_of(name: str, settings: Settings) -> ClusterStatus:
    """Ask a region which hosts it has."""
    try:
        return ClusterStatus(name, (_provider(name, settings) or Cluster(settings.regions[name])).hosts())
    except Unreachable as error:
        return ClusterStatus(name, [], str(error))


def connect(ledger: Ledger, package: Package, config: AgentConfig, emit: Emit) -> RegionBackend:
    if provider := _provider(config.region, config.settings):
        return AllocationPool(provider, ledger, package, config, emit)
    return RegionConnection(ledger, package, config, emit)


def _provider(name: str, settings: Settings) -> Provider | None:
    region = settings.regions[name]
    if region.slurm is not None:
        return Slurm(region, settings.store)
    return SkyPilot(region, settings.store) if region.skypilot else None
