"""What a launch needs of the backend in one region."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from executor.backends.remote.messages import StartJob
from executor.schedule.fleet import HostSpec
from executor.worker.jobs import Event


class Unreachable(Exception):
    """The region did not answer, or cannot take a request just now."""


@dataclass(frozen=True)
class ClusterStatus:
    region: str
    hosts: list[HostSpec]
    problem: str | None = None


type Emit = Callable[[ClusterStatus | tuple[str, Event]], None]  # An event comes with its claim's id.


class RegionBackend(Protocol):
    """It polls on a thread of its own, and emits what it finds. Jobs are named by their claims' ids."""

    def submit(self, start: StartJob) -> None: ...

    def stop(self, id: str, force: bool) -> None:
        """Give a job notice. With `force`, kill it and report nothing more of it."""

    def close(self) -> None: ...
