"""One job inside a cluster, from hiring its crew to its last event."""

import os
import threading
import time
from collections.abc import Callable

import ray

from executor.backends.ray import libraries
from executor.backends.ray.hiring import Crew, Hiring, Withdrawn
from executor.backends.ray.messages import Briefing, Start
from executor.jobs import Died, Ended, Event, Queued, Seat, Taken, Update
from executor.store.records import Outcome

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
        job, crew = self._order.job, None
        assert job.place.demand
        last: Event
        # Two jobs can both see the same room. The one that does not get it is queued too.
        slow = threading.Timer(
            job.settings.start_seconds / 2, lambda: self.has_crew or self._emit(Queued(self._hash))
        )
        slow.daemon = True
        slow.start()
        try:
            crew = self._hiring.hire(
                job.place.demand, job.how.runtime_env, self.withdrawn, lambda: self._emit(Queued(self._hash))
            )
            self.has_crew = True
            last = self._refusal(crew) or self._work(crew)
        except Withdrawn:
            last = Died(self._hash, "It was withdrawn.", Outcome.LOST)
        except ray.exceptions.OutOfMemoryError:
            last = Died(self._hash, "Ray killed it, since its node was out of memory.", Outcome.OUT_OF_MEMORY)
        except Exception as error:
            last = Died(
                self._hash, f"Its host was lost. {type(error).__name__}: {str(error)[-1500:]}", Outcome.LOST
            )
        slow.cancel()
        if crew:
            (self._hiring.dismiss if isinstance(last, Died) else self._hiring.rest)(crew)
        self._emit(last)

    def _refusal(self, crew: Crew) -> Died | None:
        job = self._order.job
        for place in crew.places:
            if found := libraries.differences(
                self._briefing.libraries, place.libraries, bool(job.how.runtime_env)
            ):
                fix = "Install the same on both, or give the step its own with .options(env=...)."
                return Died(
                    self._hash, f"The libraries in {job.place.region} differ: {'; '.join(found)}. {fix}"
                )
        return None

    def _work(self, crew: Crew) -> Event:
        patience = max(self._order.job.claim.lease_seconds, _LEAST_PATIENCE_SECONDS)
        ray.get(
            [
                actor.start.remote(self._order, seat)
                for actor, seat in zip(crew.actors, _seats(crew, patience), strict=True)
            ],
            timeout=patience,
        )
        polls = {actor.events.remote(False): rank for rank, actor in enumerate(crew.actors)}
        answered = dict.fromkeys(polls.values(), time.monotonic())
        told: set[int] = set()
        deaths: list[Died] = []
        first_death = 0.0
        while polls:
            if self.withdrawn.is_set():
                raise Withdrawn
            if any(place.node in self._hiring.draining for place in crew.places):
                self.notice.set()
            for poll in ray.wait(list(polls), timeout=0.2)[0]:
                rank, events = polls.pop(poll), ray.get(poll)
                answered[rank] = answered[rank] if events is None else time.monotonic()
                for event in events or ():
                    if isinstance(event, Died):
                        deaths.append(event)
                        first_death = first_death or time.monotonic()
                    elif rank == 0 and isinstance(event, Ended | Taken):
                        return event
                    elif rank == 0:
                        self._emit(event)
                if all(isinstance(event, Update) for event in events or ()):
                    polls[crew.actors[rank].events.remote(self.notice.is_set() and rank not in told)] = rank
                    told |= {rank} if self.notice.is_set() else set()
            if any(time.monotonic() - answered[rank] > patience for rank in polls.values()):
                return Died(self._hash, "One of its hosts stopped answering.", Outcome.LOST)
            if deaths and all(answered[rank] > first_death + _INQUEST_SECONDS for rank in polls.values()):
                break
        return min(deaths, key=_how_likely_an_echo)


def _how_likely_an_echo(death: Died) -> tuple[bool, bool]:
    """When one rank goes, the others fail in their next exchange with it."""
    lost_a_peer = any(
        word in death.reason for word in ("EOFError", "Connection", "BrokenPipe", "Gloo", "SIGABRT")
    )
    return death.outcome is Outcome.FAILED, lost_a_peer


def _seats(crew: Crew, patience: float) -> list[Seat | None]:
    hosts = len(crew.actors)
    if hosts == 1:
        return [None]
    ports, key = ray.get(crew.actors[0].free_ports.remote(3), timeout=patience), os.urandom(32)
    return [Seat(rank, hosts, crew.places[0].address, ports, key) for rank in range(hosts)]
