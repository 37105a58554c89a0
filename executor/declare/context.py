"""`ctx`: everything that a running step can ask of the executor."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from executor.declare.estimates import Hardware


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path


class Context(Protocol):
    """The first argument of every step.

    In a gang, every rank must reach `checkpoint_due`, `stopping` and `checkpoint` in the same order.
    """

    out: Path  # An empty folder, which becomes the step's output.
    rank: int
    hosts: int
    oom_retries: int  # How many attempts of this launch have run out of memory.

    @property
    def hardware(self) -> Hardware | None:
        """What the step is running on, as an estimate is given it. None for a kind that is not known."""

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to resume from, whichever attempt made it."""

    @property
    def checkpoint_due(self) -> bool:
        """Whether the timer has run out, a stop notice has come, or the sweep wants a pause here."""

    @property
    def stopping(self) -> bool:
        """Whether the next checkpoint will end this attempt."""

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add a row of metrics to the history. Without `step`, it follows the row before."""

    def progress(self, done: int, total: int) -> None:
        """Report real work finished, in the units of `log`'s steps. A total of 0 means unknown."""

    def phase(self, name: str) -> None:
        """Say what the step is busy with, for the display."""

    def checkpoint(self, step: int, keep: str | None = None) -> AbstractContextManager[Path]:
        """Give an empty folder, which becomes a checkpoint if the block ends cleanly on every rank.

        The newest two are kept, and so is the newest with each label `keep`. Those with a label end up in
        the output, under checkpoints/<label>. After a notice or at a pause, the attempt ends with the block.
        """
