"""The agent: the Ray job that runs a coordinator's jobs inside one cluster.

If the coordinator goes silent, the agent drops the jobs that have not started, finishes the rest, and exits.
Workers claim and commit for themselves, so a new coordinator finds their work in the store.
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

from executor.backends.ray.actor_pool import ActorPool
from executor.backends.ray.job_runner import JobRunner
from executor.backends.remote import messages
from executor.backends.remote.messages import KEEPALIVE_SECONDS, AgentConfig, Message
from executor.errors import StoreError
from executor.store.bucket import open_files
from executor.store.ledger import Ledger
from executor.worker.jobs import Event

_TICK_SECONDS = 0.02
_UPDATE_SECONDS = 1


class Agent:
    def __init__(self, id: str) -> None:
        self._id, self._batches_read, self._events_sent = id, 0, 0
        self._last_received = self._last_sent = self._last_maintained = time.monotonic()
        config = self._receive()[0]
        assert isinstance(config, AgentConfig)
        self._config, self._pool = config, ActorPool(config)
        self._files = open_files(config.settings.store)
        self._min_send_seconds = 0 if self._files.local("") else 0.3
        region = config.region
        for store in (config.settings.store, config.settings.regions[region].store):
            if not Ledger.open(store).exists():
                sys.exit(f"The store {store} cannot be seen from {region}. Use a bucket or a shared disk.")
        self._coordinator_timeout = max(config.settings.lease_seconds / 2, 10 * KEEPALIVE_SECONDS)
        self._runners: dict[str, JobRunner] = {}
        self._events: queue.Queue[tuple[str, Event]] = queue.Queue()
        self._unsent: dict[tuple[str, str], list[Any]] = {}  # The latest of each kind, for each job.
        self._shutting_down = False

    def serve(self) -> None:
        while True:
            for message in self._receive():
                self._handle(message)
            self._runners = {id: runner for id, runner in self._runners.items() if runner.thread.is_alive()}
            if self._shutting_down or time.monotonic() - self._last_received > self._coordinator_timeout:
                self._wind_down()
                if not self._runners:
                    break
            else:
                self._send_events()
            self._maintain_pool()
            time.sleep(_TICK_SECONDS)
        self._files.remove(f"agents/{self._id}")

    def _receive(self) -> list[Message]:
        batch = take_value(messages.batch_name(self._id, self._batches_read))
        if batch is not None:
            self._batches_read, self._last_received = self._batches_read + 1, time.monotonic()
        return batch or []

    def _handle(self, message: Message) -> None:
        match message:
            case messages.StartJob(job=job):
                self._runners[job.claim.id] = JobRunner(message, self._config, self._pool, self._events.put)
            case messages.SignalJob(id=id, what=what) if id in self._runners:
                (self._runners[id].notice if what == "notice" else self._runners[id].aborted).set()
            case messages.Shutdown():
                self._shutting_down = True

    def _send_events(self) -> None:
        """Write queued events to the store. Each write costs requests, so status updates are batched."""
        self._drain_queue()
        gap = _UPDATE_SECONDS if self._unsent else KEEPALIVE_SECONDS
        is_urgent = any(kind != "Update" for _, kind in self._unsent)
        if time.monotonic() - self._last_sent > (self._min_send_seconds if is_urgent else gap):
            with contextlib.suppress(OSError, StoreError):
                data = json.dumps(list(self._unsent.values())).encode()
                self._files.write(messages.events_key(self._id, self._events_sent), data)
                self._events_sent, self._unsent, self._last_sent = self._events_sent + 1, {}, time.monotonic()

    def _drain_queue(self) -> None:
        while not self._events.empty():
            item = messages.encode(*self._events.get())
            self._unsent[item[0], item[1]] = item

    def _wind_down(self) -> None:
        self._pool.destroy_idle(longer_than=0)
        for runner in self._runners.values():
            if not runner.has_actors:
                runner.aborted.set()
        self._drain_queue()  # The coordinator may only have been suspended, and come back.

    def _maintain_pool(self) -> None:
        if time.monotonic() - self._last_maintained > 1:
            self._last_maintained = time.monotonic()
            self._pool.destroy_idle()
            # Ray has no public call for the nodes that have a preemption notice.
            self._pool.draining = set(ray._private.state.state.get_draining_nodes())


def take_value(name: str) -> Any:
    """Remove and return the value that `Cluster.put_value` stored, or None if it has not arrived."""
    key = f"gcs://{name}.zip"
    if (data := internal_kv._internal_kv_get(key)) is None:
        return None
    internal_kv._internal_kv_del(key)
    return pickle.loads(data)


if __name__ == "__main__":
    ray.init(log_to_driver=False)
    Agent(sys.argv[1]).serve()
