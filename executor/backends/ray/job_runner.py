"""Running one job inside a cluster, from acquiring its actors to its last event."""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import ray

from executor.backends.ray import autoscaler
from executor.backends.ray.actor_pool import ActorGroup, ActorPool, JobAborted
from executor.backends.remote import libraries
from executor.backends.remote.host import FAILURE_GRACE_SECONDS, MIN_TIMEOUT_SECONDS, root_cause
from executor.backends.remote.messages import AgentConfig, StartJob
from executor.store.records import Outcome
from executor.worker.jobs import ClaimLost, Died, Ended, Event, Queued, RankInfo, Update

_REPORT_SECONDS = 20


class JobRunner:
    def __init__(
        self, start: StartJob, config: AgentConfig, pool: ActorPool, emit: Callable[[tuple[str, Event]], None]
    ) -> None:
        self.notice, self.aborted = threading.Event(), threading.Event()
        self.has_actors = False
        self._start, self._config, self._pool = start, config, pool
        self._emit = lambda event: emit((start.job.claim.id, event))
        self._hash = start.job.claim.hash
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        last: Event
        try:
            group = self._acquire()
        except Exception as error:
            self._emit(self._died_event(error))
            return
        try:
            last = self._check_libraries(group) or self._run_ranks(group)
        except Exception as error:
            last = self._died_event(error)
        (self._pool.destroy if isinstance(last, Died) else self._pool.release)(group)
        self._emit(last)

    def _acquire(self) -> ActorGroup:
        job, acquired, is_queued = self._start.job, threading.Event(), threading.Event()
        assert job.place.demand

        def report() -> None:
            is_queued.set()
            scales = job.settings.regions[job.place.region].accelerators
            event = Queued(self._hash, *(autoscaler.status() if scales else ()))
            if not acquired.is_set():
                self._emit(event)

        def keep_reporting() -> None:
            # Two jobs can both see the same free host. In time, this reports the loser as queued too.
            late = time.monotonic() + job.settings.start_seconds / 2
            while not acquired.wait(min(_REPORT_SECONDS, job.settings.start_seconds / 2)):
                if is_queued.is_set() or time.monotonic() >= late:
                    report()

        (reporter := threading.Thread(target=keep_reporting, daemon=True)).start()
        try:
            group = self._pool.acquire(job.place.demand, job.how.runtime_env, self.aborted, report)
        finally:
            acquired.set()
            reporter.join()
        self.has_actors = True
        return group

    def _died_event(self, error: Exception) -> Died:
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return Died(self._hash, "Ray killed it, since its node was out of memory.", Outcome.OUT_OF_MEMORY)
        reason = f"Its host was lost. {type(error).__name__}: {str(error)[-1500:]}"
        return Died(self._hash, "It was aborted." if isinstance(error, JobAborted) else reason, Outcome.LOST)

    def _check_libraries(self, group: ActorGroup) -> Died | None:
        found = (
            libraries.refusal(self._start.job, self._config.libraries, it.libraries) for it in group.nodes
        )
        return next(filter(None, found), None)

    def _run_ranks(self, group: ActorGroup) -> Event:
        """Start and poll every rank, until rank 0 reports the end or the job dies."""
        timeout = max(self._start.job.claim.lease_seconds, MIN_TIMEOUT_SECONDS)
        assignments = zip(group.actors, _rank_infos(group, timeout), strict=True)
        ray.get([actor.start.remote(self._start, info) for actor, info in assignments], timeout=timeout)
        running = ranks = [_RankPoller(actor) for actor in group.actors]
        deaths: list[Died] = []
        grace_ends = math.inf
        while any(rank.last_response < grace_ends for rank in running):
            if self.aborted.is_set():
                raise JobAborted
            if any(node.id in self._pool.draining for node in group.nodes):
                self.notice.set()
            ready = ray.wait([rank.future for rank in running], timeout=0.2)[0]
            for rank in [rank for rank in running if rank.future in ready]:
                for event in rank.receive(self.notice.is_set()):
                    if isinstance(event, Died):
                        deaths.append(event)
                        grace_ends = min(grace_ends, time.monotonic() + FAILURE_GRACE_SECONDS)
                    elif rank is ranks[0] and isinstance(event, Ended | ClaimLost):
                        return event
                    elif rank is ranks[0]:
                        self._emit(event)
            running = [rank for rank in running if rank.future]
            if any(time.monotonic() - rank.last_response > timeout for rank in running):
                return Died(self._hash, "One of its hosts stopped answering.", Outcome.LOST)
        return root_cause(deaths)


class _RankPoller:
    """Polls one host of a running job. One call is always in flight until its worker finishes."""

    def __init__(self, actor: Any) -> None:
        self._actor, self._has_notice = actor, False
        self.future = actor.events.remote(False)
        self.last_response = time.monotonic()

    def receive(self, notice: bool) -> list[Event]:
        events = ray.get(self.future)
        if events is not None:
            self.last_response = time.monotonic()
        is_running = all(isinstance(event, Update) for event in events or ())
        self.future = self._actor.events.remote(notice and not self._has_notice) if is_running else None
        self._has_notice = notice
        return events or []


def _rank_infos(group: ActorGroup, timeout: float) -> list[RankInfo | None]:
    hosts = len(group.actors)
    if hosts == 1:
        return [None]
    ports, key = ray.get(group.actors[0].free_ports.remote(3), timeout=timeout), os.urandom(32)
    return [RankInfo(rank, hosts, group.nodes[0].address, ports, key) for rank in range(hosts)]
