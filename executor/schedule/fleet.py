"""Choosing a region for each task.

Of the hardware that it fits, a task goes where there is room now, then where its checkpoint is, then to
the cheapest kind, and among regions with that kind to the one that has its inputs, or else is cheaper.
This is only an estimate of what each cluster has free. Ray has the last word, and a task that does not
start is brought back here.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from executor.config.settings import Region, Settings
from executor.cost.selection import HardwareSelector, QuoteFunction
from executor.declare.resources import Resources, to_bytes
from executor.errors import UsageError
from executor.hardware.accelerators import CPU, Demand, demand, kind_of
from executor.hardware.places import Place
from executor.schedule.capacity import Task
from stepwell_common.text import size, suggest


@dataclass(frozen=True)
class HostSpec:
    cpus: float
    memory: int
    kind: str = CPU
    chips: int = 0
    alive: bool = True

    def suits(self, wanted: Demand) -> bool:
        has_chips = wanted.kind in (CPU, self.kind) and wanted.chips <= self.chips
        return has_chips and wanted.cpus <= self.cpus and wanted.memory <= self.memory


@dataclass(frozen=True)
class InputData:
    """Something that a task reads, and the regions that have it already."""

    id: str
    bytes: int
    regions: frozenset[str]
    is_checkpoint: bool = False


@dataclass
class _Region:
    settings: Region
    hosts: list[HostSpec] = field(default_factory=list)
    ever_seen: Counter[HostSpec] = field(default_factory=Counter)
    problem: str | None = None
    troubled: float = -math.inf  # When it last could not be reached.
    crowded: dict[str, float] = field(default_factory=dict)  # When each kind last turned out to be taken.
    used: dict[str, float] = field(default_factory=Counter)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        self.quota = {kind_of(name): count for name, count in self.settings.accelerators.items()}

    def could_ever(self, wanted: Demand) -> bool:
        if self.quota and wanted.kind == CPU:
            return True  # It has an autoscaler, whose machines are not known until they are asked for.
        suitable = sum(count for host, count in self.ever_seen.items() if host.suits(wanted))
        return suitable >= wanted.hosts or self.quota.get(wanted.kind, 0) >= wanted.units

    def free_now(self, wanted: Demand) -> float:
        hosts = [host for host in self.hosts if host.alive and wanted.kind in (CPU, host.kind)]
        if sum(host.suits(wanted) for host in hosts) < wanted.hosts:
            return -math.inf
        if wanted.is_tpu:
            return len(hosts) // wanted.hosts - self.used[wanted.kind]
        return sum(host.chips if wanted.chips else host.cpus for host in hosts) - self.used[wanted.kind]

    def has_room(self, wanted: Demand) -> bool:
        """Whether it is worth asking: there is a machine, or the autoscaler may bring one."""
        if self.problem or self.free_now(wanted) >= wanted.units:
            return not self.problem
        if wanted.kind == CPU:  # One job more than fits is enough to make an autoscaler act.
            return bool(self.quota) and (not self.used[CPU] or self.free_now(wanted) >= 0)
        return self.quota.get(wanted.kind, 0) - self.used[wanted.kind] >= wanted.units


class Fleet:
    def __init__(
        self,
        settings: Settings,
        cargo: Callable[[str], list[InputData]],
        quote: QuoteFunction,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.moved = 0
        self._regions = {name: _Region(region) for name, region in settings.regions.items()}
        self._cooldown, self._cap = settings.cooldown_seconds, to_bytes(settings.max_transfer)
        self._cargo, self._selector, self._clock = cargo, HardwareSelector(quote), clock
        self._usd_a_byte = (settings.transfer_price or 0) / 1e9
        self._held: dict[str, tuple[str, Demand]] = {}
        self._avoided: dict[str, dict[str, float]] = {}
        self._sent: set[tuple[str, str]] = set()
        self._known_ways: dict[Resources, list[tuple[str, Demand]]] = {}

    def observe(self, name: str, hosts: list[HostSpec], problem: str | None = None) -> None:
        """Take in a region's machines, or the reason why it cannot be reached."""
        region = self._regions[name]
        region.problem = problem
        if problem:
            region.troubled = self._clock()
        elif hosts != region.hosts:
            region.hosts = hosts
            region.ever_seen |= Counter(
                HostSpec(host.cpus, host.memory, host.kind, host.chips) for host in hosts
            )
            self._known_ways.clear()

    def check(self, name: str, resources: Resources) -> None:
        """Refuse a request that no region could ever meet."""
        for region in resources.regions:
            if region not in self._regions:
                raise UsageError(
                    f"{name} asks for the region {region!r}, which stepwell.toml lacks. "
                    f"{suggest(region, self._regions)}"
                )
        if not self._ways(resources):
            wanted = " or ".join(
                str(demand(resources, None if a == "any" else a)) for a in resources.accelerators or ["any"]
            )
            offers = "; ".join(
                f"{region}: {self._offer(region)}" for region in resources.regions or self._regions
            )
            raise UsageError(
                f"{name} needs {wanted}, which no allowed region has ({offers}). Ask for something else, "
                "or list what a region's autoscaler can add under `accelerators` in stepwell.toml."
            )

    def take(self, task: Task) -> Place | None:
        if not (ways := self._open_ways(task)):
            return None
        place = self._place(*(way := self._best(task, ways)))
        if refusal := self._selector.quote(task.hash, place).refusal:
            raise UsageError(refusal)
        name, wanted = self._held[task.hash] = way
        self._regions[name].used[wanted.kind] += wanted.units
        self.send(task.hash, name)
        return place

    def preview(self, task: Task) -> Place:
        """Where a task that has passed `check` would go if nothing else were running."""
        return self._place(*self._best(task, self._affordable_ways(task)))

    def send(self, hash: str, region: str) -> int:
        """Count what the task needs brought to `region` as being there. Returns its size."""
        missing = self._missing(hash, region)
        self._sent.update((cargo.id, region) for cargo in missing)
        self.moved += (total := sum(cargo.bytes for cargo in missing))
        return total

    def release(self, hash: str) -> None:
        if way := self._held.pop(hash, None):
            self._regions[way[0]].used[way[1].kind] -= way[1].units

    def avoid_region(self, hash: str) -> None:
        if way := self._held.get(hash):
            self._avoided.setdefault(hash, {})[way[0]] = self._clock()

    def out_of_memory(self, task: Task, move_up: bool) -> bool:
        places = [self._place(*way) for way in self._ways(task.resources)]
        way = self._held.get(task.hash)
        return way is not None and self._selector.out_of_memory(task.hash, self._place(*way), places, move_up)

    def note_contention(self, hash: str) -> None:
        """Others are using what the task was sent for."""
        if way := self._held.get(hash):
            self._regions[way[0]].crowded[way[1].kind] = self._clock()

    def has_better(self, task: Task, immediately: bool) -> bool:
        others = [way for way in self._open_ways(task) if way != self._held[task.hash]]
        return any(self._is_ready(*way) for way in others) if immediately else bool(others)

    def why_not(self, task: Task) -> str:
        def reason(name: str, wanted: Demand) -> str:
            if problem := self._regions[name].problem:
                return f"{name} cannot be reached ({problem})"
            if not self._within_cap(task, name):
                return f"{name} would take the launch past max_transfer"
            if self._is_recent(self._avoided.get(task.hash, {}).get(name)):
                return f"{name} has just lost it, and is cooling down"
            return f"{name} has no free {wanted}"

        return "; ".join(dict.fromkeys(reason(*way) for way in self._costs(task)))

    def _ways(self, resources: Resources) -> list[tuple[str, Demand]]:
        """Each region and choice of hardware that could ever meet a request."""

        def ways(accelerators: Callable[[_Region], list[str | None]]) -> Iterator[tuple[str, Demand]]:
            for name in resources.regions or self._regions:
                wanted = [demand(resources, choice) for choice in accelerators(self._regions[name])]
                yield from ((name, each) for each in wanted if self._regions[name].could_ever(each))

        def whatever_it_has(region: _Region) -> list[str | None]:
            kinds = sorted({*region.quota, *(host.kind for host in region.ever_seen)} - {CPU})
            return [
                k for k in kinds if not (one := demand(Resources(), k)).is_tpu or one.hosts == resources.hosts
            ]

        if resources not in self._known_ways:
            named = [choice for choice in resources.accelerators if choice != "any"]
            found = list(ways(lambda _: list(named)))
            if "any" in resources.accelerators:
                found += ways(whatever_it_has)
            if not found and (not named or "any" in resources.accelerators):
                found += ways(lambda _: [None])
            self._known_ways[resources] = found
        return self._known_ways[resources]

    def _place(self, name: str, wanted: Demand) -> Place:
        region = self._regions[name]
        units = max(region.quota.get(wanted.kind, 0), region.free_now(wanted))
        memory = 0 if wanted.chips else max((host.memory for host in region.ever_seen), default=0)
        return Place(name, wanted, max(1, int(units / (wanted.units or 1))), memory)

    def _costs(self, task: Task) -> dict[tuple[str, Demand], float]:
        """The ways that suit the task, and what each would cost."""
        ways = {self._place(*way): way for way in self._ways(task.resources)}
        return {ways[place]: usd for place, usd in self._selector.costs(task.hash, list(ways)).items()}

    def _affordable_ways(self, task: Task) -> list[tuple[str, Demand]]:
        ways = self._costs(task)
        affordable = [way for way in ways if self._within_cap(task, way[0])]
        if ways and not affordable:
            least = min(sum(cargo.bytes for cargo in self._missing(task.hash, name)) for name, _ in ways)
            raise UsageError(
                f"It needs {size(least)} copied between regions, on top of {size(self.moved)} so far, and "
                f"the cap is {size(self._cap)}. Raise max_transfer in stepwell.toml, or allow a region that "
                "has its inputs."
            )
        return affordable

    def _open_ways(self, task: Task) -> list[tuple[str, Demand]]:
        if not any(self._regions[name].has_room(wanted) for name, wanted in self._ways(task.resources)):
            return []  # The usual case in a long queue, and it needs no look at the task's inputs.
        reachable = [way for way in self._affordable_ways(task) if not self._regions[way[0]].problem]
        avoided = self._avoided.get(task.hash, {})
        cool = [way for way in reachable if not self._is_recent(avoided.get(way[0]))]
        return [(name, wanted) for name, wanted in cool or reachable if self._regions[name].has_room(wanted)]

    def _best(self, task: Task, ways: list[tuple[str, Demand]]) -> tuple[str, Demand]:
        costs, avoided = self._costs(task), self._avoided.get(task.hash, {})

        def to_move(name: str) -> int:
            return sum(cargo.bytes for cargo in self._missing(task.hash, name))

        def rank(way: tuple[str, Demand]) -> tuple[float, ...]:
            (name, wanted), missing = way, self._missing(task.hash, way[0])
            alike = (other for other in ways if other[1] == wanted)
            return (
                not self._is_ready(*way),
                avoided.get(name, -math.inf) if not self._is_ready(*way) else 0,
                self._is_recent(self._regions[name].troubled),
                any(cargo.is_checkpoint for cargo in missing),
                min(costs[other] + to_move(other[0]) * self._usd_a_byte for other in alike),
                to_move(name),
                len(missing),
                costs[way],
            )

        return min(ways, key=rank)

    def _is_ready(self, name: str, wanted: Demand) -> bool:
        region = self._regions[name]
        crowded = self._is_recent(region.crowded.get(wanted.kind))
        return not region.problem and not crowded and region.free_now(wanted) >= wanted.units

    def _is_recent(self, when: float | None) -> bool:
        return when is not None and self._clock() - when < self._cooldown

    def _missing(self, hash: str, region: str) -> list[InputData]:
        return [c for c in self._cargo(hash) if region not in c.regions and (c.id, region) not in self._sent]

    def _within_cap(self, task: Task, region: str) -> bool:
        return self.moved + sum(cargo.bytes for cargo in self._missing(task.hash, region)) <= self._cap

    def _offer(self, name: str) -> str:
        region = self._regions[name]
        if region.problem:
            return f"cannot be reached, {region.problem}"
        shapes = {f"{host.kind} with {host.chips} chips a host" for host in region.ever_seen if host.chips}
        largest = max(region.ever_seen, key=lambda host: host.cpus, default=HostSpec(0, 0))
        hosts = f"{region.ever_seen.total()} hosts of up to {largest.cpus:g} cpus and {size(largest.memory)}"
        return ", ".join([*sorted(shapes | set(region.quota)), hosts])
