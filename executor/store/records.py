"""The store's record types. Each is a JSON object that is written once and carries its format."""

import functools
import json
import os
import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from executor.errors import UsageError
from executor.store.files import native
from stepwell_common import secrets

FORMAT = 1
_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]+")
_decode = json.JSONDecoder().decode
_encode = json.JSONEncoder(default=vars).encode


def new_id() -> str:
    return os.urandom(8).hex()


class Outcome(StrEnum):
    DONE = "done"
    FAILED = "failed"  # The step raised, ran past its timeout or crashed its process.
    OUT_OF_MEMORY = "out of memory"
    LOST = "lost"  # The holder died or fell silent, and an observer said so.
    UNSTARTED = "unstarted"  # The worker never got as far as a claim, so the store has no record of it.
    STOPPED = "stopped"  # It was told to stop.
    PAUSED = "paused"  # It reached the point where a sweep compares it.
    SUPERSEDED = "superseded"  # One of its inputs was replaced.


_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


@dataclass(frozen=True)
class Record:
    def to_bytes(self) -> bytes:
        return _encode({"format": FORMAT, **vars(self)}).encode()

    @classmethod
    def from_bytes(cls, data: bytes | None) -> Self | None:
        """Parse a record. None if the file is missing, or if a power cut left it incomplete."""
        try:
            values = _decode((data or b"").decode())
        except ValueError:
            return None
        check_format(values.pop("format"))
        return cls.from_json(values)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        if not "".join(values.get("files", ())).isascii():  # The writer may have had another locale.
            for by_file in values.keys() & {"files", "digests", "stamps"}:
                values = values | {by_file: {native(name): it for name, it in values[by_file].items()}}
        if values.keys() != cls.__dataclass_fields__.keys():
            return cls(**{name: values[name] for name in cls.__dataclass_fields__ if name in values})
        return cls._with_fields(dict(values))

    @classmethod
    def _with_fields(cls, fields: dict[str, Any]) -> Self:
        record = object.__new__(cls)  # A frozen dataclass's `__init__` takes as long as parsing the JSON.
        object.__setattr__(record, "__dict__", fields)
        return record


def check_format(found: int) -> None:
    if found > FORMAT:
        raise UsageError(
            f"This store is in format {found}, and this Stepwell reads up to {FORMAT}. Upgrade Stepwell."
        )


@dataclass(frozen=True)
class SavedCheckpoint(Record):
    step: int
    folder: str
    files: dict[str, int]
    history: str  # The history file of the attempt that made it,
    history_bytes: int  # and how much of that had been written.
    keep: str | None = None
    store: str | None = None
    reads: str | None = None  # The id of what the work in it had read without declaring it.
    digests: dict[str, str] = field(default_factory=dict)  # Each file's SHA-256. Early versions have none.

    @property
    def id(self) -> str:
        return f"{self.store}/{self.folder}"


@dataclass(frozen=True)
class Kept:
    """The attempt whose work a claim takes over, across an edit that the user has declared harmless."""

    hash: str
    attempt: int
    maker: str  # The hash that really ran, however often its work has been kept since,
    folder: str  # where it wrote,
    seconds: float  # and how long it took.
    changes: list[str]  # The edits that were declared harmless. With none, the work is simply the same.


@dataclass(frozen=True)
class Claim(Record):
    """The right to make attempt number `attempt` at a hash. If that succeeds, `id` is the commit's id."""

    hash: str
    attempt: int
    id: str
    name: str
    function: str
    inputs: dict[str, str]  # The commit of each input, by its hash.
    lease_seconds: float
    holder: dict[str, Any] = field(default_factory=dict)
    started: float = 0
    region: str = "local"
    store: str | None = None  # Where its output and checkpoints go, if not beside the records.
    origin: str = ""  # The id of the first attempt at this work: a resume keeps it, and a rerun does not.
    checkpoints: list[SavedCheckpoint] = field(default_factory=list)  # Inherited, oldest first.
    identity: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    kept: Kept | None = None
    estimate: dict[str, Any] | None = None  # The step's own, before any correction.
    usd_an_hour: float | None = None
    usd_a_gb: float | None = None  # Of what is copied into its region.

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        checkpoints = list(map(SavedCheckpoint.from_json, values["checkpoints"]))
        kept = Kept(**values["kept"]) if values.get("kept") else None
        return super().from_json(values | {"checkpoints": checkpoints, "kept": kept})

    def abridged(self) -> Self:
        """A copy of a fraction of the size, with no identity, and no provenance but where its sources are."""
        where = {key: self.provenance[key] for key in ("directory", "sources") if key in self.provenance}
        return self._with_fields(vars(self) | {"identity": {}, "provenance": where})

    @property
    def folder(self) -> str:
        """Where the output goes."""
        if self.kept:
            return self.kept.folder
        return f"{folder_name(self.name)}-{self.hash[:12]}/{self.attempt}"

    @property
    def work(self) -> str:
        """Where the log, history, heartbeat and checkpoints go."""
        return f"{self.folder}.work"

    @property
    def log(self) -> str:
        return self.log_of(0)

    def log_of(self, rank: int) -> str:
        return f"{self.work}/log.rank{rank}.txt" if rank else f"{self.work}/log.txt"

    @property
    def cancel(self) -> str:
        """The cancel marker. The holder stops once it exists."""
        return f"{self.work}/cancel"

    @property
    def history(self) -> str:
        return f"{self.work}/history.jsonl"

    @property
    def journal(self) -> str:
        """The list of the files that the attempt is known to have created, until it commits."""
        return f"{self.work}/created.jsonl"

    @property
    def heartbeat(self) -> str:
        return f"{self.work}/heartbeat.json"

    def ending(self, outcome: Outcome, error: str | None = None, **details: Any) -> "Ending":
        place, details["error"] = (self.folder, self.region, self.store), error and secrets.mask(error)
        return Ending(self.hash, self.attempt, outcome, self.id, self.inputs, *place, **details)


@dataclass(frozen=True)
class Usage(Record):
    """The time and memory that an attempt took, as its holder measured it."""

    seconds: float  # Less set-up, if that is known.
    setup_seconds: float | None = None  # It is known for a step that reported progress twice.
    share: float | None = None  # How much of the whole step it did.
    warm: bool = False  # Its worker had run the function before.
    memory: int | None = None  # The peak on one chip, or on the host if it used none.


@dataclass(frozen=True)
class Ending(Record):
    """How an attempt ended. Its holder and its observers race to write this, and exactly one wins."""

    hash: str
    attempt: int
    outcome: Outcome
    id: str = ""
    inputs: dict[str, str] = field(default_factory=dict)
    folder: str = ""
    region: str = "local"
    store: str | None = None
    files: dict[str, int] = field(default_factory=dict)
    result: Any = None
    error: str | None = None
    progress: list[int] | None = None  # Units done, and their total.
    devices: list[str] = field(default_factory=list)
    moved_bytes: int = 0  # Copied into its region for it.
    charges: list[float | None] = field(default_factory=list)  # Dollars paid to outside services.
    ended: float = 0
    nonce: str = field(default_factory=new_id)
    usage: Usage | None = None
    reads: str | None = None  # The id of what it read without declaring it.
    digests: dict[str, str] = field(default_factory=dict)  # Each file's SHA-256. Early versions have none.
    stamps: dict[str, str] = field(default_factory=dict)  # Each file's metadata, which any write changes.

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        usage = values.get("usage") and Usage.from_json(values["usage"])
        return super().from_json(values | {"outcome": _OUTCOMES[values["outcome"]], "usage": usage})


def history_rows(data: bytes | None) -> list[dict[str, Any]]:
    """The rows of a history file, less a last line that is still being written or was cut off."""
    lines = (data or b"").rpartition(b"\n")[0]
    return json.loads(b"[%s]" % lines.replace(b"\n", b","))  # One call is twice as fast as one a line.


@functools.lru_cache(maxsize=256)
def folder_name(name: str) -> str:
    """A name made safe for any file system. It is always followed by a hash, so it need not be unique."""
    return _UNSAFE.sub("_", name).lstrip(".-")[:100] or "step"
