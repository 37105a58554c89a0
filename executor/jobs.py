"""What passes between the driver and a worker: a job one way, events the other."""

from dataclasses import dataclass
from typing import Any

from executor.settings import Settings
from executor.steps import Options
from executor.store.ledger import Commit
from executor.store.records import Claim, Ending


@dataclass(frozen=True)
class Pause:
    """Pause at the first logging of `metric` at or after this share of the work, or this step."""

    metric: str
    share: float | None = None
    step: int | None = None

    def target(self, total: int) -> float:
        # The allowance keeps 0.1 * 30 from meaning a little more than 3.
        return self.step if self.step is not None else (self.share or 0) * total - 1e-9


@dataclass(frozen=True)
class Job:
    """One attempt that the driver would like made. The worker completes the claim and tries to acquire it."""

    claim: Claim
    call: bytes  # The function and its arguments, pickled.
    inputs: dict[str, Commit]
    sources: tuple[Any, ...]
    how: Options
    settings: Settings
    resume: bool = True
    oom_retries: int = 0
    pause: Pause | None = None


@dataclass(frozen=True)
class Status:
    """How a running step is getting on."""

    phase: str = ""
    done: int = 0
    total: int = 0
    loss: float | None = None
    advanced: bool = False  # It has finished real work, or a checkpoint, in this attempt.
    heeds_notice: bool = False  # It has shown that it checkpoints.


@dataclass(frozen=True)
class Update:
    hash: str
    status: Status


@dataclass(frozen=True)
class Ended:
    hash: str
    ending: Ending


@dataclass(frozen=True)
class Taken:
    """Someone else made this attempt, or has declared it lost."""

    hash: str
    midway: bool = False  # The step was running, and its process is ending.


@dataclass(frozen=True)
class Died:
    """The worker is gone and has not said how the attempt ended."""

    hash: str
    reason: str
    out_of_memory: bool = False


type Event = Update | Ended | Taken | Died
