"""Opens the earlier work that a job has as its head start."""

from executor.declare.context import Checkpoint, EarlierWork
from executor.store import checkpoints
from executor.store.appended import read_history
from executor.store.artifacts import Artifact
from executor.store.ledger import Commit, Ledger
from executor.store.outputs import Output
from executor.store.records import Claim
from executor.store.reuse import find_commit
from executor.store.stored_steps import StoredStep
from executor.worker.inputs import Input
from executor.worker.workspace import Workspace


def open_earlier(
    ledger: Ledger, workspace: Workspace, old: StoredStep, watched: str | None
) -> EarlierWork | None:
    claim, inputs = old.claim, _inputs(ledger, workspace, old.claim)
    if old.state == "done":
        output = Input(ledger, claim.hash, Commit(claim.attempt, claim.id), claim.name, workspace.copier)
        return EarlierWork(output, [], list(read_history(ledger.files, claim.history)), inputs, watched)
    if not (saved := checkpoints.intact(ledger, claim)):
        return None
    last = saved[-1]
    needed = [each for each in saved if each is last or each in checkpoints.labelled(saved)]
    fetched = [(each.keep, Checkpoint(each.step, workspace.fetch_checkpoint(each))) for each in needed]
    history = list(checkpoints.history_at(ledger, last))
    return EarlierWork(None, fetched, history, inputs, watched)


def _inputs(ledger: Ledger, workspace: Workspace, claim: Claim) -> dict[str, Artifact]:
    found: dict[str, Artifact] = {}
    for name, argument in claim.identity["arguments"].items():
        hash = argument.get("step") if isinstance(argument, dict) else None
        if hash and (made := find_commit(ledger, hash, claim.inputs[hash])):
            output = Output(ledger, hash, Commit(made.attempt, made.id), name, workspace.copier)
            found |= {} if output.damage() else {name: output}
    return found
