"""What a place has for a step, and at what price, whichever step that is."""

import dataclasses
import functools
from dataclasses import dataclass

from executor.config.settings import Settings
from executor.cost.prices import usd_an_hour
from executor.cost.quotes import Quote
from executor.declare.estimates import Hardware
from executor.declare.resources import Resources
from executor.hardware import machine
from executor.hardware.accelerators import CPU, Demand, demand
from executor.hardware.chips import hardware_for
from executor.hardware.places import LOCAL, Place

_ASSUMED_MEMORY_A_CORE = 4 * 10**9  # Of a host that an autoscaler has yet to add.


@dataclass(frozen=True)
class Offer:
    kind: str
    hardware: Hardware | None  # None for a kind that is not known.
    base: Quote  # It says nothing of any step yet.
    timing_key: str  # Runs with the same of these are taken to be equally fast.
    memory_is_known: bool  # There can be no more memory than it says.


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
            has = billed = place.demand
            assumed = int(_ASSUMED_MEMORY_A_CORE * max(1, has.cpus))
            memory = 0 if has.chips else max(has.memory, place.host_memory or assumed)
        else:
            has, billed, memory = self._here(resources)
        hardware = hardware_for(has, self._settings.hardware, memory)
        chips = has.hosts * (has.chips or 1)
        name = has.kind if has.is_tpu or chips == 1 else f"{has.kind}:{chips}"
        price = usd_an_hour(self._settings, place.region, billed)
        return Offer(
            has.kind,
            hardware,
            Quote(name, chips, hardware.memory if hardware else None, price, self._settings.transfer_price),
            timing_key=name if has.chips else f"{name} x {has.cpus:g}",
            memory_is_known=bool(has.chips) or place.region == LOCAL,
        )

    def _here(self, resources: Resources) -> tuple[Demand, Demand, int]:
        """What a step on this machine can use, what it pays for, and the memory of one chip."""
        cores = machine.cores()
        if resources.accelerator and (devices := self.local_devices):
            has = demand(Resources(cpus=cores), devices.accelerator)
            return has, has, devices.memory
        has = demand(Resources(cpus=cores), None)
        billed = has if resources.accelerator else dataclasses.replace(has, cpus=min(cores, resources.cpus))
        return has, billed, machine.process_memory_limit()
