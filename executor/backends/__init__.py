"""Backends start, stop and poll workers. They decide nothing about results: the store does."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # Workers import this package too, and need none of these.
    from executor.config.settings import Settings
    from executor.hardware.places import Place
    from executor.plan.state import StepState
    from executor.schedule.capacity import Capacity
    from executor.worker.jobs import Event, Job


class Backend(Protocol):
    def submit(self, job: Job) -> None:
        """Start a job. Its last event is an `Ended`, a `ClaimLost` or a `Died`."""

    def poll(self, timeout: float) -> list[Event]:
        """Return the events since the last call, waiting up to `timeout` seconds for the first."""

    def stop(self, hash: str, force: bool = False) -> None:
        """Ask a job to checkpoint and stop or, with `force`, kill it."""


class Site(Protocol):
    """Where one launch runs: this machine, or a fleet of regions."""

    def preview(self, steps: list[StepState]) -> Iterator[tuple[Place, int]]:
        """Yield where each step would run and the bytes to copy there, or refuse. Submits nothing.

        The caller records each answer before it takes the next, since a step is drawn to its inputs.
        """

    def prepare(self) -> Settings:
        """Make every check that can be made before a job is submitted. Returns the settings for jobs."""

    def capacity(self) -> Capacity: ...

    def backend(self) -> Backend: ...

    def uploads(self) -> Mapping[str, Container[str]]:
        """The project's paths that each region gets, if it cannot see the rest. Call it after `backend`."""

    def start_coordinator(self, secrets: Iterable[str]) -> str:
        """Run this same command on a cluster. Returns a phrase that says where."""

    def close(self) -> None: ...
