"""Telling whether the holder of a claim is still there, without trusting anyone's clock but one's own."""

import contextlib
import functools
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from executor.store.ledger import Ledger
from executor.store.records import Claim


@functools.cache
def _process_space() -> str:
    """Equal for two processes only if a process id means the same to both."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time()}"


def _birth(process: psutil.Process) -> float:
    # Since boot, so that a step of the wall clock changes nothing.
    return process.create_time() - psutil.boot_time()


@functools.cache
def this_holder() -> dict[str, Any]:
    process = psutil.Process()
    return {
        "host": socket.gethostname(),
        "space": _process_space(),
        "pid": process.pid,
        "born": _birth(process),
    }


def is_known_dead(holder: dict[str, Any]) -> bool:
    return holder.get("space") == _process_space() and _cpu_seconds(holder) is None


def _cpu_seconds(holder: dict[str, Any]) -> float | None:
    """The processor time of a holder that is alive on this machine."""
    if holder.get("space") != _process_space():
        return None
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE or abs(_birth(process) - holder["born"]) > 2:
            return None
        return sum(process.cpu_times()[:2])
    except psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied:
        return 0


@dataclass
class LeaseWatch:
    """One observer's view of one claim. The lease expires when its pulse has stood still for too long."""

    claim: Claim
    pulse: object = None
    since: float | None = None

    def verdict(self, ledger: Ledger, now: float) -> str | None:
        """Why the holder counts as lost, if it does."""
        # A native call that holds the GIL silences the heartbeat, but still uses the processor.
        return self.observe((ledger.files.read(self.claim.heartbeat), _cpu_seconds(self.claim.holder)), now)

    def observe(self, pulse: object, now: float) -> str | None:
        if self.since is None or pulse != self.pulse:
            self.pulse, self.since = pulse, now
        if now - self.since > self.claim.lease_seconds:
            return f"It gave no sign of life for {self.claim.lease_seconds:g} s."
        return None
