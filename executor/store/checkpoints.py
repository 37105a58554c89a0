"""Record, list and prune a step's checkpoints, across its attempts.

A checkpoint exists once its record does. A new attempt pins, in its claim, the checkpoints that its
predecessor had at that moment, so whatever a late holder writes afterwards is never seen.
"""

from collections.abc import Callable, Iterator
from typing import Any

from executor.store import copies
from executor.store.appended import read_history
from executor.store.files import damage
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome, SavedCheckpoint

NEWEST_RETAINED = 2

type ReadsTest = Callable[[str | None], bool]  # Whether the undeclared reads with this id still hold.


def saved_by(ledger: Ledger, claim: Claim) -> list[SavedCheckpoint]:
    """The checkpoints that an attempt inherited or made and still has, oldest first."""
    return retained(recorded(ledger, claim))


def recorded(ledger: Ledger, claim: Claim) -> list[SavedCheckpoint]:
    """Every checkpoint of an attempt that has a record, including those that are no longer retained."""
    folder = f"{claim.work}/checkpoints"
    keys = [f"{folder}/{name}" for name in ledger.files.names(folder) if name.endswith(".json")]
    own = [SavedCheckpoint.from_bytes(ledger.files.read(key)) for key in sorted(keys)]
    return [*claim.checkpoints, *filter(None, own)]


def retained(checkpoints: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """The checkpoints to retain: the newest two, and the newest of each label."""
    kept = [*checkpoints[-NEWEST_RETAINED:], *labelled(checkpoints)]
    return [each for each in checkpoints if each in kept]


def labelled(checkpoints: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    return list({each.keep: each for each in checkpoints if each.keep}.values())


def resumable(
    ledger: Ledger, hash: str, latest: int, inputs: dict[str, str], is_unchanged: ReadsTest = lambda _: True
) -> Claim | None:
    """The unfinished attempt, up to `latest`, whose work a successor with these `inputs` would resume."""
    origins = set()
    for claim in ledger.newest_claims(hash, latest):
        is_last_of_its_work = claim.origin not in origins
        origins.add(claim.origin)
        if is_last_of_its_work and claim.inputs == inputs:
            ending, saved = ledger.ending(hash, claim.attempt), saved_by(ledger, claim)
            is_usable = is_unchanged(saved[0].reads) if saved else claim.attempt == latest
            if is_usable and not (ending and ending.outcome is Outcome.DONE):
                return claim
    return None


def intact(ledger: Ledger, claim: Claim, is_unchanged: ReadsTest = lambda _: True) -> list[SavedCheckpoint]:
    """The checkpoints that a successor can take over. It resumes from the last."""
    found = []
    for each in saved_by(ledger, claim):
        if not is_unchanged(each.reads):
            break
        if not damage_to(ledger, each):
            found.append(each)
        elif each.keep:
            break  # It belongs in the output, and only a resume from before it makes it again.
    return found


def damage_to(ledger: Ledger, checkpoint: SavedCheckpoint) -> str | None:
    if checkpoint.digests and (found := ledger.files.read(f"{checkpoint.folder}.damaged")):
        return found.decode(errors="replace")
    return damage(ledger.home(checkpoint.store), checkpoint.folder, checkpoint.files)


def mark_damaged(ledger: Ledger, checkpoint: SavedCheckpoint, problem: str) -> None:
    """Record damage that only reading a file shows, so that the next attempt resumes from before it."""
    ledger.files.write(f"{checkpoint.folder}.damaged", problem.encode(errors="replace"))


def history_at(ledger: Ledger, checkpoint: SavedCheckpoint) -> Iterator[dict[str, Any]]:
    """The rows that had been logged when a checkpoint was made."""
    return read_history(ledger.files, checkpoint.history, checkpoint.history_bytes)


def record(ledger: Ledger, claim: Claim, saved: SavedCheckpoint, spent: list[SavedCheckpoint]) -> bool:
    """Record `saved` and delete `spent`. Returns whether the claim is still held."""
    ledger.files.create(f"{saved.folder}.json", saved.to_bytes(), durable=True)
    # A successor may have pinned the older ones, unless the lease outlasted the making of this one.
    if ledger.has_ended(claim):
        return False
    for checkpoint in spent:
        ledger.files.remove(f"{checkpoint.folder}.json")
        ledger.home(checkpoint.store).remove(checkpoint.folder)
        is_elsewhere = claim.store != checkpoint.store
        if claim.store and is_elsewhere and (copy := copies.existing(claim.store, checkpoint.id)):
            ledger.home(claim.store).remove(copy.folder)
    return True
