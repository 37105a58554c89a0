"""What a coordinator and its agent say to each other."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from executor.config.settings import Settings
from executor.store.heartbeat import Status
from executor.store.records import Ending, Outcome
from executor.worker.bundle import Bundle
from executor.worker.jobs import ClaimLost, Died, Ended, Event, Job, Queued, Update

PULSE_SECONDS = 2  # Each side speaks at least this often, so that the other can tell silence from loss.


@dataclass(frozen=True)
class Briefing:
    """The first order. Paths in `bundle` that lie under `root` are found in the job's copy of the project."""

    settings: Settings
    bundle: Bundle
    root: str
    libraries: dict[str, str]
    region: str = ""


@dataclass(frozen=True)
class Start:
    job: Job
    secrets: dict[str, str]


@dataclass(frozen=True)
class Signal:
    id: str  # The claim's.
    what: Literal["notice", "kill"]


@dataclass(frozen=True)
class Farewell:
    pass


type Order = Briefing | Start | Signal | Farewell


def orders_name(agent: str, number: int) -> str:
    return f"{agent}-orders-{number}.zip"  # Ray accepts only the names of archives.


def events_key(agent: str, number: int) -> str:
    return f"agents/{agent}/{number}.json"


def encode(id: str, event: Event) -> list[Any]:
    return [id, type(event).__name__, dataclasses.asdict(event)]


def decode(item: list[Any]) -> tuple[str, Event]:
    id, kind, values = item
    parsers: dict[str, Any] = {
        "status": lambda v: Status(**v),
        "ending": Ending.from_json,
        "outcome": Outcome,
    }
    classes = {each.__name__: each for each in (Update, Queued, Ended, ClaimLost, Died)}
    return id, classes[kind](
        **{key: parsers[key](value) if key in parsers else value for key, value in values.items()}
    )
