"""Detect dead workers and expired leases, without trusting another machine's clock."""

import contextlib
import functools
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from executor.store.ledger import Ledger
from executor.store.records import Claim, Ending, Outcome


@functools.cache
def _process_space() -> str:
    """Identify this boot and PID namespace, within which process ids can be compared."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time()}"


def _start_time(process: psutil.Process) -> float:
    # Since boot, so that a step of the wall clock changes nothing.
    return process.create_time() - psutil.boot_time()


def this_holder() -> dict[str, Any]:
    return _holder(os.getpid())


@functools.cache
def _holder(pid: int) -> dict[str, Any]:
    try:  # What psutil would read. Each attempt's fork does this, and psutil takes ten times as long.
        with open("/proc/self/stat", "rb", buffering=0) as stat:
            born = int(stat.read().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    except OSError:
        born = _start_time(psutil.Process())
    return {"host": socket.gethostname(), "space": _process_space(), "pid": pid, "born": born}


def is_known_dead(holder: dict[str, Any]) -> bool:
    return _local_status(holder) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def _local_status(holder: dict[str, Any]) -> str | None:
    """The status of a holder's process, or None if this machine cannot tell."""
    if holder.get("space") != _process_space():
        return None
    try:
        process = psutil.Process(holder["pid"])
        return process.status() if abs(_start_time(process) - holder["born"]) <= 2 else psutil.STATUS_DEAD
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    except psutil.AccessDenied:
        return None


@dataclass
class LeaseWatch:
    """One observer's view of one claim. The lease expires when no new activity is seen for too long."""

    claim: Claim
    heartbeat: bytes | None = None
    activity: object = None
    since: float | None = None

    def observe(self, activity: object, now: float) -> str | None:
        if self.since is None or activity != self.activity:
            self.activity, self.since = activity, now
        if now - self.since > self.claim.lease_seconds:
            return f"It gave no sign of life for {self.claim.lease_seconds:g} s."
        return None


class Observer:
    """Watches claims that others hold, and ends those whose holder is gone."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._watches: dict[str, LeaseWatch] = {}

    def look(self, hash: str, attempt: int, now: float, ours: bool = False) -> Ending | None:
        """How an attempt that has been claimed ended, or None while it runs.

        The death of a worker that is `ours` is left for its backend to report, since that knows the cause.
        """
        if ending := self._ledger.ending(hash, attempt):
            self.forget(hash)
            return ending
        if hash not in self._watches or self._watches[hash].claim.attempt != attempt:
            if (claim := self._ledger.claim(hash, attempt)) is None:
                return self._ledger.end(Ending(hash, attempt, Outcome.LOST, error="Its claim is damaged."))
            self._watches[hash] = LeaseWatch(claim)
        watch = self._watches[hash]
        watch.heartbeat = self._ledger.files.read(watch.claim.heartbeat)
        # A native call that holds the GIL silences the heartbeat, whether it computes or waits.
        is_awake = _local_status(watch.claim.holder) in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
        cause = watch.observe(now if is_awake else watch.heartbeat, now)
        if not ours and is_known_dead(watch.claim.holder):
            cause = "Its process is gone."
        return self._ledger.end(watch.claim.ending(Outcome.LOST, error=cause)) if cause else None

    def claim(self, hash: str) -> Claim:
        return self._watches[hash].claim

    def heartbeat(self, hash: str) -> bytes | None:
        return self._watches[hash].heartbeat

    def forget(self, hash: str) -> None:
        self._watches.pop(hash, None)
