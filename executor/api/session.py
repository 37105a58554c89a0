"""Run a graph in rounds, as a sweep does, and read the metrics that its steps logged."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from executor.cost.quotes import ExpectedFraction
from executor.driver.budget.report import CostReport
from executor.driver.display.graph import draw
from executor.driver.display.summary import plan_table, results, steps_as_json, tally
from executor.driver.inspection import open_session
from executor.driver.reruns.prompt import RerunChoice
from executor.driver.session import Session
from executor.identity.graph import Graph
from executor.plan.planner import Plan
from executor.plan.state import State, StepState
from executor.store.launches import Member
from executor.store.records import Outcome, history_rows
from executor.tracking.runs import RunReader
from executor.worker.jobs import Pause


@dataclass(frozen=True)
class History:
    finished: bool  # Otherwise the attempt paused.
    progress: list[int] | None  # Units done, and their total.
    rows: list[dict[str, Any]]


def histories(session: Session, plan: Plan, hash: str) -> list[History]:
    """What each attempt logged that paused or finished on the current inputs, since the last rerun.

    Oldest first: a program without checkpoints starts again after a pause, and may not repeat itself.
    """
    ledger, node = session.ledger, session.graph.nodes[hash]
    inputs = {other: plan.commits[other].id for other in node.inputs if other in plan.commits}
    latest = plan.heads[hash].attempt if hash in plan.heads and len(inputs) == len(node.inputs) else 0
    found = []
    for attempt in range(latest, plan.replacing.get(hash, 0), -1):
        if ledger.is_retired(hash, attempt):
            break
        claim, ending = ledger.claim(hash, attempt), ledger.ending(hash, attempt)
        if claim and ending and ending.outcome in (Outcome.PAUSED, Outcome.DONE):
            finished = ending.outcome is Outcome.DONE
            if claim.inputs != inputs or (finished and attempt < latest):
                break
            found.append(History(finished, ending.progress, history_rows(ledger.files.read(claim.history))))
    return found[::-1]


def summaries(session: Session, members: Collection[Member]) -> list[dict[str, Any]]:
    """Each member's final metrics and results, under the names that reports use."""
    reader = RunReader(session.ledger, members)
    return [reader.summary(member, reader.history(member)) for member in members]
