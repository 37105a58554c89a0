"""How the scheduler reserves hardware, on this machine or in a fleet. Implementations do no I/O."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

from executor.declare.resources import Resources
from executor.hardware.places import Place


@dataclass(frozen=True)
class Task:
    hash: str
    inputs: tuple[str, ...]  # Those that are not finished yet.
    resources: Resources = field(default_factory=Resources)
    retries: int = 0
    siblings: Hashable = None  # Tasks that share this wait until one of them has shown real progress.


class Capacity(Protocol):
    def take(self, task: Task) -> Place | None:
        """Reserve a place, if there is one now. Raises `UsageError` if there never will be."""

    def release(self, hash: str) -> None: ...

    def avoid_region(self, hash: str) -> None:
        """Record that the task has just lost its place, or could not start there."""

    def out_of_memory(self, task: Task, move_up: bool) -> bool:
        """Record an OOM, and with `move_up` give the task more memory. Returns whether there is more."""

    def why_not(self, task: Task) -> str: ...

    def has_better(self, task: Task, immediately: bool) -> bool:
        """Whether a queued task could try elsewhere or, with `immediately`, start there now."""
