"""The coordinator's line to one region: a thread that watches the cluster and talks to the agent there."""

import contextlib
import math
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from executor.backends.ray import messages
from executor.backends.ray.api import Cluster, Unreachable
from executor.backends.ray.messages import PULSE_SECONDS, Briefing, Farewell, Order, Start
from executor.backends.ray.package import Package
from executor.schedule.fleet import HostSpec
from executor.store.ledger import Ledger
from executor.store.records import Outcome, new_id
from executor.worker.jobs import ContactLost, Died, Event

_SURVEY_SECONDS = 3
_SECONDS_FOR_AN_AGENT_TO_START = 300


@dataclass(frozen=True)
class Survey:
    region: str
    hosts: list[HostSpec]
    problem: str | None = None


@dataclass
class _Agent:
    id: str
    heard: float
    said: float = -math.inf
    orders_sent: int = 0
    events_read: int = 0


class Link:
    """Calls `hear` with each survey, and with the claim id and event of each thing that happens to a job."""

    def __init__(
        self,
        region: str,
        ledger: Ledger,
        package: Package,
        briefing: Briefing,
        hear: Callable[[Survey | tuple[str, Event]], None],
    ) -> None:
        self._region, self._ledger, self._package, self._briefing, self._hear = (
            region,
            ledger,
            package,
            briefing,
            hear,
        )
        self._cluster = Cluster(briefing.settings.regions[region])
        self._agent: _Agent | None = None
        self._problem: str | None = None
        self._surveyed = time.monotonic()
        self._outbox: list[Order] = []
        self._unconfirmed: list[Order] | None = None
        self._jobs: dict[str, str] = {}  # The hash of each claim id that the agent has, or is about to.
        self._lock, self._wake, self._closing = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, order: Order) -> None:
        with self._lock:
            if isinstance(order, Start):
                self._jobs[order.job.claim.id] = order.job.claim.hash
            self._outbox.append(order)
        self._wake.set()

    def forget(self, id: str) -> None:
        with self._lock:
            self._jobs.pop(id, None)

    def close(self) -> None:
        self._closing = True
        self.send(Farewell())

    def join(self) -> None:
        self._thread.join(timeout=5)

    def _run(self) -> None:
        while not self._closing:
            self._wake.wait(0.05 if self._jobs and self._ledger.files.local("") else 0.25)
            self._wake.clear()
            try:
                self._send_orders()
                self._survey()
            except Exception as error:  # Whatever goes wrong, this thread must live to report it.
                self._report(
                    Survey(self._region, [], str(error) if isinstance(error, Unreachable) else repr(error))
                )
                time.sleep(1)
            with contextlib.suppress(Exception):  # The agent's silence then decides.
                self._read_events()
            self._judge_silence()
        with contextlib.suppress(Unreachable):
            self._send_orders()

    def _send_orders(self) -> None:
        with self._lock:
            # A batch whose reply was lost may have arrived, so it is sent again as it was.
            orders = self._unconfirmed = (
                self._unconfirmed if self._unconfirmed is not None else list(self._outbox)
            )
        if self._agent is None and self._jobs and not self._closing:
            id = f"stepwell-{new_id()}"
            self._cluster.put(
                messages.orders_name(id, 0), pickle.dumps([replace(self._briefing, region=self._region)])
            )
            entrypoint = f"python -m executor.backends.ray.agent {id}"
            self._cluster.submit(id, entrypoint, self._package.name, self._package.data)
            self._agent = _Agent(id, heard=time.monotonic(), orders_sent=1)
        if (agent := self._agent) and (orders or time.monotonic() - agent.said > PULSE_SECONDS):
            self._cluster.put(messages.orders_name(agent.id, agent.orders_sent), pickle.dumps(orders))
            agent.orders_sent, agent.said = agent.orders_sent + 1, time.monotonic()
            with self._lock:
                del self._outbox[: len(orders)]
        self._unconfirmed = None

    def _read_events(self) -> None:
        deadline = time.monotonic() + PULSE_SECONDS  # Orders must get their turn.
        while (agent := self._agent) and time.monotonic() < deadline:
            key = messages.events_key(agent.id, agent.events_read)
            if (items := self._ledger.read_json(key)) is None:
                return
            agent.events_read, agent.heard = agent.events_read + 1, time.monotonic()
            for item in items:
                self._hear(messages.decode(item))
            self._ledger.files.remove(key)

    def _survey(self) -> None:
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._surveyed = time.monotonic()
            self._report(Survey(self._region, self._cluster.hosts()))
            if self._agent and (reason := self._cluster.why_over(self._agent.id)):
                self._read_events()
                self._lose_agent(f"Stepwell's agent in {self._region} has ended. {reason}")

    def _report(self, survey: Survey) -> None:
        self._problem = survey.problem
        self._hear(survey)

    def _judge_silence(self) -> None:
        """A cluster that cannot be reached may still be working, so its agent's pulse has the last word."""
        agent = self._agent
        silence = time.monotonic() - agent.heard if agent else math.inf
        lease = max(self._briefing.settings.lease_seconds, 10 * PULSE_SECONDS)
        unreachable = self._problem and silence > 3 * PULSE_SECONDS
        if unreachable or (agent and agent.events_read and silence > lease):
            self._lose_agent()
        elif agent and silence > max(lease, _SECONDS_FOR_AN_AGENT_TO_START):
            self._lose_agent(f"Stepwell's agent in {self._region} did not start.")

    def _lose_agent(self, cause_of_death: str | None = None) -> None:
        """Unless the agent is known to be dead, its jobs may be running, and their leases will tell."""
        with self._lock:
            jobs, self._jobs, self._outbox, self._unconfirmed, self._agent = self._jobs, {}, [], None, None
        for id, hash in jobs.items():
            self._hear(
                (id, Died(hash, cause_of_death, Outcome.LOST) if cause_of_death else ContactLost(hash))
            )
