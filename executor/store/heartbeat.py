"""Heartbeats, with which a worker renews its lease and reports its progress."""

import _thread
import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from executor.errors import StoreError
from executor.store.ledger import Ledger
from executor.store.records import Claim

_MAX_INTERVAL = 5
_BRIEF_SECONDS = 0.05
# A step that has never asked whether a checkpoint is due has no use for a long grace.
_SHORT_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Status:
    """A running step's progress. The field names are stored in heartbeats."""

    phase: str = ""
    done: int = 0
    total: int = 0
    loss: float | None = None
    advanced: bool = False  # It has finished real work in this attempt,
    checkpointed: bool = False  # and has saved some.
    heeds_notice: bool = False  # It has asked whether a checkpoint is due.
    charged: float = 0  # Dollars that it has paid outside services in this attempt,
    has_unpriced_charge: bool = False  # and whether it has paid more, at an unknown price.
    hint: str = ""  # Advice to show when it is done.

    @classmethod
    def in_heartbeat(cls, heartbeat: bytes | None) -> "Status":
        try:
            values = json.loads(heartbeat or b"")
            return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})
        except ValueError:
            return cls()

    def changed(self, changes: dict[str, Any]) -> "Status":
        """Like `dataclasses.replace`, which would take as long as the rest of `ctx.log`."""
        status = object.__new__(Status)
        vars(status).update(vars(self), **changes)
        return status

    @property
    def charges(self) -> list[float | None]:
        return [*([self.charged] if self.charged else []), *([None] if self.has_unpriced_charge else [])]

    def grace(self, grace_seconds: float) -> float:
        """How long after a notice the step is ended by force."""
        return grace_seconds if self.heeds_notice else min(grace_seconds, _SHORT_GRACE_SECONDS)


class Heartbeat:
    """Renews a claim until stopped. If it is lost, or cannot be renewed for a whole lease, calls `lost`.

    `each_beat` runs before each renewal, and what it returns is written with it.
    """

    def __init__(
        self,
        ledger: Ledger,
        claim: Claim,
        each_beat: Callable[[], dict[str, Any]] = dict,
        lost: Callable[[], None] = lambda: None,
        heartbeat_thread: "HeartbeatThread | None" = None,
    ) -> None:
        self._ledger, self._claim, self._each_beat, self._lost = ledger, claim, each_beat, lost
        self._interval = min(claim.lease_seconds / 6, _MAX_INTERVAL)
        self._renewed = time.monotonic()
        self.stopped = threading.Event()
        self._deciding = threading.Lock()
        if heartbeat_thread:
            heartbeat_thread.queue.put(self)
        else:
            threading.Thread(target=self.watch, daemon=True).start()

    def stop(self) -> None:
        """After this returns, `lost` is not called: the holder's own ending cannot be taken for a loss."""
        with self._deciding:
            self.stopped.set()

    def watch(self) -> None:
        # Renewals have threads of their own, because a request to an unreachable store may never return.
        renewal, beats, missed = None, 0, 0
        while not self.stopped.wait(self._interval):
            missed = missed + 1 if time.monotonic() - self._renewed > 2 * self._interval else 0
            # Counting missed beats, and not time, spares a holder whose whole machine was asleep.
            if missed * self._interval > self._claim.lease_seconds:
                self._give_up()
            if renewal is None or not renewal.is_alive():
                beats += 1
                renewal = threading.Thread(target=self._renew, args=[beats], daemon=True)
                with contextlib.suppress(RuntimeError):  # No room for a thread: that is one missed beat.
                    renewal.start()

    def _renew(self, beat: int) -> None:
        try:
            content = {"beat": beat, "time": time.time(), **self._each_beat()}
            if self._ledger.has_ended(self._claim):
                self._give_up()
            else:
                self._ledger.files.write(self._claim.heartbeat, json.dumps(content).encode())
                self._renewed = time.monotonic()
        except (OSError, StoreError):
            pass  # `watch` decides when this has gone on for too long.

    def _give_up(self) -> None:
        with self._deciding:
            if not self.stopped.is_set():
                self._lost()


class HeartbeatThread:
    """Runs a worker's successive heartbeats on one thread, so that a short attempt starts none."""

    def __init__(self) -> None:
        self.queue = queue.SimpleQueue[Heartbeat]()
        # `threading` would wait for it to start, and every fork of a worker starts one.
        _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        while heartbeat := self.queue.get():
            if not heartbeat.stopped.is_set():
                time.sleep(_BRIEF_SECONDS)
                heartbeat.watch()
