"""Undeclared reads in the store. Attempts that read the same share one record, and name it by its id."""

from collections.abc import Mapping, Sequence

from executor.declare.sources import Source
from executor.reads import Reads
from executor.reads.check import changed
from executor.store.ledger import Ledger


def record(ledger: Ledger, reads: Reads, remote: bool, resumed: str | None) -> str | None:
    """Store `reads`, joined to those of the checkpoint that was `resumed`. Returns their id, if any."""
    if not reads:
        return resumed
    earlier = (resumed and ledger.read_json(f"reads/{resumed}.json")) or {"reads": {}, "remote": False}
    joined = earlier["reads"] | reads  # The earlier ones still held when the checkpoint was chosen.
    key = ledger.write_shared("reads", {"reads": joined, "remote": remote or earlier["remote"]})
    return key.removeprefix("reads/").removesuffix(".json")


def changed_since(
    ledger: Ledger, id: str, env: Mapping[str, str], sources: Sequence[Source], untracked: Sequence[str]
) -> str | None:
    """What has changed among the reads with this id, in words, if anything has."""
    if (stored := ledger.read_json(f"reads/{id}.json")) is None:
        return "the record of what it read is lost"
    return changed(stored["reads"], env, stored["remote"], sources, untracked)
