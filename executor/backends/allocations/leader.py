"""Rank 0's part in an allocation: talking to the coordinator, and deciding when a job or the agent ends."""

import contextlib
import json
import math
import os
import pickle
import time
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from executor.backends.allocations.channel import Batch, Channel
from executor.backends.remote import messages
from executor.backends.remote.host import FAILURE_GRACE_SECONDS, free_ports, root_cause
from executor.backends.remote.messages import AgentConfig, SignalJob, StartJob
from executor.errors import StoreError
from executor.store.records import Outcome
from executor.worker.jobs import Died, Event, RankInfo, Update

_UPDATE_SECONDS = 1
_ORPHAN_SECONDS = 30  # Beyond the idle time after which a live coordinator would have released it.
# Jobs start only in this share of a time limit, so that each has most of it. Notice takes no more than this.
_SHARE_OF_LIMIT = 0.25


class Order(Enum):
    GIVE_NOTICE = auto()
    KILL_WORKERS = auto()
    EXIT = auto()


type Orders = list[Order | tuple[StartJob, RankInfo | None]]


@dataclass
class _Running:
    id: str
    has_notice: bool = False
    ended_ranks: set[int] = field(default_factory=set)
    deaths: list[Died] = field(default_factory=list)
    grace_ends: float = math.inf


class Leader:
    def __init__(
        self, channel: Channel, config: AgentConfig, hosts: int, address: str, seconds_left: float
    ) -> None:
        self._channel, self._hosts, self._address = channel, hosts, address
        self._idle_since = now = time.monotonic()
        self._max_idle = config.settings.regions[config.region].max_idle_seconds + _ORPHAN_SECONDS
        self._closes_at = now + seconds_left * _SHARE_OF_LIMIT
        warning = min(config.settings.grace_seconds, seconds_left * _SHARE_OF_LIMIT)
        self._notice_at = now + seconds_left - warning
        self._job: _Running | None = None
        self._orders: Orders = []
        self._unsent: dict[bool, list[Any]] = {}  # The job's latest update, and its last event.
        self._is_open, self._is_urgent, self._last_sent = True, True, -math.inf

    def orders(self) -> Orders:
        """Exchange messages with the coordinator. Returns what every host must do now."""
        with contextlib.suppress(OSError, StoreError):
            self._send()
            if self._job is None and not self._is_open:
                if self._channel.get("wanted") is None:  # It was released, so nobody will read the rest.
                    self._channel.remove()
                return [Order.EXIT]
            if data := self._channel.receive():
                self._handle(pickle.loads(data))
        if self._job is None and time.monotonic() - self._idle_since > self._max_idle:
            self._channel.remove()
            return [Order.EXIT]
        orders, self._orders = self._orders, []
        return orders

    def observe(self, events_by_rank: list[list[Event]], has_notice: bool) -> None:
        if has_notice or time.monotonic() > self._notice_at:
            self._give_notice()
            self._is_urgent, self._is_open = self._is_urgent or self._is_open, False
        if (job := self._job) is None:
            return
        for rank, event in ((rank, event) for rank, events in enumerate(events_by_rank) for event in events):
            if isinstance(event, Died):
                job.deaths.append(event)
                job.grace_ends = min(job.grace_ends, time.monotonic() + FAILURE_GRACE_SECONDS)
            elif rank == 0 and not isinstance(event, Update):
                self._finish(job, event)
                return
            elif rank == 0:
                self._unsent[False] = messages.encode(job.id, event)
            if not isinstance(event, Update):
                job.ended_ranks.add(rank)
        if job.deaths and (len(job.ended_ranks) == self._hosts or time.monotonic() > job.grace_ends):
            death = root_cause(job.deaths)
            self._finish(job, replace(death, outcome=Outcome.LOST) if has_notice else death)

    def _handle(self, message: messages.Message) -> None:
        match message:
            case StartJob(job=job):
                self._job, self._last_sent, info = _Running(job.claim.id), -math.inf, None
                if self._hosts > 1:
                    ports = free_ports(self._address, 3)
                    info = RankInfo(0, self._hosts, self._address, ports, os.urandom(32))
                self._orders.append((message, info))
            case SignalJob(id=id) if self._job and self._job.id == id:
                self._give_notice()

    def _give_notice(self) -> None:
        if self._job and not self._job.has_notice:
            self._job.has_notice = True
            self._orders.append(Order.GIVE_NOTICE)

    def _finish(self, job: _Running, last: Event) -> None:
        self._unsent[True] = messages.encode(job.id, last)
        self._job, self._idle_since, self._is_urgent = None, time.monotonic(), True
        self._is_open &= time.monotonic() < self._closes_at
        self._channel.expect_a_reply()
        if self._hosts > 1:  # A process can join only one gang.
            self._orders.append(Order.KILL_WORKERS)

    def _send(self) -> None:
        if not self._is_urgent:
            if not self._unsent or time.monotonic() - self._last_sent < _UPDATE_SECONDS:
                return
            self._last_sent = time.monotonic()
            if self._channel.is_backed_up():  # With no coordinator, updates would pile up for days.
                return
        events = list(self._unsent.values())
        batch = Batch(events=events, received=self._channel.received, is_open=self._is_open)
        self._channel.send(json.dumps(batch).encode())
        self._unsent, self._is_urgent = {}, False
