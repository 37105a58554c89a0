"""One job inside a cluster, from hiring its crew to its last event."""

import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import ray

from executor.backends.ray import libraries
from executor.backends.ray.actor_pool import Crew, Hiring, Withdrawn
from executor.backends.ray.messages import Briefing, Start
from executor.store.records import Outcome
from executor.worker.jobs import ClaimLost, Died, Ended, Event, Queued, RankInfo, Update

# When one rank fails, this long is given for its cause to show, which may be the loss of another.
_INQUEST_SECONDS = 5
_LEAST_PATIENCE_SECONDS = 15


class Shift:
    def __init__(
        self, order: Start, briefing: Briefing, hiring: Hiring, emit: Callable[[Event], None]
    ) -> None:
        self.notice, self.withdrawn = threading.Event(), threading.Event()
        self.has_crew = False
        self._order, self._briefing, self._hiring, self._emit = order, briefing, hiring, emit
        self._hash = order.job.claim.hash
        self.thread = threading.Thread(target=self._run, daemon=True)

    def _run(self) -> None:
        last: Event
        try:
            crew = self._hire()
        except Exception as error:
            self._emit(self._death_by(error))
            return
        try:
            last = self._refusal(crew) or self._work(crew)
        except Exception as error:
            last = self._death_by(error)
        (self._hiring.dismiss if isinstance(last, Died) else self._hiring.rest)(crew)
        self._emit(last)

    def _hire(self) -> Crew:
        job, say_queued = self._order.job, functools.partial(self._emit, Queued(self._hash))
        assert job.place.demand
        # Two jobs can both see the same room. The one that does not get it is queued too.
        slow = threading.Timer(job.settings.start_seconds / 2, say_queued)
        slow.daemon = True
        slow.start()
        try:
            crew = self._hiring.hire(job.place.demand, job.how.runtime_env, self.withdrawn, say_queued)
        finally:
            slow.cancel()
        self.has_crew = True
        return crew

    def _death_by(self, error: Exception) -> Died:
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return Died(self._hash, "Ray killed it, since its node was out of memory.", Outcome.OUT_OF_MEMORY)
        reason = f"Its host was lost. {type(error).__name__}: {str(error)[-1500:]}"
        return Died(self._hash, "It was withdrawn." if isinstance(error, Withdrawn) else reason, Outcome.LOST)

    def _refusal(self, crew: Crew) -> Died | None:
        job, wanted = self._order.job, self._briefing.libraries
        for place in crew.places:
            if found := libraries.differences(wanted, place.libraries, bool(job.how.runtime_env)):
                problem = f"The libraries in {job.place.region} differ: {'; '.join(found)}."
                fix = "Install the same on both, or give the step its own with .options(env=...)."
                return Died(self._hash, f"{problem} {fix}")
        return None

    def _work(self, crew: Crew) -> Event:
        """Start every rank and listen to all, until rank 0 has had its last word or the job has died."""
        patience = max(self._order.job.claim.lease_seconds, _LEAST_PATIENCE_SECONDS)
        seats = zip(crew.actors, _seats(crew, patience), strict=True)
        ray.get([actor.start.remote(self._order, rank_info) for actor, rank_info in seats], timeout=patience)
        listening = ranks = [_Rank(actor) for actor in crew.actors]
        deaths: list[Died] = []
        inquest_ends = math.inf
        while any(rank.answered < inquest_ends for rank in listening):
            if self.withdrawn.is_set():
                raise Withdrawn
            if any(place.node in self._hiring.draining for place in crew.places):
                self.notice.set()
            ready = ray.wait([rank.question for rank in listening], timeout=0.2)[0]
            for rank in [rank for rank in listening if rank.question in ready]:
                for event in rank.hear(self.notice.is_set()):
                    if isinstance(event, Died):
                        deaths.append(event)
                        inquest_ends = min(inquest_ends, time.monotonic() + _INQUEST_SECONDS)
                    elif rank is ranks[0] and isinstance(event, Ended | ClaimLost):
                        return event
                    elif rank is ranks[0]:
                        self._emit(event)
            listening = [rank for rank in listening if rank.question]
            if any(time.monotonic() - rank.answered > patience for rank in listening):
                return Died(self._hash, "One of its hosts stopped answering.", Outcome.LOST)
        return min(deaths, key=_how_likely_an_echo)


class _Rank:
    """One host of a running job. It always has one question to answer, until its worker has finished."""

    def __init__(self, actor: Any) -> None:
        self._actor, self._has_notice = actor, False
        self.question = actor.events.remote(False)
        self.answered = time.monotonic()

    def hear(self, notice: bool) -> list[Event]:
        events = ray.get(self.question)
        if events is not None:
            self.answered = time.monotonic()
        is_running = all(isinstance(event, Update) for event in events or ())
        self.question = self._actor.events.remote(notice and not self._has_notice) if is_running else None
        self._has_notice = notice
        return events or []


def _how_likely_an_echo(death: Died) -> tuple[bool, bool]:
    """When one rank goes, the others fail in their next exchange with it."""
    lost_a_peer = any(
        word in death.reason for word in ("EOFError", "Connection", "BrokenPipe", "Gloo", "SIGABRT")
    )
    return death.outcome is Outcome.FAILED, lost_a_peer


def _seats(crew: Crew, patience: float) -> list[RankInfo | None]:
    hosts = len(crew.actors)
    if hosts == 1:
        return [None]
    ports, key = ray.get(crew.actors[0].free_ports.remote(3), timeout=patience), os.urandom(32)
    return [RankInfo(rank, hosts, crew.places[0].address, ports, key) for rank in range(hosts)]
