"""The Ray job that stands for a coordinator inside one cluster.

If its coordinator falls silent it drops the jobs that have not started, sees the others through, and ends.
They claim and commit by themselves, so a new coordinator finds them in the store.
"""

import contextlib
import json
import pickle
import queue
import sys
import time
from typing import Any

import ray
from ray.experimental import internal_kv

from executor.backends.ray import messages
from executor.backends.ray.actor_pool import Hiring
from executor.backends.ray.job_runner import Shift
from executor.backends.ray.messages import PULSE_SECONDS, Briefing, Farewell, Order, Signal, Start
from executor.errors import StoreError
from executor.store.files import open_files
from executor.store.ledger import Ledger

_TICK_SECONDS = 0.02
_UPDATE_SECONDS = 1


class Agent:
    def __init__(self, id: str) -> None:
        self._id, self._orders_read, self._events_sent = id, 0, 0
        self._heard = self._spoke = self._swept = time.monotonic()
        briefing = self._receive()[0]
        assert isinstance(briefing, Briefing)
        self._briefing, self._hiring = briefing, Hiring(briefing)
        self._files = open_files(briefing.settings.store)
        self._shortest_gap = 0 if self._files.local("") else 0.3
        for store in (briefing.settings.store, briefing.settings.regions[briefing.region].store):
            if not Ledger.open(store).exists():
                sys.exit(
                    f"The store {store} cannot be seen from {briefing.region}. Use a bucket or a shared disk."
                )
        self._patience = max(briefing.settings.lease_seconds / 2, 10 * PULSE_SECONDS)
        self._shifts: dict[str, Shift] = {}
        self._events: queue.Queue[list[Any]] = queue.Queue()
        self._unsent: dict[tuple[str, str], list[Any]] = {}  # The latest of each kind, for each job.
        self._dismissed = False

    def serve(self) -> None:
        while True:
            for order in self._receive():
                self._obey(order)
            self._shifts = {id: shift for id, shift in self._shifts.items() if shift.thread.is_alive()}
            if self._dismissed or time.monotonic() - self._heard > self._patience:
                self._wind_down()
                if not self._shifts:
                    break
            else:
                self._report()
            self._sweep()
            time.sleep(_TICK_SECONDS)
        self._files.remove(f"agents/{self._id}")

    def _receive(self) -> list[Order]:
        orders = take_package(messages.orders_name(self._id, self._orders_read))
        if orders is not None:
            self._orders_read, self._heard = self._orders_read + 1, time.monotonic()
        return orders or []

    def _obey(self, order: Order) -> None:
        match order:
            case Start(job=job):
                id = job.claim.id
                shift = Shift(
                    order,
                    self._briefing,
                    self._hiring,
                    lambda event: self._events.put(messages.encode(id, event)),
                )
                self._shifts[id] = shift
                shift.thread.start()
            case Signal(id=id, what=what) if id in self._shifts:
                (self._shifts[id].notice if what == "notice" else self._shifts[id].withdrawn).set()
            case Farewell():
                self._dismissed = True

    def _report(self) -> None:
        """Each report costs the coordinator requests, so updates are thinned, and wait for company."""
        self._collect()
        since = time.monotonic() - self._spoke
        is_urgent = any(kind != "Update" for _, kind in self._unsent)
        if since > (self._shortest_gap if is_urgent else _UPDATE_SECONDS if self._unsent else PULSE_SECONDS):
            with contextlib.suppress(OSError, StoreError):
                report = json.dumps(list(self._unsent.values())).encode()
                self._files.write(messages.events_key(self._id, self._events_sent), report)
                self._events_sent, self._unsent, self._spoke = self._events_sent + 1, {}, time.monotonic()

    def _collect(self) -> None:
        while not self._events.empty():
            item = self._events.get()
            self._unsent[item[0], item[1]] = item

    def _wind_down(self) -> None:
        self._hiring.dismiss_idle(longer_than=0)
        for shift in self._shifts.values():
            if not shift.has_crew:
                shift.withdrawn.set()
        self._collect()  # For a coordinator that was only asleep.

    def _sweep(self) -> None:
        if time.monotonic() - self._swept > 1:
            self._swept = time.monotonic()
            self._hiring.dismiss_idle()
            # Ray has no public call for the nodes that have been given notice.
            self._hiring.draining = set(ray._private.state.state.get_draining_nodes())


def take_package(name: str) -> Any:
    """What the coordinator put in the cluster under this name, if it has yet. It is removed from there."""
    data = internal_kv._internal_kv_get(f"gcs://{name}")
    if data is None:
        return None
    internal_kv._internal_kv_del(f"gcs://{name}")
    return pickle.loads(data)


if __name__ == "__main__":
    ray.init(log_to_driver=False)
    Agent(sys.argv[1]).serve()
