"""The coordinator's connection to one region: a thread that polls the cluster and talks to its agent."""

import contextlib
import math
import threading
import time
from dataclasses import dataclass

from executor.backends.ray.api import Cluster
from executor.backends.remote import messages
from executor.backends.remote.messages import KEEPALIVE_SECONDS, AgentConfig, Message, Shutdown, StartJob
from executor.backends.remote.package import Package
from executor.backends.remote.regions import ClusterStatus, Emit, Unreachable
from executor.store.ledger import Ledger
from executor.store.records import Outcome, new_id
from executor.worker.jobs import ContactLost, Died, Queued, Update

_STATUS_SECONDS = 3
_AGENT_START_SECONDS = 300


@dataclass
class _AgentState:
    id: str
    last_received: float
    last_sent: float = -math.inf
    batches_sent: int = 0
    events_read: int = 0


class RegionConnection:
    """A `RegionBackend`."""

    def __init__(self, ledger: Ledger, package: Package, config: AgentConfig, emit: Emit) -> None:
        self._region, self._ledger, self._package, self._emit = config.region, ledger, package, emit
        self._config, self._cluster = config, Cluster(config.settings.regions[config.region])
        self._agent: _AgentState | None = None
        self._problem: str | None = None
        self._last_polled = time.monotonic()
        self._outbox: list[Message] = []
        self._unconfirmed: list[Message] | None = None
        self._jobs: dict[str, str] = {}  # The hash of each claim id that the agent has, or is about to.
        self._lock, self._wake, self._closing = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, start: StartJob) -> None:
        with self._lock:
            self._jobs[start.job.claim.id] = start.job.claim.hash
            self._send(start)

    def stop(self, id: str, force: bool) -> None:
        with self._lock:
            if force:
                self._jobs.pop(id, None)
            self._send(messages.SignalJob(id, "kill" if force else "notice"))

    def close(self) -> None:
        with self._lock:
            self._closing = True
            self._send(Shutdown())
        self._thread.join(timeout=5)

    def _send(self, message: Message) -> None:
        self._outbox.append(message)
        self._wake.set()

    def _run(self) -> None:
        while not self._closing:
            self._wake.wait(0.05 if self._jobs and self._ledger.files.local("") else 0.25)
            self._wake.clear()
            try:
                self._send_messages()
                self._poll_cluster()
            except Exception as error:  # This thread must survive any error, to report it.
                problem = str(error) if isinstance(error, Unreachable) else repr(error)
                self._emit_status(ClusterStatus(self._region, [], problem))
                time.sleep(1)
            with contextlib.suppress(Exception):  # If this keeps failing, the keepalive times out.
                self._read_events()
            self._check_keepalive()
        with contextlib.suppress(Unreachable):
            self._send_messages()

    def _send_messages(self) -> None:
        with self._lock:
            # A batch whose reply was lost may have arrived, so it is sent again as it was.
            batch = self._unconfirmed = list(self._outbox if self._unconfirmed is None else self._unconfirmed)
        if self._agent is None and self._jobs and not self._closing:
            id = f"stepwell-{new_id()}"
            self._cluster.put_value(messages.batch_name(id, 0), [self._config])
            self._cluster.submit(id, f"python -m executor.backends.ray.agent {id}", self._package)
            self._agent = _AgentState(id, last_received=time.monotonic(), batches_sent=1)
        if (agent := self._agent) and (batch or time.monotonic() - agent.last_sent > KEEPALIVE_SECONDS):
            self._cluster.put_value(messages.batch_name(agent.id, agent.batches_sent), batch)
            agent.batches_sent, agent.last_sent = agent.batches_sent + 1, time.monotonic()
            with self._lock:
                del self._outbox[: len(batch)]
        self._unconfirmed = None

    def _read_events(self) -> None:
        deadline = time.monotonic() + KEEPALIVE_SECONDS  # Leave time to send messages.
        while (agent := self._agent) and time.monotonic() < deadline:
            key = messages.events_key(agent.id, agent.events_read)
            if (items := self._ledger.read_json(key)) is None:
                return
            agent.events_read, agent.last_received = agent.events_read + 1, time.monotonic()
            for id, event in map(messages.decode, items):
                if not isinstance(event, Update | Queued):
                    with self._lock:
                        self._jobs.pop(id, None)
                self._emit((id, event))
            self._ledger.files.remove(key)

    def _poll_cluster(self) -> None:
        if time.monotonic() - self._last_polled > _STATUS_SECONDS:
            self._last_polled = time.monotonic()
            self._emit_status(ClusterStatus(self._region, self._cluster.hosts()))
            if self._agent and (reason := self._cluster.exit_reason(self._agent.id)):
                self._read_events()
                self._lose_agent(f"Stepwell's agent in {self._region} has ended. {reason}")

    def _emit_status(self, status: ClusterStatus) -> None:
        self._problem = status.problem
        self._emit(status)

    def _check_keepalive(self) -> None:
        """Give up on a silent agent. If only the cluster's API is unreachable, jobs may still be running."""
        agent = self._agent
        silence = time.monotonic() - agent.last_received if agent else math.inf
        lease = max(self._config.settings.lease_seconds, 10 * KEEPALIVE_SECONDS)
        unreachable = self._problem and silence > 3 * KEEPALIVE_SECONDS
        if unreachable or (agent and agent.events_read and silence > lease):
            self._lose_agent()
        elif agent and silence > max(lease, _AGENT_START_SECONDS):
            self._lose_agent(f"Stepwell's agent in {self._region} did not start.")

    def _lose_agent(self, exit_reason: str | None = None) -> None:
        """Drop the agent. Unless it is known to have exited, its jobs' leases decide their fate."""
        with self._lock:
            jobs, self._jobs, self._outbox, self._unconfirmed, self._agent = self._jobs, {}, [], None, None
        for id, hash in jobs.items():
            event = Died(hash, exit_reason, Outcome.LOST) if exit_reason else ContactLost(hash)
            self._emit((id, event))
