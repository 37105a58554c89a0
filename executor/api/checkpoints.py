"""List a step's checkpoints: the labelled ones of any replaced work, then those of its latest attempt."""

from typing import Any

from executor.store import checkpoints
from executor.store.ledger import Ledger
from executor.store.stored_steps import StoredStep


def list_checkpoints(ledger: Ledger, step: StoredStep) -> dict[str, Any]:
    latest, claims = step.claim, ledger.claims_up_to(step.claim)
    regions = {claim.store: claim.region for claim in claims}
    replaced = {claim.origin: claim for claim in claims if claim.origin != latest.origin}.values()
    earlier = [it for claim in replaced for it in checkpoints.labelled(checkpoints.saved_by(ledger, claim))]
    resumes = not step.stale and checkpoints.resumable(ledger, latest.hash, latest.attempt, latest.inputs)
    resume_from = checkpoints.intact(ledger, latest)[-1:] if resumes else []
    found = [
        {
            "step": saved.step,
            "label": saved.keep,
            "bytes": sum(saved.files.values()),
            "region": regions.get(saved.store),
            "path": ledger.home(saved.store).url(saved.folder),
            "resume": saved in resume_from,
            "current": not step.stale and saved not in earlier,
            "damage": checkpoints.damage_to(ledger, saved),
        }
        for saved in [*earlier, *checkpoints.saved_by(ledger, latest)]
    ]
    # A missing checkpoint matters only while something would resume from it.
    found = [each for each in found if not each["damage"] or (resumes and each["current"])]
    return {"name": latest.name, "hash": latest.hash, "state": step.state, "checkpoints": found}
