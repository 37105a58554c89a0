"""The `ctx` argument of a step: its output folder, metrics, progress and checkpoints."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from executor.declare.estimates import Hardware
from executor.store.artifacts import Artifact
from executor.store.files import sizes_in

if TYPE_CHECKING:
    from concurrent.futures import Future


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint to resume from. From a bucket, `path` fetches all of it, and `open` only some files."""

    step: int
    path: Path

    @property
    def names(self) -> list[str]:
        """The relative path of each of its files."""
        return sorted(sizes_in(self.path))

    def open(self, names: Collection[str]) -> AbstractContextManager[Path]:
        """Yield a folder that has at least these files, until the block ends."""
        return nullcontext(self.path)


@dataclass(frozen=True)
class EarlierWork:
    """What a call of the same step has done, whose arguments differ only where they are `incidental`."""

    output: Artifact | None  # If it finished.
    checkpoints: Sequence[tuple[str | None, Checkpoint]]  # If not: the labelled ones and the last, in order.
    history: Sequence[Mapping[str, Any]]  # The rows that it had logged by then.
    inputs: Mapping[str, Artifact]  # Those of its arguments that are steps, if they are still in the store.
    watched: str | None  # The metric on whose curve a sweep will pause or prune this step.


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
    def earlier(self) -> EarlierWork | None:
        """Work that the step can build on, if it declares `incidental` arguments and has no checkpoint."""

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

    def charge(self, usd: float | None) -> None:
        """Add an outside service's bill to the step's cost: None if it is unknown. Call it on rank 0."""

    def memoize[T](self, key: str, compute: Callable[[], T]) -> T:
        """Return the JSON value that the store has for `key`, or else compute it and store it at once.

        All steps share the keys, so a key must name everything that its value depends on. It is thread-safe.
        """

    def checkpoint(self, step: int, keep: str | None = None) -> AbstractContextManager[Path]:
        """Yield an empty folder, which becomes a checkpoint if the block ends cleanly on every rank.

        The newest two are kept, and so is the newest with each label `keep`. Labelled ones end up in the
        output, under checkpoints/<label>. On a stop request or a pause, the attempt ends with the block.
        """

    def write_in_background(self, path: Path, write: Callable[[Path], object]) -> "Future[Any]":
        """Have a thread call `write(path)`, for a file in `out` or in the checkpoint that is being made.

        With a store in a bucket, the file is then uploaded and removed from this machine. A checkpoint's
        block does not wait for such files, and the checkpoint counts once they are all in the store.
        """
