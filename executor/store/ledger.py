"""The commit protocol: who may work on a hash, and which of its attempts counts.

Attempts at a hash are numbered from 1. Each has one claim and one ending, both create-only and never
deleted. Only the latest attempt counts: a hash is finished if that one is done and was built on the
commits of its inputs that count now.

A done attempt also gets an empty marker whose name says so, which lets a listing answer for thousands of
steps. Without the marker, the ending is read. Another marker retires an attempt that `--force` replaces.
"""

import dataclasses
import json
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Head:
    """The latest attempt at a hash. Attempt 0 means that there has been none."""

    attempt: int = 0
    ended: bool = True
    commit_id: str | None = None
    built_on: str | None = None
    retired: bool = False

    def commit(self, inputs: dict[str, str]) -> Commit | None:
        """The commit, if the attempt is done and was built on exactly these commits."""
        if self.commit_id and self.built_on == _inputs_digest(inputs):
            return Commit(self.attempt, self.commit_id)
        return None

    @classmethod
    def after(cls, ending: Ending) -> "Head":
        if ending.outcome is Outcome.DONE:
            return cls(ending.attempt, True, ending.id, _inputs_digest(ending.inputs))
        return cls(ending.attempt)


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
        latest: dict[str, tuple[int, str, list[str]]] = {}
        retired = set()
        for name in (name for name in names if wanted is None or name[:64] in wanted):
            match name.split("."):
                case [hash, attempt, "claim" | "end" | "made" as kind, *marker] if attempt.isdigit():
                    found = int(attempt), kind, marker[:2]  # Within an attempt: claim, then end, then made.
                    latest[hash] = max(found, latest.get(hash, found))
                case [hash, attempt, "retired"]:
                    retired.add((hash, attempt))
        heads = {
            hash: Head(attempt, kind != "claim", *marker)  # type: ignore[arg-type]
            for hash, (attempt, kind, marker) in latest.items()
        }
        unmarked = [hash for hash, head in heads.items() if head.ended and not head.commit_id]
        endings = self.files.each(lambda hash: self.ending(hash, heads[hash].attempt), unmarked)
        heads |= {ending.hash: Head.after(ending) for ending in endings if ending}
        gone = [hash for hash, head in heads.items() if (hash, str(head.attempt)) in retired]
        return heads | {hash: dataclasses.replace(heads[hash], retired=True) for hash in gone}

    def retire(self, hash: str, attempt: int) -> None:
        """Invalidate an attempt's output and checkpoints."""
        self.files.mark(self._key(hash, attempt, "retired"))

    def is_retired(self, hash: str, attempt: int) -> bool:
        return self.files.exists(self._key(hash, attempt, "retired"))

    def latest_attempt(self, hash: str, at_least: int = 0) -> int:
        while self.files.exists(self._key(hash, at_least + 1, "claim")):
            at_least += 1
        return at_least

    def is_current(self, hash: str, commit: Commit) -> bool:
        is_latest = self.latest_attempt(hash, commit.attempt) == commit.attempt
        return is_latest and not self.is_retired(hash, commit.attempt)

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
            marker = f"made.{ending.id}.{_inputs_digest(ending.inputs)}"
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
