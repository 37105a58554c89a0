"""Undeclared reads in the store. Attempts that read the same share one record, and name it by its id."""

import os
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from executor.declare.sources import Source
from executor.reads import Reads
from executor.reads.check import changed, missed
from executor.reads.observer.events import stamp
from executor.reads.states import UNSTABLE, short
from executor.store.ledger import Commit, Ledger


def record(ledger: Ledger, reads: Reads, remote: bool, resumed: str | None) -> str | None:
    """Store `reads`, joined to those of the checkpoint that was `resumed`. Returns their id, if any."""
    if not reads:
        return resumed
    earlier = (resumed and _load(ledger, resumed)) or {"reads": {}, "remote": False}
    joined = earlier["reads"] | reads  # The earlier ones still held when the checkpoint was chosen.
    key = ledger.write_shared("reads", {"reads": joined, "remote": remote or earlier["remote"]})
    return key.removeprefix("reads/").removesuffix(".json")


def mark_passed_files(ledger: Ledger, reads: Reads, inputs: Mapping[str, Commit], folder: str) -> Reads:
    """Mark the files that were read just as the steps of `inputs` left them, outside the store.

    Another run of such a step overwrites the file. What an empty store would give does not depend on that.
    """
    names = [key[5:] for key, state in reads.items() if key.startswith("file:") and state != UNSTABLE]
    endings = [ledger.ending(hash, commit.attempt) for hash, commit in inputs.items()] if names else []
    theirs = [_load(ledger, id) for id in {ending.reads for ending in endings if ending and ending.reads}]
    written = {item for record in theirs if record for item in record["reads"].items()}
    passed = {
        f"file:{name}": f"passed:{name}"
        for name in (names if written else ())
        if (f"wrote:{name}", short(stamp(os.path.join(folder, name)))) in written
    }
    return {passed.get(key, key): state for key, state in reads.items()}


def changed_since(
    ledger: Ledger,
    id: str,
    env: Mapping[str, str],
    sources: Sequence[Source],
    untracked: Sequence[str],
    same_inputs: bool = True,
) -> str | None:
    """What has changed among the reads with this id, in words, if anything has.

    Files that were passed on by its inputs' steps count only on other inputs, which may have rewritten them.
    """
    if (stored := _load(ledger, id)) is None:
        return "the record of what it read is lost"
    reads = stored["reads"]
    if not same_inputs:
        reads = {re.sub("^passed:", "file:", key): state for key, state in reads.items()}
    return changed(reads, env, stored["remote"], sources, untracked)


def missed_by(ledger: Ledger, id: str, sent: Container[str], untracked: Sequence[str]) -> str | None:
    """A path that the reads with this id show to have been left out of an upload, if there is one."""
    stored = _load(ledger, id)
    return missed(stored["reads"], sent, untracked) if stored and stored["remote"] else None


def _load(ledger: Ledger, id: str) -> Any:
    return ledger.read_json(f"reads/{id}.json")
