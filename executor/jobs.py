"""What passes between the driver and a worker: a job one way, events the other."""

import json
from dataclasses import dataclass, fields

from executor.placement import Place
from executor.settings import Settings
from executor.sources import Source
from executor.steps import Options
from executor.store.ledger import Commit
from executor.store.records import Claim, Ending, Outcome

# A step that has never asked whether a checkpoint is due has no use for a long grace.
_SHORT_GRACE_SECONDS = 5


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
class Seat:
    """One host's place in a gang, and how it reaches rank 0."""

    rank: int
    hosts: int
    address: str
    ports: tuple[int, ...]  # For the gang itself, for JAX, and for an outside program.
    key: bytes


@dataclass(frozen=True)
class Job:
    """One attempt that the driver would like made. The worker completes the claim and tries to acquire it."""

    claim: Claim
    call: bytes  # The function and its arguments, pickled.
    inputs: dict[str, Commit]
    sources: tuple[Source, ...]
    how: Options
    settings: Settings
    place: Place
    pause: Pause | None = None
    oom_retries: int = 0
    moved_bytes: int = 0  # Sent ahead for it by the driver.
    seat: Seat | None = None


@dataclass(frozen=True)
class Status:
    """How a running step is getting on."""

    phase: str = ""
    done: int = 0
    total: int = 0
    loss: float | None = None
    advanced: bool = False  # It has finished real work in this attempt,
    checkpointed: bool = False  # and has saved some.
    heeds_notice: bool = False  # It has shown that it checkpoints.

    @classmethod
    def in_heartbeat(cls, heartbeat: bytes | None) -> "Status":
        try:
            values = json.loads(heartbeat or b"")
            return cls(**{field.name: values[field.name] for field in fields(cls)})
        except (ValueError, KeyError):
            return cls()

    def grace(self, settings: Settings) -> float:
        """How long after a notice the step is ended by force."""
        return (
            settings.grace_seconds if self.heeds_notice else min(settings.grace_seconds, _SHORT_GRACE_SECONDS)
        )


@dataclass(frozen=True)
class Update:
    """The first of these says that the attempt has begun."""

    hash: str
    status: Status


@dataclass(frozen=True)
class Queued:
    """The cluster has nothing free for the job, which waits there."""

    hash: str


@dataclass(frozen=True)
class Ended:
    hash: str
    ending: Ending
    spoilt: bool = False  # Its worker must not be used again.


@dataclass(frozen=True)
class Taken:
    """Someone else made this attempt, or has ended it."""

    hash: str
    spoilt: bool = False  # The step had started.


@dataclass(frozen=True)
class Died:
    """The worker is gone and has not recorded an ending. If it had a claim, this is the one to record."""

    hash: str
    reason: str
    outcome: Outcome = Outcome.FAILED


@dataclass(frozen=True)
class Adrift:
    """The backend has lost touch with the job, which may well be running."""

    hash: str


type Event = Update | Queued | Ended | Taken | Died | Adrift
