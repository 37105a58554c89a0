"""Each step's state, result and cost, as `stepwell status` shows them.

A finished step's status follows from records that never change, so this machine keeps it by commit. Whether
the commit and its inputs still count is read from the store's listing every time.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from executor.cost.prices import Cost, charges
from executor.store.derived import MANY, Derived
from executor.store.ledger import Commit, Head, Ledger
from executor.store.records import Outcome
from executor.store.stored_steps import StoredStep, closure, read_steps
from stepwell_common.text import duration, local_time

# Its start, its inputs' commits, its summary, and the fields of its cost.
type _Status = tuple[float, dict[str, str], dict[str, Any], tuple[float, int]]


def read_statuses(ledger: Ledger, hashes: Iterable[str] | None = None) -> dict[str, dict[str, Any]]:
    """The summary and `cost` of each of `hashes` (by default, all) that has started, oldest first."""
    heads = ledger.heads(hashes)
    found = _recall(ledger, heads) if len(heads) >= MANY else {}
    unknown = {hash: head for hash, head in heads.items() if hash not in found}
    steps = read_steps(ledger, unknown, heads=unknown)
    found |= remember_statuses(ledger, [step for hash, step in steps.items() if hash in unknown])
    time_of, cost_of = functools.cache(local_time), functools.cache(Cost)  # Both repeat.
    statuses = {}
    for started, _, summary, cost in sorted(found.values(), key=lambda status: status[0]):
        summary["started"], summary["cost"] = time_of(int(started)), cost_of(*cost)
        statuses[summary["hash"]] = summary
    return statuses


def remember_statuses(ledger: Ledger, steps: list[StoredStep]) -> dict[str, _Status]:
    """Work out these steps' statuses, and keep those that are done, if they are many."""

    def status(step: StoredStep) -> _Status:
        claim, cost = step.claim, Cost.of(charges(ledger, step.claim, step.ending))
        return claim.started, claim.inputs, summarize(ledger, step), (cost.known, cost.unpriced)

    statuses = dict(zip((step.claim.hash for step in steps), ledger.files.each(status, steps), strict=True))
    done = {
        _key(claim.hash, Commit(claim.attempt, claim.id)): statuses[claim.hash]
        for claim, ending, stale in steps
        if ending and ending.outcome is Outcome.DONE and not stale
    }
    if len(done) >= MANY:
        _derived(ledger).update(done)
    return statuses


def _recall(ledger: Ledger, heads: Mapping[str, Head]) -> dict[str, _Status]:
    """The statuses that this machine has, of steps that are done on inputs that are done and current."""
    known = _derived(ledger).read()
    commits = {hash: commit for hash, head in heads.items() if (commit := head.commit)}
    found = {hash: status for hash, commit in commits.items() if (status := known.get(_key(hash, commit)))}
    doubtful = [
        hash
        for hash, status in found.items()
        for other, id in status[1].items()
        if other not in found or commits[other].id != id
    ]
    dependents = defaultdict(list)
    for hash, status in found.items() if doubtful else ():
        for other in status[1]:
            dependents[other].append(hash)
    for hash in closure(doubtful, dependents):
        del found[hash]
    return found


def _derived(ledger: Ledger) -> Derived:
    return Derived("statuses", ledger.files.root)


def _key(hash: str, commit: Commit) -> str:
    return f"{hash[:16]}.{commit.attempt}.{commit.id}"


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
        "started": local_time(claim.started),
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
