"""What a scheduler or a cloud must do to run agents."""

import contextlib
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from executor.backends.allocations.kit import Kit
from executor.hardware.accelerators import Demand
from executor.schedule.fleet import HostSpec
from executor.store.records import Outcome
from stepwell_common import secrets


class Refused(Exception):
    """The request is wrong, so waiting will not help."""


@dataclass(frozen=True)
class Size:
    demand: Demand
    disk: int

    def holds(self, job: "Size") -> bool:
        """Whether an allocation of this size can run a job. It gets exactly the accelerators it asked for."""
        has, needs = self.demand, job.demand
        is_alike = (has.kind, has.chips, has.hosts) == (needs.kind, needs.chips, needs.hosts)
        # A job that names no memory counts on the provider's default, which may be the larger.
        has_memory = has.memory >= needs.memory > 0 or has.memory == needs.memory
        return is_alike and has_memory and has.cpus >= needs.cpus and self.disk >= job.disk


class State(Enum):
    QUEUED = auto()
    ACTIVE = auto()  # Starting, running or finishing.
    UNKNOWN = auto()  # The provider has lost sight of it.
    ENDED = auto()


@dataclass(frozen=True)
class Report:
    state: State
    reason: str = ""  # What it waits for, or how it ended.
    outcome: Outcome = Outcome.LOST  # For a job that it was running when it ended.
    is_out_of_time: bool = False


class Provider(Protocol):
    """Any method may raise `Unreachable`."""

    poll_seconds: float
    staging: Path  # Where to make the kit, so that allocations can be given it.

    def hosts(self) -> list[HostSpec]: ...

    def submit(self, id: str, size: Size, kit: Kit) -> None:
        """Ask for hosts that each run the kit's `start.py`. May raise `Refused`."""

    def poll(self) -> dict[str, Report]:
        """Report on every allocation that has been submitted and not stopped."""

    def stop(self, id: str) -> None: ...


def last_lines(log: Path, count: int) -> str:
    with contextlib.suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, log.stat().st_size - 4000))
        lines = filter(str.strip, file.read().decode(errors="replace").splitlines())
        return secrets.mask("\n".join(list(lines)[-count:]))
    return ""
