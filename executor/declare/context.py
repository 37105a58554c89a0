"""The `ctx` argument of a step: its output folder, metrics, progress and checkpoints."""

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
        """The hardware that the step runs on, as passed to estimates. None for an unknown kind."""

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to resume from, whichever attempt made it."""

    @property
    def checkpoint_due(self) -> bool:
        """Whether to checkpoint now: the timer expired, a stop was requested, or a sweep pauses here."""

    @property
    def stopping(self) -> bool:
        """Whether the next checkpoint will end this attempt."""

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log a row of metrics. Without `step`, it follows the previous row."""

    def progress(self, done: int, total: int) -> None:
        """Report progress, in the units of `log`'s steps. A total of 0 means unknown."""

    def phase(self, name: str) -> None:
        """Show what the step is doing in the progress display."""

    def checkpoint(self, step: int, keep: str | None = None) -> AbstractContextManager[Path]:
        """Yield an empty folder, which becomes a checkpoint if the block ends cleanly on every rank.

        The newest two are kept, and so is the newest with each label `keep`. Labelled ones end up in the
        output, under checkpoints/<label>. On a stop request or a pause, the attempt ends with the block.
        """
