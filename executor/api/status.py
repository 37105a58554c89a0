"""Report steps' status: their state, progress, cost and checkpoints."""

import functools
import time
from typing import Any

from executor.cost.prices import Cost, charges
from executor.store import checkpoints
from executor.store.drivers import live_drivers
from executor.store.launches import Launch, read_launches
from executor.store.ledger import Ledger
from executor.store.stored_steps import StoredStep, read_steps
from stepwell_common.text import duration, local_time

_local_time = functools.lru_cache(maxsize=1)(local_time)  # Many steps start in one second.


def list_steps(ledger: Ledger) -> list[dict[str, Any]]:
    """A step that has started also has its `cost`, which unlike `usd` keeps the part that had a price."""
    started = sorted(read_steps(ledger, abridged=True).values(), key=lambda step: step.claim.started)

    def describe(step: StoredStep) -> dict[str, Any]:
        return summarize(ledger, step) | {"cost": Cost.of(charges(ledger, step.claim, step.ending))}

    steps = {step["hash"]: step for step in ledger.files.each(describe, started)}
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


def summarize(ledger: Ledger, step: StoredStep) -> dict[str, Any]:
    claim, state = step.claim, step.state
    done = step.ending if state == "done" else None
    beat = {} if step.ending else ledger.read_json(claim.heartbeat) or {}
    summary = {
        "name": claim.name,
        "function": claim.function,
        "hash": claim.hash,
        "state": state,
        "path": ledger.home(done.store).url(done.folder) if done else None,
        "result": done.result if done else None,
        "region": claim.region,
        "attempts": claim.attempt,
        "started": _local_time(int(claim.started)),
        "detail": _detail(step, state, beat),
    }
    return (
        summary | {key: beat.get(key) for key in ("loss", "seconds_left")} if state == "running" else summary
    )


def _detail(step: StoredStep, state: str, beat: dict[str, Any]) -> str:
    claim, ending = step.claim, step.ending
    if state == "stale":
        return "it or an input was replaced, or removed by gc"
    if ending and ending.error:
        return ending.error.splitlines()[-1][:100]
    if ending and state == "done":
        took = duration(max(0, ending.ended - claim.started))
        return (
            f"kept from {claim.kept.hash[:12]}"
            if claim.kept and claim.kept.hash != claim.hash
            else f"took {took}"
        )
    if ending:
        return "at {} of {}".format(*ending.progress) if ending.progress else ""
    silence = time.time() - beat.get("time", claim.started)
    left = beat.get("seconds_left") if state == "running" and silence <= claim.lease_seconds else None
    parts = [
        beat.get("phase"),
        beat.get("total") and f"{beat['done']}/{beat['total']}",
        beat.get("loss") is not None and f"loss {beat['loss']:.4g}",
        left is not None and f"{duration(left)} left",
        silence > claim.lease_seconds and f"silent for {duration(silence)}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str) and part)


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
