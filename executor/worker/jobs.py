"""What passes between the driver and a worker: a job one way, events the other."""

from dataclasses import dataclass

from executor.config.settings import Settings
from executor.declare.sources import Source
from executor.declare.steps import Options
from executor.hardware.places import Place
from executor.store.heartbeat import Status
from executor.store.ledger import Commit
from executor.store.records import Claim, Ending, Outcome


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
class RankInfo:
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
    rank_info: RankInfo | None = None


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
    discard_worker: bool = False  # Its worker must not be used again.


@dataclass(frozen=True)
class ClaimLost:
    """Someone else made this attempt, or has ended it."""

    hash: str
    discard_worker: bool = False  # The step had started.


@dataclass(frozen=True)
class Died:
    """The worker is gone and has not recorded an ending. If it had a claim, this is the one to record."""

    hash: str
    reason: str
    outcome: Outcome = Outcome.FAILED


@dataclass(frozen=True)
class ContactLost:
    """The backend has lost touch with the job, which may well be running."""

    hash: str


type Event = Update | Queued | Ended | ClaimLost | Died | ContactLost
