"""What a result was built on, down to its sources."""

from collections.abc import Mapping
from typing import Any

from executor.store.ledger import Ledger
from executor.store.records import Claim
from executor.store.stored_steps import StoredStep
from stepwell_common.text import printable


def kept_attempt(ledger: Ledger, claim: Claim) -> Claim | None:
    """This attempt, or the one that it resumed, if its work was kept over an edit."""
    attempts = (ledger.claim(claim.hash, attempt) for attempt in range(claim.attempt, 0, -1))
    return next((each for each in attempts if each and each.kept and each.origin == claim.origin), None)


def lineage(entries: Mapping[str, StoredStep], hash: str) -> list[dict[str, Any]]:
    """The step and each of its ancestors, once, and each before its inputs."""
    order: dict[str, None] = {}
    stack = [(hash, False)]
    while stack:
        hash, inputs_done = stack.pop()
        if inputs_done:
            order[hash] = None
        elif hash not in order and hash in entries:
            stack += [(hash, True), *((other, False) for other in entries[hash].claim.inputs)]
    return [_ancestor(entries, entries[hash]) for hash in reversed(order)]


def _ancestor(entries: Mapping[str, StoredStep], entry: StoredStep) -> dict[str, Any]:
    claim = entry.claim
    return {
        "name": claim.name,
        "function": claim.function,
        "hash": claim.hash,
        "state": entry.state,
        "inputs": inputs_of(entries, entry),
        "sources": claim.provenance.get("sources", {}),
    } | ({"kept_from": claim.kept.hash} if claim.kept else {})


def inputs_of(entries: Mapping[str, StoredStep], entry: StoredStep) -> list[dict[str, Any]]:
    return [
        {"name": entries[hash].claim.name if hash in entries else None, "hash": hash, "commit": commit}
        | ({} if hash in entries and entries[hash].claim.id == commit else {"replaced": True})
        for hash, commit in entry.claim.inputs.items()
    ]


def lineage_lines(ancestors: list[dict[str, Any]]) -> dict[str, list[str]]:
    """What each step read, under its name."""

    def title(step: dict[str, Any]) -> str:
        return printable(f"{step['name']} ({step['hash'][:12]})")

    return {
        title(step) + (f", kept from {step['kept_from'][:12]}" if "kept_from" in step else ""): [
            *(
                title(other) + ", which has run again since" * ("replaced" in other)
                for other in step["inputs"]
            ),
            *(f"source {location} ({pin[:12]})" for location, pin in step["sources"].items()),
        ]
        for step in ancestors
    }
