"""Which checkpoints a step has, across its attempts.

A checkpoint exists once its record does. A new attempt pins, in its claim, the checkpoints that its
predecessor had at that moment, so whatever a late holder writes afterwards is never seen.
"""

from executor.store.ledger import Ledger
from executor.store.outputs import damage
from executor.store.records import Claim, Outcome, SavedCheckpoint

NEWEST_KEPT = 2


def saved_by(ledger: Ledger, claim: Claim) -> list[SavedCheckpoint]:
    """The checkpoints that an attempt inherited or made and still has, oldest first."""
    folder = f"{claim.work}/checkpoints"
    names = sorted(name for name in ledger.files.names(folder) if name.endswith(".json"))
    own = filter(None, (SavedCheckpoint.from_bytes(ledger.files.read(f"{folder}/{name}")) for name in names))
    return worth_keeping([*claim.checkpoints, *own])


def worth_keeping(checkpoints: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """The newest two, and the newest of each label."""
    labelled = {checkpoint.keep: checkpoint for checkpoint in checkpoints if checkpoint.keep}
    return [each for each in checkpoints if each in checkpoints[-NEWEST_KEPT:] or each in labelled.values()]


def to_inherit(ledger: Ledger, hash: str, attempt: int, inputs: dict[str, str]) -> list[SavedCheckpoint]:
    """The whole checkpoints that a successor of `attempt` can resume from, given its `inputs`."""
    claim = ledger.claim(hash, attempt) if attempt else None
    if claim is None or claim.inputs != inputs:
        return []
    ending = ledger.ending(hash, attempt)
    if ending and ending.outcome is Outcome.DONE:
        return []
    return [each for each in saved_by(ledger, claim) if not damage(ledger.files, each.folder, each.files)]


def discard(ledger: Ledger, checkpoint: SavedCheckpoint) -> None:
    ledger.files.remove(f"{checkpoint.folder}.json")
    ledger.files.remove(checkpoint.folder)
