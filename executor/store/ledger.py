"""The commit protocol: who may work on a hash, and which of its attempts counts.

Attempts at a hash are numbered from 1. Each has one claim and one ending, both create-only and never
deleted. A done attempt counts until it is retired, and it serves a launch whose inputs are the commits that
it was built on. Several can count at once, if they read different files or stand on different commits.

A done attempt also gets an empty marker whose name says so, which lets a listing answer for thousands of
steps. Without the marker, the ending is read. Another marker retires an attempt and all before it.
"""

import dataclasses
import json
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from executor.errors import StoreError, UsageError
from executor.store import space
from executor.store.bucket import open_files
from executor.store.digests import digest
from executor.store.files import Files
from executor.store.records import FORMAT, Claim, Ending, Outcome, Record, check_format, new_id

_ROOT_RECORD = "stepwell-store.json"
_SHARDS = [f"{number:02x}" for number in range(256)]


@dataclass(frozen=True)
class Commit:
    attempt: int
    id: str


class Variant(NamedTuple):
    """A done attempt, as its marker describes it."""

    commit: Commit
    built_on: str  # A digest of its inputs' commits.
    reads: str | None = None  # The id of what it read without declaring it.

    @classmethod
    def of(cls, ending: Ending) -> "Variant":
        return cls(Commit(ending.attempt, ending.id), _inputs_digest(ending.inputs), ending.reads)


class Head(NamedTuple):
    """The latest attempt at a hash, and the done attempts that count. Attempt 0 means that there is none."""

    attempt: int = 0
    ended: bool = True
    variants: tuple[Variant, ...] = ()  # Newest first.
    retired_up_to: int = 0
    lacks_records: bool = False  # A claim or an ending has been deleted, so no copy may stand in for them.

    @property
    def retired(self) -> bool:
        return 0 < self.attempt <= self.retired_up_to

    @property
    def is_done(self) -> bool:
        return bool(self.variants) and self.variants[0].commit.attempt == self.attempt

    @property
    def commit(self) -> Commit | None:
        """The latest attempt's commit, if it made one that counts and is fully on record."""
        return self.variants[0].commit if self.is_done and not self.lacks_records else None

    def built_on(self, inputs: dict[str, str]) -> list[Variant]:
        """The variants that were built on exactly these commits."""
        wanted = self.variants and _inputs_digest(inputs)
        return [variant for variant in self.variants if variant.built_on == wanted]

    def after(self, ending: Ending) -> "Head":
        is_new = ending.outcome is Outcome.DONE and ending.attempt > self.retired_up_to
        variants = (Variant.of(ending), *self.variants) if is_new else self.variants
        return Head(ending.attempt, True, variants, self.retired_up_to, self.lacks_records)


def _inputs_digest(inputs: dict[str, str]) -> str:
    return digest(inputs)[:16]


def shared_name(value: Any) -> str:
    """The name of the file in which `write_shared` keeps a value."""
    return f"{digest(value)[:16]}.json"


class Ledger:
    """Reads and writes a store's records."""

    def __init__(self, files: Files, folder: str = "records") -> None:
        self.files, self._folder = files, folder

    def home(self, store: str | None) -> Files:
        """Open the store that a record names for its files. None means this one, even if it has moved."""
        return open_files(store) if store else self.files

    @classmethod
    def open(cls, url: str) -> "Ledger":
        """Open a store without writing to it. It need not exist yet."""
        files = open_files(url)
        try:
            if root := files.read(_ROOT_RECORD):
                check_format(json.loads(root)["format"])
        except NotADirectoryError:
            raise UsageError(f"The store {url} is a file. Name a folder with --store.") from None
        return cls(files)

    def exists(self) -> bool:
        return self.files.exists(_ROOT_RECORD)

    def prepare(self) -> None:
        """Create the store if it is new, and check that it honours create-if-absent."""

        def create() -> bool:
            record = json.dumps({"format": FORMAT, "id": new_id()}).encode()
            return self.files.create(_ROOT_RECORD, record, durable=True)

        try:
            if not self.exists():
                is_new_folder = (folder := self.files.local("")) and not folder.exists()
                if create() and is_new_folder:
                    self.files.write(".gitignore", b"*\n")
            overwritten = create()
        except OSError as error:
            if space.is_full(error):
                raise StoreError(space.full_message(self.files.root)) from None
            problem = f"Cannot write to the store {self.files.root}: {error}."
            raise UsageError(f"{problem} Choose another.") from None
        if overwritten:
            raise UsageError(
                f"The store {self.files.root} does not honour create-if-absent, so two workers could both "
                "commit one step. Use a local folder, GCS, or an S3 service with conditional writes."
            )

    def region_root(self, store: str) -> str:
        """The URL under which this store's steps write in a region's store.

        Folders are named by hash and attempt, which only one set of records can keep apart. So the first
        set to come gets the store itself, and any other a folder of its own there.
        """
        other = Ledger.open(store)
        other.prepare()
        id = self.read_json(_ROOT_RECORD)["id"]
        if store == self.files.root or other.files.create("owner.json", json.dumps(id).encode(), True):
            return store
        Ledger.open(share := f"{store}/for-{id}").prepare()
        return share

    def heads(self, hashes: Iterable[str] | None = None) -> dict[str, Head]:
        """The latest attempt at each of `hashes` that has one, or at every hash, in at most 256 listings."""
        wanted = None if hashes is None else set(hashes)
        names = self.files.sharded_names(self._folder, _SHARDS if wanted is None else wanted)
        latest: dict[str, tuple[int, str]] = {}
        variants: dict[str, tuple[Variant, ...]] = {}
        retired: dict[str, int] = {}
        records: dict[str, int] = {}
        for name in names if wanted is None else (name for name in names if name[:64] in wanted):
            parts = name.split(".")
            if len(parts) < 3 or not parts[1].isdigit():
                continue
            hash, attempt, kind = parts[0], int(parts[1]), parts[2]
            if kind in ("claim", "end", "made") and (attempt, kind) > latest.get(hash, (0, "")):
                latest[hash] = attempt, kind  # Within an attempt: claim, then end, then made.
            if kind == "made" and len(parts) >= 5:
                variants[hash] = (*variants.get(hash, ()), Variant(Commit(attempt, parts[3]), *parts[4:6]))
            elif kind in ("claim", "end"):
                records[hash] = records.get(hash, 0) + 1
            elif kind == "retired" and len(parts) == 3:
                retired[hash] = max(attempt, retired.get(hash, 0))
        heads = {}
        for hash, (number, last) in latest.items():
            counting, up_to = variants.get(hash, ()), retired.get(hash, 0)
            if up_to or len(counting) > 1:
                newest_first = sorted(counting, key=lambda each: -each.commit.attempt)
                counting = tuple(each for each in newest_first if each.commit.attempt > up_to)
            lacks_records = records.get(hash, 0) < 2 * number - (last == "claim")
            heads[hash] = Head(number, last != "claim", counting, up_to, lacks_records)
        unmarked = [hash for hash, (_, last) in latest.items() if last == "end"]
        endings = self.files.each(lambda hash: self.ending(hash, heads[hash].attempt), unmarked)
        return heads | {ending.hash: heads[ending.hash].after(ending) for ending in endings if ending}

    def head(self, hash: str) -> Head:
        return self.heads([hash]).get(hash, Head())

    def retire(self, hash: str, attempt: int) -> None:
        """Invalidate the outputs and checkpoints of an attempt, and of all before it."""
        self.files.mark(self._key(hash, attempt, "retired"))

    def is_retired(self, hash: str, attempt: int) -> bool:
        return self.files.exists(self._key(hash, attempt, "retired"))

    def latest_attempt(self, hash: str, at_least: int = 0) -> int:
        while self.files.exists(self._key(hash, at_least + 1, "claim")):
            at_least += 1
        return at_least

    def is_current(self, hash: str, commit: Commit) -> bool:
        """Whether a commit still counts."""
        since = range(commit.attempt, self.latest_attempt(hash, commit.attempt) + 1)
        return not any(self.is_retired(hash, attempt) for attempt in since)

    def newest_claims(self, hash: str, latest: int) -> Iterator[Claim]:
        """The readable claims from attempt `latest` back to the last that was retired, which is left out."""
        for attempt in range(latest, 0, -1):
            if self.is_retired(hash, attempt):
                return
            if claim := self.claim(hash, attempt):
                yield claim

    def claim(self, hash: str, attempt: int) -> Claim | None:
        return Claim.from_bytes(self.files.read(self._key(hash, attempt, "claim")))

    def claims_up_to(self, latest: Claim) -> list[Claim]:
        """The readable claims of a step's attempts, oldest first, ending with `latest`."""
        return [*filter(None, (self.claim(latest.hash, n) for n in range(1, latest.attempt))), latest]

    def ending(self, hash: str, attempt: int) -> Ending | None:
        data = self.files.read(self._key(hash, attempt, "end"))
        if data is None:
            return None
        return Ending.from_bytes(data) or Ending(hash, attempt, Outcome.LOST, error="Its record is damaged.")

    def has_ended(self, claim: Claim) -> bool:
        return self.files.exists(self._key(claim.hash, claim.attempt, "end"))

    def acquire(self, claim: Claim) -> bool:
        return self.files.create(self._key(claim.hash, claim.attempt, "claim"), claim.to_bytes())

    def end(self, ending: Ending, durable: bool = False) -> Ending:
        """Try to end an attempt in this way. Returns the ending that won."""
        ending = dataclasses.replace(ending, ended=time.time())
        if not self.files.create(self._key(ending.hash, ending.attempt, "end"), ending.to_bytes(), durable):
            return self.ending(ending.hash, ending.attempt) or ending
        if ending.outcome is Outcome.DONE:
            marker = ".".join(filter(None, ["made", ending.id, _inputs_digest(ending.inputs), ending.reads]))
            self.files.mark(self._key(ending.hash, ending.attempt, marker))
        return ending

    def write_shared(self, kind: str, value: Any) -> str:
        """Write a JSON value that many records refer to, once. Returns its key."""
        key = f"{kind}/{shared_name(value)}"
        if not self.files.exists(key):
            self.files.write(key, json.dumps(value).encode())
        return key

    def read_json(self, key: str) -> Any:
        """The JSON value in a file, or None if it is missing or incomplete."""
        try:
            return json.loads(self.files.read(key) or b"null")
        except ValueError:
            return None

    def read_all[R: Record](self, folder: str, kind: type[R]) -> list[R]:
        """Read the records in a folder that are named by an id."""
        keys = [f"{folder}/{n}" for n in self.files.names(folder) if re.fullmatch(r"[0-9a-f]{16}\.json", n)]
        return list(filter(None, map(kind.from_bytes, self.files.each(self.files.read, keys))))

    def _key(self, hash: str, attempt: int, kind: str) -> str:
        return f"{self._folder}/{hash[:2]}/{hash}.{attempt}.{kind}"
