"""Report steps' status: their state, progress, cost and checkpoints."""

from typing import Any

from executor.store import checkpoints
from executor.store.drivers import live_drivers
from executor.store.launches import Launch, read_launches
from executor.store.ledger import Ledger
from executor.store.stored_steps import StoredStep
from executor.tracking.statuses import read_statuses


def list_steps(ledger: Ledger) -> list[dict[str, Any]]:
    """A step that has started also has its `cost`, which unlike `usd` keeps the part that had a price."""
    steps = read_statuses(ledger)
    drivers = live_drivers(ledger)
    for launch in _current_launches(ledger, {driver.launch for driver in drivers}):
        for hash, (name, function) in launch.steps.items():
            if hash in steps:
                steps[hash]["name"] = name
            else:
                steps[hash] = {"name": name, "function": function, "hash": hash}
                steps[hash] |= {"state": "planned", "attempts": 0}
    waiting = {hash: reason for driver in reversed(drivers) for hash, reason in driver.waiting.items()}
    for hash, step in steps.items():
        step["usd"] = step["cost"].usd if "cost" in step else 0
        if waiting.get(hash) and step["state"] != "running":
            step |= {"state": "waiting", "detail": waiting[hash]}
        elif drivers and step["state"] == "planned":
            step["detail"] = "its inputs are not finished"
    return list(steps.values())


def _current_launches(ledger: Ledger, running: set[str]) -> list[Launch]:
    """The latest launch of each name that is `running`, and the latest of all. Oldest first."""
    found: list[Launch] = []
    for launch in read_launches(ledger):
        found += [launch] if launch.name in running or not found else []
        if not (running := running - {launch.name}):
            break
    return found[::-1]


def list_checkpoints(ledger: Ledger, step: StoredStep) -> dict[str, Any]:
    """The labelled checkpoints of any replaced work, then those of the latest attempt."""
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
