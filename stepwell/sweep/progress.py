"""Joins a store's runs with what only the store knows: who is waiting, how far each has got, and the cost."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from analysis.report.progress import MemberProgress, Progress
from analysis.runs.run import Run
from executor.api import Cost, MemberStatus, member_statuses

# While a launch goes on, a member that is not running may yet continue.
_WHILE_DRIVEN = {"pruned": "paused", "stopped": "waiting"}


def with_progress(
    runs: Sequence[Run],
    stores: Iterable[str],
    ids: Collection[str] | None = None,
    pruned: Collection[str] = (),
) -> tuple[list[Run], Progress]:
    """Describe the members with these `ids`: by default, the runs and whatever is about to start."""
    wanted = {run.id for run in runs} if ids is None else set(ids)
    statuses = {it.id: it for store in stores for it in member_statuses(store, wanted, ids is None)}

    def state(id: str, stored: str) -> str:
        goes_on = id in statuses and statuses[id].is_driven and id not in pruned
        return _WHILE_DRIVEN.get(stored, stored) if goes_on else stored

    runs = [replace(run, state=state(run.id, run.state)) for run in runs]
    started = {run.id: run for run in runs}
    members = [
        _from_store(status, started.get(id) or Run(id, status.name, state(id, "stopped")))
        for id, status in statuses.items()
    ]
    others = [_from_run(run) for run in runs if run.id not in statuses]
    cost = sum((status.cost for status in statuses.values()), Cost(unpriced=len(others)))
    return runs, Progress([*members, *others], str(cost))


def _from_store(status: MemberStatus, run: Run) -> MemberProgress:
    member = replace(_from_run(run), cost=str(status.cost))
    if status.progress:
        done, total = status.progress
        member = replace(member, fraction=done / total, detail=f"{done:,} of {total:,}")
    return replace(member, detail=": ".join(filter(None, [status.step, member.detail])))


def _from_run(run: Run) -> MemberProgress:
    detail = "" if run.last_step is None else f"step {run.last_step:,.0f}"
    return MemberProgress(run.name, run.known_state, 1 if run.finished else None, detail)
