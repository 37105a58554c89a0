"""Describe where a step's result came from: its attempts, its lineage, and why it ran."""

from collections.abc import Mapping
from typing import Any

from executor.explain.reasons import reasons_for
from executor.store.ledger import Ledger
from executor.store.records import FORMAT, Claim
from executor.store.stored_steps import StoredStep, read_steps
from executor.tracking.statuses import summarize
from stepwell_common.text import local_time


def describe(ledger: Ledger, step: StoredStep) -> dict[str, Any]:
    claim, provenance = step.claim, dict(step.claim.provenance)
    libraries = ledger.read_json(provenance.pop("libraries")) or {}
    steps = read_steps(ledger, claim.inputs) | {claim.hash: step}
    record = summarize(ledger, step)
    if (keeper := _kept_attempt(ledger, claim)) and (kept := keeper.kept):
        when = local_time(keeper.started)
        record["kept"] = {"from": kept.hash, "made_by": kept.maker, "when": when, "over": kept.changes}
    return (record | provenance) | {
        "devices": step.ending.devices if step.ending else None,
        "inputs": _inputs(steps, claim),
        "lineage": _lineage(steps, claim.hash),
        "history": [_attempt(ledger, each) for each in ledger.claims_up_to(claim)],
        "format": FORMAT,
        "identity": claim.identity,
        "libraries": libraries,
    }


def why_it_ran(ledger: Ledger, hash: str, name: str) -> dict[str, Any]:
    step = read_steps(ledger, [hash]).get(hash)
    name, state = (step.claim.name, step.state) if step else (name, "planned")
    record = {"name": name, "hash": hash, "state": state}
    if step and (keeper := _kept_attempt(ledger, step.claim)) and (kept := keeper.kept):
        changes = [f"kept from {kept.hash[:12]}, over an edit that was declared harmless:", *kept.changes]
        why = f"{changes[0]} {'; '.join(kept.changes)}"
        return record | {"why": why, "earlier": kept.hash, "changes": changes, "kept": True}
    if step and (kept := step.claim.kept) and kept.hash != hash:
        why = f"it did not run: its inputs came out the same, so it has the work of {kept.hash[:12]}"
        return record | {"why": why, "earlier": kept.hash, "changes": [why], "kept": True}
    # A launch that only resumes a step does not know why it first ran.
    causes = (reason for reason in reasons_for(ledger, hash) if not reason["why"].startswith("attempt "))
    return record | next(causes, {"why": "the store has no record of why"})


def _kept_attempt(ledger: Ledger, claim: Claim) -> Claim | None:
    """This attempt, or the one that it resumed, if its work was kept over an edit."""
    newest_first = reversed(ledger.claims_up_to(claim))
    return next(
        (each for each in newest_first if each.kept and each.kept.changes and each.origin == claim.origin),
        None,
    )


def _attempt(ledger: Ledger, claim: Claim) -> dict[str, Any]:
    ending = ledger.ending(claim.hash, claim.attempt)
    return {
        "attempt": claim.attempt,
        "outcome": str(ending.outcome) if ending else None,
        "region": claim.region,
        "host": claim.holder.get("host"),
        "started": local_time(claim.started),
        "ended": local_time(ending.ended) if ending else None,
        "moved_bytes": ending.moved_bytes if ending else None,
        "resumed_from": claim.checkpoints[-1].step if claim.checkpoints else None,
        "log": ledger.files.url(claim.log),
        **({"kept_from": claim.kept.hash} if claim.kept else {}),
        **({"error": ending.error} if ending and ending.error else {}),
    }


def _lineage(steps: Mapping[str, StoredStep], hash: str) -> list[dict[str, Any]]:
    """The step and each of its ancestors, once, and each before its inputs."""
    order: dict[str, StoredStep] = {}
    stack = [(hash, False)]
    while stack:
        hash, inputs_done = stack.pop()
        if inputs_done:
            order[hash] = steps[hash]
        elif hash not in order and hash in steps:
            stack += [(hash, True), *((other, False) for other in steps[hash].claim.inputs)]
    return [
        {"name": step.claim.name, "function": step.claim.function, "hash": hash, "state": step.state}
        | {"inputs": _inputs(steps, step.claim), "sources": step.claim.provenance.get("sources", {})}
        | ({"kept_from": step.claim.kept.hash} if step.claim.kept else {})
        for hash, step in reversed(order.items())
    ]


def _inputs(steps: Mapping[str, StoredStep], claim: Claim) -> list[dict[str, Any]]:
    return [
        {"name": steps[hash].claim.name if hash in steps else None, "hash": hash, "commit": commit}
        | ({} if hash in steps and steps[hash].claim.id == commit else {"replaced": True})
        for hash, commit in claim.inputs.items()
    ]
