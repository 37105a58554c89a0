"""Jobs, which the driver sends to a worker, and the events that come back."""

from dataclasses import dataclass, field

from executor.config.settings import Settings
from executor.declare.sources import Source
from executor.declare.steps import Options
from executor.hardware.places import Place
from executor.store.heartbeat import Status
from executor.store.ledger import Commit
from executor.store.records import Claim, Ending, Outcome
from executor.store.stored_steps import StoredStep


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
    """One host's rank in a gang, and how it reaches rank 0."""

    rank: int
    hosts: int
    address: str
    ports: tuple[int, ...]  # For the gang itself, for JAX, and for an outside program.
    key: bytes


@dataclass(frozen=True)
class Job:
    """A request for one attempt. The worker completes the claim and tries to acquire it."""

    claim: Claim
    call: bytes  # The function and its arguments, pickled.
    inputs: dict[str, Commit]
    sources: tuple[Source, ...]
    how: Options
    settings: Settings
    place: Place
    pause: Pause | None = None
    oom_retries: int = 0
    earlier: StoredStep | None = None  # Its head start.
    index_key: str | None = None  # Where to note its hash, for early cutoff.
    allowance: str | None = None  # Where the driver says how long its budget will last.
    moved_bytes: int = 0  # The size of the sources that the driver uploaded for it.
    rank_info: RankInfo | None = None
    masked: tuple[str, ...] = field(default=(), repr=False)  # The secrets that the driver has found.
    warm: str | None = None  # Jobs with the same label may share a process.
    imports: tuple[str, ...] = ()  # The libraries that the function starts by importing.


@dataclass(frozen=True)
class Update:
    """A running job's status. The first one means that the attempt has begun."""

    hash: str
    status: Status


@dataclass(frozen=True)
class Queued:
    """The job is waiting in the cluster for free resources."""

    hash: str
    reason: str = ""  # In the cluster's own words.
    is_starting: bool = False  # A machine is being set up, and is already billed.


@dataclass(frozen=True)
class Ended:
    hash: str
    ending: Ending
    discard_worker: bool = False  # Its worker must not be used again.


@dataclass(frozen=True)
class ClaimLost:
    """Another process claimed this attempt first, or has ended it."""

    hash: str
    discard_worker: bool = False  # True if the step had started.


@dataclass(frozen=True)
class Died:
    """The worker is gone without recording an ending. If it held the claim, the driver records this."""

    hash: str
    reason: str
    outcome: Outcome = Outcome.FAILED


@dataclass(frozen=True)
class ContactLost:
    """The backend has lost touch with the job, which may well be running."""

    hash: str


type Event = Update | Queued | Ended | ClaimLost | Died | ContactLost
