"""Getting the actors for a job from Ray, and keeping them warm for the next."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from executor.backends.ray.host import HostActor, Whereabouts
from executor.backends.ray.messages import Briefing
from executor.hardware.accelerators import Demand

_IDLE_SECONDS = 15
_SECONDS_TO_ANSWER = 10
_SECONDS_FOR_RAY_TO_FREE = 3
_HOST_ACTOR = ray.remote(max_restarts=0, max_task_retries=0)(HostActor)
_SLICE_NAME = "ray.io/tpu-slice-name"


class Withdrawn(Exception):
    pass


@dataclass
class Crew:
    """The actors of one job, by rank."""

    key: tuple[Demand, str]
    actors: list[Any] = field(default_factory=list)
    places: list[Whereabouts] = field(default_factory=list)
    group: Any = None
    idle_since: float = 0

    def dismiss(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
        if self.group:
            remove_placement_group(self.group)


class Hiring:
    def __init__(self, briefing: Briefing) -> None:
        self.draining: set[str] = set()
        self._briefing = ray.put(briefing)
        self._idle: list[Crew] = []
        self._waiting = 0
        self._dismissed = 0.0
        self._lock = threading.Lock()

    def hire(
        self,
        demand: Demand,
        runtime_env: dict[str, Any],
        withdrawn: threading.Event,
        queued: Callable[[], None],
    ) -> Crew:
        key = demand, json.dumps(runtime_env, sort_keys=True)
        while crew := self._take_idle(key):
            with contextlib.suppress(ray.exceptions.RayError):
                if (
                    ray.get(crew.actors[0].whereabouts.remote(), timeout=_SECONDS_TO_ANSWER).node
                    not in self.draining
                ):
                    return crew
            self.dismiss(crew)
        crew, must_wait = Crew(key), not self._make_room(demand)
        if must_wait:
            queued()
        with self._lock:
            self._waiting += must_wait
        try:
            self._recruit(crew, demand, runtime_env, withdrawn)
            return crew
        except BaseException:
            self.dismiss(crew)
            raise
        finally:
            with self._lock:
                self._waiting -= must_wait

    def rest(self, crew: Crew) -> None:
        """Keep a crew for the next job like it. A gang serves once, since JAX joins one gang for life."""
        with self._lock:
            if len(crew.actors) == 1 and not self._waiting:
                crew.idle_since = time.monotonic()
                self._idle.append(crew)
                return
        self.dismiss(crew)

    def dismiss(self, crew: Crew) -> None:
        crew.dismiss()
        self._dismissed = time.monotonic()

    def dismiss_idle(self, longer_than: float = _IDLE_SECONDS) -> None:
        with self._lock:
            spent = [crew for crew in self._idle if time.monotonic() - crew.idle_since >= longer_than]
            self._idle = [crew for crew in self._idle if crew not in spent]
        for crew in spent:
            self.dismiss(crew)

    def _take_idle(self, key: tuple[Demand, str]) -> Crew | None:
        with self._lock:
            if crew := next((crew for crew in reversed(self._idle) if crew.key == key), None):
                self._idle.remove(crew)
            return crew

    def _make_room(self, demand: Demand) -> bool:
        """Whether the cluster seems to have the room, if need be once our idle crews are gone."""
        while not _is_free(demand):
            self.dismiss_idle(longer_than=0)
            if time.monotonic() - self._dismissed > _SECONDS_FOR_RAY_TO_FREE:
                return False
            time.sleep(0.2)
        return True

    def _recruit(
        self, crew: Crew, demand: Demand, runtime_env: dict[str, Any], withdrawn: threading.Event
    ) -> None:
        def add(count: int, extra: dict[str, float], **options: Any) -> None:
            options |= _actor_options(_each_host(demand) | extra) | {"runtime_env": runtime_env}
            actors = [_HOST_ACTOR.options(**options).remote(self._briefing) for _ in range(count)]
            crew.actors += actors
            crew.places += self._await([actor.whereabouts.remote() for actor in actors], withdrawn)

        if demand.is_tpu:
            # Each slice has one head resource. Its holder has the slice, and names it to the other ranks.
            add(1, {_slice_head(demand): 1})
            if demand.hosts > 1:
                add(demand.hosts - 1, {}, label_selector={_SLICE_NAME: crew.places[0].labels[_SLICE_NAME]})
        elif demand.hosts > 1:
            crew.group = placement_group(
                [_each_host(demand) | {"CPU": max(demand.cpus, 0.01)}] * demand.hosts, "STRICT_SPREAD"
            )
            self._await([crew.group.ready()], withdrawn)
            for rank in range(demand.hosts):
                add(1, {}, scheduling_strategy=PlacementGroupSchedulingStrategy(crew.group, rank))
        else:
            add(1, {})

    def _await(self, futures: list[Any], withdrawn: threading.Event) -> list[Any]:
        waited = time.monotonic()
        while ray.wait(futures, num_returns=len(futures), timeout=0.2)[1]:
            if withdrawn.is_set():
                raise Withdrawn
            if time.monotonic() - waited > _SECONDS_TO_ANSWER:  # Another job may have taken the room.
                self.dismiss_idle(longer_than=1)
        return ray.get(futures)


def _each_host(demand: Demand) -> dict[str, float]:
    resources = {"CPU": demand.cpus, "memory": demand.memory, "TPU" if demand.is_tpu else "GPU": demand.chips}
    if demand.chips and not demand.is_tpu and demand.kind != "GPU":
        resources[f"accelerator_type:{demand.kind}"] = 0.001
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


def _is_free(demand: Demand) -> bool:
    wanted, nodes = _each_host(demand), available_resources_per_node().values()
    fitting = [free for free in nodes if all(free.get(name, 0) >= amount for name, amount in wanted.items())]
    has_a_slice = not demand.is_tpu or any(free.get(_slice_head(demand)) for free in fitting)
    return has_a_slice and len(fitting) >= demand.hosts
