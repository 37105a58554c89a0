"""The hardware that a place offers and its price, independent of any step."""

import dataclasses
import functools
from dataclasses import dataclass

from executor.config.settings import Settings
from executor.cost.prices import usd_an_hour
from executor.cost.quotes import Quote
from executor.declare.estimates import Hardware
from executor.declare.resources import Resources, to_bytes
from executor.hardware import machine
from executor.hardware.accelerators import CPU, Demand, chip_of, demand, gpus_to_use
from executor.hardware.chips import hardware_for
from executor.hardware.places import LOCAL, Place

_ASSUMED_MEMORY_PER_CORE = 4 * 10**9  # For a host that an autoscaler has not added yet.


@dataclass(frozen=True)
class Offer:
    kind: str
    hardware: Hardware | None  # None for an unknown kind.
    base: Quote  # Only hardware and prices are filled in.
    timing_key: str  # Runs with the same key are assumed to be equally fast.
    memory_is_known: bool  # False where the memory is only assumed.
    disk: int = 0  # On each host, if the region says.


class Offers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.at = functools.cache(self._at)

    @functools.cached_property
    def local_devices(self) -> machine.Devices | None:
        """The accelerators of this machine."""
        named = self._settings.accelerator
        if not named:
            return machine.gpus()
        return None if named.lower() == CPU else machine.Devices(named, 0)

    def _at(self, place: Place, resources: Resources) -> Offer:
        if place.demand:
            usable = billed = place.demand
            assumed = int(_ASSUMED_MEMORY_PER_CORE * max(1, usable.cpus))
            memory = 0 if usable.chips else max(usable.memory, place.host_memory or assumed)
        else:
            usable, billed, memory = self._local(resources)
        hardware = hardware_for(usable, self._settings.hardware, memory)
        chips = usable.hosts * (usable.chips or 1)
        name = usable.kind if usable.is_tpu or chips == 1 else f"{usable.kind}:{chips}"
        price = usd_an_hour(self._settings, place.region, billed)
        # Ray calls both sizes "A100", so the smaller is only assumed.
        is_either_a100 = (
            usable.kind == "A100" and not memory and "A100" not in map(chip_of, self._settings.hardware)
        )
        return Offer(
            usable.kind,
            hardware,
            Quote(name, chips, hardware.memory if hardware else None, price, self._settings.transfer_price),
            timing_key=name if usable.chips else f"{name} x {usable.cpus:g}",
            memory_is_known=(bool(usable.chips) or place.region == LOCAL) and not is_either_a100,
            disk=to_bytes(region.disk) if (region := self._settings.regions.get(place.region)) else 0,
        )

    def _local(self, resources: Resources) -> tuple[Demand, Demand, int]:
        """Return what a local step can use, what it is billed for, and the memory per chip."""
        cores = machine.cores()
        if resources.accelerator and (devices := self.local_devices):
            usable = demand(Resources(cpus=cores), devices.accelerator)
            if not usable.is_tpu:
                usable = dataclasses.replace(usable, chips=gpus_to_use(resources, usable.kind, usable.chips))
            return usable, usable, devices.memory
        usable = demand(Resources(cpus=cores), None)
        billed = (
            usable if resources.accelerator else dataclasses.replace(usable, cpus=min(cores, resources.cpus))
        )
        return usable, billed, machine.process_memory_limit()
