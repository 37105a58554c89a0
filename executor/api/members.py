"""Report how far each member of a launch has got, and what it has cost."""

import os
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from executor.cost.prices import Cost
from executor.store.drivers import live_drivers
from executor.store.files import local_path
from executor.store.launches import Member, read_launches
from executor.store.ledger import Ledger
from executor.store.stored_steps import StoredStep, read_steps
from executor.tracking.statuses import read_statuses


@dataclass(frozen=True)
class MemberStatus:
    id: str
    name: str
    is_driven: bool  # Its launch is still going on.
    step: str | None  # The function of its step that is running, or that stopped before its end.
    progress: tuple[int, int] | None  # That step's units done, and their total.
    cost: Cost  # Members that share a step share its cost equally.


def member_statuses(source: str, ids: Container[str], others_if_driven: bool = False) -> list[MemberStatus]:
    """List the members with these ids, and perhaps those of live launches. Empty if `source` is no store."""
    path = local_path(source)
    if (path is not None and not os.path.isdir(path)) or not (ledger := Ledger.open(source)).exists():
        return []
    live = {driver.launch for driver in live_drivers(ledger)}
    members: dict[str, Member] = {}
    driven: set[str] = set()
    for launch in read_launches(ledger):
        if launch.name in live:
            live.remove(launch.name)  # Older launches of that name are over.
            driven.update(member.id for member in launch.members)
        for member in launch.members:
            if member.id in ids or (others_if_driven and member.id in driven):
                members.setdefault(member.id, member)
    users = Counter(hash for member in members.values() for hash in member.steps)
    statuses = read_statuses(ledger, users)
    unfinished = {hash for hash, each in statuses.items() if each["state"] != "done"}
    steps = read_steps(ledger, unfinished)

    def status(member: Member) -> MemberStatus:
        own = (steps[hash] for hash in member.steps if hash in unfinished and hash in steps)
        current = min(own, key=lambda step: step.state != "running", default=None)
        step, progress = (current.claim.function, _progress(ledger, current)) if current else (None, None)
        paid = [(statuses[hash]["cost"], users[hash]) for hash in member.steps if hash in statuses]
        cost = Cost(sum(it.known / count for it, count in paid), sum(it.unpriced for it, _ in paid))
        return MemberStatus(member.id, member.name, member.id in driven, step, progress, cost)

    return list(ledger.files.each(status, members.values()))


def _progress(ledger: Ledger, step: StoredStep) -> tuple[int, int] | None:
    if step.ending:
        done, total = step.ending.progress or (0, 0)
    else:
        beat = ledger.read_json(step.claim.heartbeat) or {}
        done, total = beat.get("done") or 0, beat.get("total") or 0
    return (done, total) if total else None
