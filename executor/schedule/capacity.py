"""Where a task runs: on this machine, or in one region of a fleet. Like the scheduler, this does no I/O."""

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
        """The task has just lost its place, or could not start there."""

    def out_of_memory(self, task: Task, move_up: bool) -> bool:
        """The task has run out of memory. With `move_up`, give it more from now on. Is there any more?"""

    def why_not(self, task: Task) -> str: ...

    def has_better(self, task: Task, immediately: bool) -> bool:
        """Whether a task that has not started could try elsewhere or, with `at_once`, start there."""
