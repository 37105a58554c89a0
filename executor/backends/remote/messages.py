"""Messages from a coordinator to its agent in a region, and the encoding of the events that come back."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from executor.config.settings import Settings
from executor.store.heartbeat import Status
from executor.store.records import Ending, Outcome
from executor.worker.bundle import Bundle
from executor.worker.jobs import ClaimLost, Died, Ended, Event, Job, Queued, Update

KEEPALIVE_SECONDS = 2  # Each side sends at least this often, so that silence means a lost peer.


@dataclass(frozen=True)
class AgentConfig:
    """The first message. Paths in `bundle` under `root` map to the agent's copy of the project."""

    settings: Settings
    bundle: Bundle
    root: str
    libraries: dict[str, str]
    variables: dict[str, str | None]
    region: str = ""


@dataclass(frozen=True)
class StartJob:
    job: Job
    secrets: dict[str, str]


@dataclass(frozen=True)
class SignalJob:
    id: str  # The claim's.
    what: Literal["notice", "kill"]


@dataclass(frozen=True)
class Shutdown:
    pass


type Message = AgentConfig | StartJob | SignalJob | Shutdown


def batch_name(agent: str, number: int) -> str:
    return f"{agent}-messages-{number}"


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
    fields = {key: parsers[key](value) if key in parsers else value for key, value in values.items()}
    return id, classes[kind](**fields)
