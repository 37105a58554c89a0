"""Starting the Ray actors for a job, and keeping them warm for the next."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from threading import Event, Lock
from typing import Any

import ray
from ray._private.accelerators.tpu import VALID_TPU_TYPES
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from executor.backends.ray.autoscaler import gpu_resource
from executor.backends.ray.host import HostActor, NodeInfo
from executor.backends.remote.messages import AgentConfig
from executor.hardware.accelerators import Demand

_IDLE_SECONDS = 15
_RESPONSE_SECONDS = 10
_RELEASE_SECONDS = 3
_HOST_ACTOR = ray.remote(max_restarts=0, max_task_retries=0)(HostActor)
_SLICE_NAME = "ray.io/tpu-slice-name"
_NO_TPU = {"ray.io/accelerator-type": f"!in({','.join(f'TPU-{it.upper()}' for it in VALID_TPU_TYPES)})"}


class JobAborted(Exception):
    """The coordinator killed the job, or went away before it started."""


@dataclass
class ActorGroup:
    """The actors of one job, by rank."""

    key: tuple[Demand, str]
    actors: list[Any] = field(default_factory=list)
    nodes: list[NodeInfo] = field(default_factory=list)
    placement_group: Any = None
    idle_since: float = 0


class ActorPool:
    def __init__(self, config: AgentConfig) -> None:
        self.draining: set[str] = set()
        self._config = ray.put(config)
        self._scalable = config.settings.regions[config.region].accelerators
        self._gather_seconds = config.settings.start_seconds
        self._idle: list[ActorGroup] = []
        self._waiting = 0
        self._last_destroyed = 0.0
        self._lock = Lock()

    def acquire(
        self, demand: Demand, runtime_env: dict[str, Any], aborted: Event, on_queued: Callable[[], None]
    ) -> ActorGroup:
        """Reuse idle actors or start new ones. Blocks until the cluster has room."""
        key = demand, json.dumps(runtime_env, sort_keys=True)
        while group := self._take_idle(key):
            with contextlib.suppress(ray.exceptions.RayError):
                node = ray.get(group.actors[0].node_info.remote(), timeout=_RESPONSE_SECONDS)
                if node.id not in self.draining:
                    return group
            self.destroy(group)
        group, must_wait = ActorGroup(key), not self._make_room(demand)
        if must_wait:
            on_queued()
        with self._lock:
            self._waiting += must_wait
        try:
            self._start_actors(group, demand, runtime_env, aborted)
            return group
        except BaseException:
            self.destroy(group)
            raise
        finally:
            with self._lock:
                self._waiting -= must_wait

    def release(self, group: ActorGroup) -> None:
        """Keep the actors warm for the next job. A gang is not reused: a JAX process can join only one."""
        with self._lock:
            if len(group.actors) == 1 and not self._waiting:
                group.idle_since = time.monotonic()
                self._idle.append(group)
                return
        self.destroy(group)

    def destroy(self, group: ActorGroup) -> None:
        for actor in group.actors:
            ray.kill(actor)
        if group.placement_group:
            remove_placement_group(group.placement_group)
        self._last_destroyed = time.monotonic()

    def destroy_idle(self, longer_than: float = _IDLE_SECONDS) -> None:
        with self._lock:
            expired = [group for group in self._idle if time.monotonic() - group.idle_since >= longer_than]
            self._idle = [group for group in self._idle if group not in expired]
        for group in expired:
            self.destroy(group)

    def _take_idle(self, key: tuple[Demand, str]) -> ActorGroup | None:
        with self._lock:
            if group := next((group for group in reversed(self._idle) if group.key == key), None):
                self._idle.remove(group)
            return group

    def _make_room(self, demand: Demand) -> bool:
        """Whether the cluster seems to have room for `demand`, after freeing idle actors if needed."""
        while not _is_free(demand, self._scalable):
            self.destroy_idle(longer_than=0)
            if time.monotonic() - self._last_destroyed > _RELEASE_SECONDS:
                return False
            time.sleep(0.2)
        return True

    def _start_actors(
        self, group: ActorGroup, demand: Demand, runtime_env: dict[str, Any], aborted: Event
    ) -> None:
        resources = _host_resources(demand, self._scalable)

        def add(count: int, extra: dict[str, float], **options: Any) -> None:
            options |= _actor_options(resources | extra) | {"runtime_env": runtime_env}
            actors = [_HOST_ACTOR.options(**options).remote(self._config) for _ in range(count)]
            group.actors += actors
            # Ranks that are tied to a host wait for ever if that is lost meanwhile.
            limit = self._gather_seconds if group.nodes or group.placement_group else math.inf
            group.nodes += self._get([actor.node_info.remote() for actor in actors], aborted, limit)

        if demand.is_tpu:
            # Each slice has one head resource. Rank 0 reserves it, and the others follow the slice's name.
            add(1, {_slice_head(demand): 1})
            if demand.hosts > 1:
                add(demand.hosts - 1, {}, label_selector={_SLICE_NAME: group.nodes[0].labels[_SLICE_NAME]})
        elif demand.hosts > 1:
            per_host = resources | {"CPU": max(demand.cpus, 0.01)}
            group.placement_group = placement_group([per_host] * demand.hosts, "STRICT_SPREAD")
            self._get([group.placement_group.ready()], aborted)
            for rank in range(demand.hosts):
                add(1, {}, scheduling_strategy=PlacementGroupSchedulingStrategy(group.placement_group, rank))
        elif self._scalable and not demand.chips and _fits_a_node_without_tpus(resources):
            add(1, {}, label_selector=_NO_TPU)  # Or it would keep an idle slice from being given back.
        else:
            add(1, {})

    def _get(self, futures: list[Any], aborted: Event, limit: float = math.inf) -> list[Any]:
        started = time.monotonic()
        while ray.wait(futures, num_returns=len(futures), timeout=0.2)[1]:
            if aborted.is_set():
                raise JobAborted
            if time.monotonic() - started > limit:
                raise TimeoutError("Its other hosts did not join within start_seconds.")
            if time.monotonic() - started > _RESPONSE_SECONDS:  # Another job may have taken the room.
                self.destroy_idle(longer_than=1)
        return ray.get(futures)


def _host_resources(demand: Demand, configured: Iterable[str] = ()) -> dict[str, float]:
    resources = {"CPU": demand.cpus, "memory": demand.memory, "TPU" if demand.is_tpu else "GPU": demand.chips}
    if demand.chips and not demand.is_tpu and demand.kind != "GPU":
        resources[gpu_resource(demand.kind, ray.cluster_resources(), configured)] = 0.001
    return {name: amount for name, amount in resources.items() if amount}


def _actor_options(resources: dict[str, float]) -> dict[str, Any]:
    custom = dict(resources)
    return {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
        "resources": custom,
    }


def _slice_head(demand: Demand) -> str:
    return f"TPU-{demand.kind}-head"


def _fits_a_node_without_tpus(wanted: dict[str, float]) -> bool:
    totals = (node["Resources"] for node in ray.nodes() if node["Alive"] and not node["Resources"].get("TPU"))
    return any(all(total.get(name, 0) >= amount for name, amount in wanted.items()) for total in totals)


def _is_free(demand: Demand, configured: Iterable[str]) -> bool:
    wanted, nodes = _host_resources(demand, configured), available_resources_per_node().values()
    fitting = [free for free in nodes if all(free.get(name, 0) >= amount for name, amount in wanted.items())]
    has_a_slice = not demand.is_tpu or any(free.get(_slice_head(demand)) for free in fitting)
    return has_a_slice and len(fitting) >= demand.hosts
