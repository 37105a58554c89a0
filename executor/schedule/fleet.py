"""Chooses a region and hardware for each task.

Among the options that a task fits, it prefers free capacity, then the region with its checkpoint, then the
cheapest hardware, then the region with its inputs, then the cheaper region. Free capacity is only an
estimate: a task that the cluster does not start is placed again.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from executor.config.regions import Region
from executor.config.settings import Settings
from executor.cost.selection import HardwareSelector, QuoteFunction
from executor.declare.resources import Resources, to_bytes
from executor.errors import UsageError
from executor.hardware.accelerators import CPU, Demand, demand, kind_of
from executor.hardware.places import Place
from executor.schedule.capacity import Task
from stepwell_common.text import size, suggest

_MAX_TRANSFER = "100GB"


class _Option(NamedTuple):
    region: str
    demand: Demand


@dataclass(frozen=True)
class HostSpec:
    cpus: float
    memory: int
    kind: str = CPU
    chips: int = 0
    alive: bool = True
    used_cpus: float = 0  # By anyone, where the cluster says.
    used_chips: int = 0

    def fits(self, wanted: Demand) -> bool:
        has_chips = wanted.kind in (CPU, self.kind) and wanted.chips <= self.chips
        return has_chips and wanted.cpus <= self.cpus and wanted.memory <= self.memory

    def unused(self, wanted: Demand) -> float:
        """How many of the chips, or else CPUs, that nobody is using could serve `wanted`."""
        cpus, chips = self.cpus - self.used_cpus, self.chips - self.used_chips
        return 0 if cpus < wanted.cpus or chips < wanted.chips else chips if wanted.chips else cpus


@dataclass(frozen=True)
class InputData:
    """An input, source or checkpoint that a task reads, and the regions that already have it."""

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
    last_unreachable: float = -math.inf
    contended: dict[str, float] = field(default_factory=dict)  # When each kind was last found busy.
    used: dict[str, float] = field(default_factory=Counter)  # type: ignore[arg-type]
    jobs: int = 0

    def __post_init__(self) -> None:
        self.quota = {kind_of(name): count for name, count in self.settings.accelerators.items()}

    @property
    def has_queue(self) -> bool:
        """Whether it takes jobs that it cannot start yet, and so has room however busy it is."""
        return not self.settings.ray

    @property
    def addable(self) -> dict[str, int]:
        """The accelerators that it may have without showing them. Slurm lists every node that it has."""
        return {} if self.settings.slurm is not None and self.ever_seen else self.quota

    def could_ever_fit(self, wanted: Demand) -> bool:
        if self.settings.skypilot and not self.quota:
            return True
        if self.has_queue and self.quota.get(wanted.kind, math.inf) < wanted.units:
            return False
        if self.addable and wanted.kind == CPU:
            return True  # An autoscaler's hosts are unknown until they are requested.
        suitable = sum(count for host, count in self.ever_seen.items() if host.fits(wanted))
        return suitable >= wanted.hosts or self.addable.get(wanted.kind, 0) >= wanted.units

    def free_now(self, wanted: Demand) -> float:
        hosts = [host for host in self.hosts if host.alive and wanted.kind in (CPU, host.kind)]
        if sum(host.fits(wanted) for host in hosts) < wanted.hosts:
            return -math.inf
        if wanted.is_tpu:
            return len(hosts) // wanted.hosts - self.used[wanted.kind]
        free = sum(host.chips if wanted.chips else host.cpus for host in hosts) - self.used[wanted.kind]
        return min(free, sum(host.unused(wanted) for host in hosts))

    def has_room(self, wanted: Demand) -> bool:
        """Whether a host is free, or the autoscaler may add one."""
        if self.has_queue:
            within_quota = self.used[wanted.kind] + wanted.units <= self.quota.get(wanted.kind, math.inf)
            return not self.problem and within_quota and self.jobs < self.settings.job_limit
        if self.problem or self.free_now(wanted) >= wanted.units:
            return not self.problem
        if wanted.kind == CPU:  # One job more than fits is enough to make an autoscaler act.
            return bool(self.quota) and (not self.used[CPU] or self.free_now(wanted) >= 0)
        return self.quota.get(wanted.kind, 0) - self.used[wanted.kind] >= wanted.units


class Fleet:
    def __init__(
        self,
        settings: Settings,
        locality: Callable[[str], list[InputData]],
        quote: QuoteFunction,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.moved = 0
        self._regions = {name: _Region(region) for name, region in settings.regions.items()}
        self._cooldown, self._max_transfer = (
            settings.cooldown_seconds,
            to_bytes(_MAX_TRANSFER if settings.max_transfer is None else settings.max_transfer),
        )
        self._failovers_count = settings.max_transfer is not None
        self._locality, self._selector, self._clock = locality, HardwareSelector(quote), clock
        self._usd_per_byte = (settings.transfer_price or 0) / 1e9
        self._held: dict[str, _Option] = {}
        self._avoided: dict[str, dict[str, float]] = {}
        self._sent: set[tuple[str, str]] = set()
        self._known_options: dict[Resources, list[_Option]] = {}

    def observe(self, name: str, hosts: list[HostSpec], problem: str | None = None) -> None:
        """Update a region's hosts, or record why it cannot be reached."""
        region = self._regions[name]
        region.problem = problem
        if problem:
            region.last_unreachable = self._clock()
        elif hosts != region.hosts:
            region.hosts = hosts
            region.ever_seen |= Counter(
                HostSpec(host.cpus, host.memory, host.kind, host.chips) for host in hosts
            )
            self._known_options.clear()

    def check(self, name: str, resources: Resources) -> None:
        """Refuse a request that no region could ever meet."""
        for region in resources.regions:
            if region not in self._regions:
                raise UsageError(
                    f"{name} asks for the region {region!r}, which is not in stepwell.toml. "
                    f"{suggest(region, self._regions)}"
                )
        if not self._options(resources):
            wanted = " or ".join(
                str(demand(resources, None if a == "any" else a)) for a in resources.accelerators or ["any"]
            )
            inventory = "; ".join(
                f"{region}: {self._inventory(region)}" for region in resources.regions or self._regions
            )
            raise UsageError(
                f"{name} needs {wanted}, which no allowed region has ({inventory}). Ask for something else, "
                "or list what a region's autoscaler can add under `accelerators` in stepwell.toml."
            )

    def take(self, task: Task) -> Place | None:
        if not (options := self._open_options(task)):
            return None
        place = self._place(*(option := self._best(task, options)))
        if refusal := self._selector.quote(task.hash, place).refusal:
            raise UsageError(refusal)
        name, wanted = self._held[task.hash] = option
        self._regions[name].used[wanted.kind] += wanted.units
        self._regions[name].jobs += 1
        self.send(task.hash, name)
        return place

    def preview(self, task: Task) -> Place:
        """Where a task that has passed `check` would go if nothing else were running."""
        return self._place(*self._best(task, self._options_within_cap(task)))

    def send(self, hash: str, region: str) -> int:
        """Record the task's missing inputs as copied to `region`. Returns their size."""
        missing = self._missing(hash, region)
        total = sum(data.bytes for data in missing)
        self.moved += 0 if self._is_free_failover(hash) else total
        self._sent.update((data.id, region) for data in missing)
        return total

    def release(self, hash: str) -> None:
        if option := self._held.pop(hash, None):
            self._regions[option.region].used[option.demand.kind] -= option.demand.units
            self._regions[option.region].jobs -= 1

    def avoid_region(self, hash: str) -> None:
        if option := self._held.get(hash):
            self._avoided.setdefault(hash, {})[option.region] = self._clock()

    def out_of_memory(self, task: Task, move_up: bool) -> bool:
        places = [self._place(*option) for option in self._options(task.resources)]
        option = self._held.get(task.hash)
        return option is not None and self._selector.out_of_memory(
            task.hash, self._place(*option), places, move_up
        )

    def note_contention(self, hash: str) -> None:
        """Record that other jobs are using the hardware that the task was sent to."""
        if option := self._held.get(hash):
            self._regions[option.region].contended[option.demand.kind] = self._clock()

    def has_better(self, task: Task, immediately: bool) -> bool:
        held = self._held[task.hash]
        others = [option for option in self._open_options(task) if option != held]
        # A place in a queue is given up only for free hardware, in a region that has not let the task down.
        if self._regions[held.region].has_queue:
            tried = self._avoided.get(task.hash, {})
            return any(self._is_ready(*option) for option in others if option.region not in tried)
        return any(self._is_ready(*option) for option in others) if immediately else bool(others)

    def why_not(self, task: Task) -> str:
        def reason(name: str, wanted: Demand) -> str:
            if problem := self._regions[name].problem:
                return f"{name} cannot be reached ({problem})"
            if not self._within_cap(task, name):
                return f"{name} would take the launch past max_transfer"
            if self._is_recent(self._avoided.get(task.hash, {}).get(name)):
                return f"{name} just failed to run it and is cooling down"
            if (region := self._regions[name]).has_queue and region.jobs >= region.settings.job_limit:
                return f"{name} has its {region.jobs} jobs (max_jobs)"
            return f"{name} has no free {wanted}"

        return "; ".join(dict.fromkeys(reason(*option) for option in self._costs(task)))

    def _options(self, resources: Resources) -> list[_Option]:
        """Each region and choice of hardware that could ever meet a request."""

        def options(accelerators: Callable[[_Region], list[str | None]]) -> Iterator[_Option]:
            for name in resources.regions or self._regions:
                region = self._regions[name]
                wanted = [demand(resources, choice) for choice in accelerators(region)]
                yield from (_Option(name, each) for each in wanted if region.could_ever_fit(each))

        def any_accelerator(region: _Region) -> list[str | None]:
            kinds = sorted({*region.quota, *(host.kind for host in region.ever_seen)} - {CPU})
            return [
                k for k in kinds if not (one := demand(Resources(), k)).is_tpu or one.hosts == resources.hosts
            ]

        if resources not in self._known_options:
            named = [choice for choice in resources.accelerators if choice != "any"]
            found = list(options(lambda _: list(named)))
            if "any" in resources.accelerators:
                found += options(any_accelerator)
            if not found and (not named or "any" in resources.accelerators):
                found += options(lambda _: [None])
            self._known_options[resources] = found
        return self._known_options[resources]

    def _place(self, name: str, wanted: Demand) -> Place:
        region = self._regions[name]
        units = max(region.quota.get(wanted.kind, 0), region.free_now(wanted))
        memory = 0 if wanted.chips else max((host.memory for host in region.ever_seen), default=0)
        concurrency = region.settings.job_limit if region.has_queue else int(units / (wanted.units or 1))
        return Place(name, wanted, max(1, concurrency), memory)

    def _costs(self, task: Task) -> dict[_Option, float]:
        """The options that the task fits, each with its cost."""
        options = {self._place(*option): option for option in self._options(task.resources)}
        if any(region.settings.disk for region in self._regions.values()):
            quote = self._selector.quote
            options = {
                place: it for place, it in options.items() if not quote(task.hash, place).refusal
            } or options
        return {options[place]: usd for place, usd in self._selector.costs(task.hash, list(options)).items()}

    def _options_within_cap(self, task: Task) -> list[_Option]:
        options = self._costs(task)
        within_cap = [option for option in options if self._within_cap(task, option.region)]
        if options and not within_cap:
            least = min(self._bytes_to_move(task, name) for name, _ in options)
            raise UsageError(
                f"It needs {size(least)} copied between regions, on top of {size(self.moved)} so far, and "
                f"the cap is {size(self._max_transfer)}. Raise max_transfer in stepwell.toml, or allow a "
                "region that has its inputs."
            )
        return within_cap

    def _open_options(self, task: Task) -> list[_Option]:
        if not any(self._regions[name].has_room(wanted) for name, wanted in self._options(task.resources)):
            return []  # Fast path for a long queue: no need to look at the task's inputs.
        reachable = [
            each for each in self._options_within_cap(task) if not self._regions[each.region].problem
        ]
        avoided = self._avoided.get(task.hash, {})
        not_avoided = [option for option in reachable if not self._is_recent(avoided.get(option.region))]
        return [each for each in not_avoided or reachable if self._regions[each.region].has_room(each.demand)]

    def _best(self, task: Task, options: list[_Option]) -> _Option:
        costs, avoided = self._costs(task), self._avoided.get(task.hash, {})

        def cost_with_transfer(option: _Option) -> float:
            return costs[option] + self._bytes_to_move(task, option.region) * self._usd_per_byte

        def rank(option: _Option) -> tuple[float, ...]:
            (name, wanted), missing = option, self._missing(task.hash, option.region)
            same_hardware = (other for other in options if other.demand == wanted)
            return (
                not self._is_ready(*option),
                avoided.get(name, -math.inf) if not self._is_ready(*option) else 0,
                self._is_recent(self._regions[name].last_unreachable),
                any(data.is_checkpoint for data in missing),
                min(map(cost_with_transfer, same_hardware)),
                self._bytes_to_move(task, name),
                len(missing),
                costs[option],
            )

        return min(options, key=rank)

    def _is_ready(self, name: str, wanted: Demand) -> bool:
        region = self._regions[name]
        contended = self._is_recent(region.contended.get(wanted.kind))
        return not region.problem and not contended and region.free_now(wanted) >= wanted.units

    def _is_recent(self, when: float | None) -> bool:
        return when is not None and self._clock() - when < self._cooldown

    def _missing(self, hash: str, region: str) -> list[InputData]:
        absent = (data for data in self._locality(hash) if region not in data.regions)
        return [data for data in absent if (data.id, region) not in self._sent]

    def _bytes_to_move(self, task: Task, region: str) -> int:
        return sum(data.bytes for data in self._missing(task.hash, region))

    def _within_cap(self, task: Task, region: str) -> bool:
        is_within = self.moved + self._bytes_to_move(task, region) <= self._max_transfer
        return is_within or self._is_free_failover(task.hash)

    def _is_free_failover(self, hash: str) -> bool:
        """Whether a task with a checkpoint has lost its place or region. The default cap lets it move."""
        saved = next((data for data in self._locality(hash) if data.is_checkpoint), None)
        if self._failovers_count or saved is None:
            return False
        return hash in self._avoided or all(self._regions[name].problem for name in saved.regions)

    def _inventory(self, name: str) -> str:
        region = self._regions[name]
        if region.problem:
            return f"cannot be reached, {region.problem}"
        kinds = {f"{host.kind} with {host.chips} chips per host" for host in region.ever_seen if host.chips}
        largest = max(region.ever_seen, key=lambda host: host.cpus, default=HostSpec(0, 0))
        hosts = f"{region.ever_seen.total()} hosts of up to {largest.cpus:g} cpus and {size(largest.memory)}"
        return ", ".join([*sorted(kinds | set(region.addable)), hosts])
