"""Run a graph in rounds, as a sweep does, and read the metrics that its steps logged."""

from collections.abc import Collection, Iterable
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
from executor.store.appended import read_history
from executor.store.derived import Derived
from executor.store.launches import Member
from executor.store.ledger import Head
from executor.store.records import Outcome
from executor.store.stored_steps import read_steps
from executor.tracking.runs import MemberRun, run_reader
from executor.worker.jobs import Pause

_NO_ATTEMPT = Head()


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
    found: list[History] = []
    for claim in ledger.newest_claims(hash, latest):
        if claim.attempt <= plan.replacing.get(hash, 0):
            break
        ending, finished = ledger.ending(hash, claim.attempt), hash in plan.commits and not found
        if not ending or claim.inputs != inputs or session.checker.changed(node, ending.reads, claim.id):
            continue
        if ending.outcome is (Outcome.DONE if finished else Outcome.PAUSED):
            found.append(History(finished, ending.progress, list(read_history(ledger.files, claim.history))))
    return found[::-1]


def heads_of(session: Session, members: Iterable[Member]) -> list[Head]:
    """The latest attempt at each step of these members, even one that this launch does not need."""
    steps, hashes = session.steps, dict.fromkeys(hash for member in members for hash in member.steps)
    others = session.ledger.heads(hash for hash in hashes if hash not in steps)
    return [steps[hash].head if hash in steps else others.get(hash, _NO_ATTEMPT) for hash in hashes]


def summaries(session: Session, members: Collection[Member]) -> list[dict[str, Any]]:
    """Each finished member's final metrics and results, under the names that reports use."""
    ledger, attempts = session.ledger, session.steps.used_attempts()
    outputs = ([session.steps[hash].output for hash in member.steps] for member in members)
    # A later attempt may repeat a commit under another name, which its metrics' names may hold.
    keys = [
        " ".join(f"{it.hash[:8]}.{it.commit.attempt}.{it.commit.id}" for it in each if it) for each in outputs
    ]
    cache = Derived("summaries", ledger.files.root)
    known = cache.read()
    unread = {key: member for key, member in zip(keys, members, strict=True) if key not in known}
    hashes = {hash for member in unread.values() for hash in member.steps}
    runs = list(map(run_reader(ledger, read_steps(ledger, hashes, attempts)), unread.values()))
    read = dict(zip(unread, ledger.files.each(MemberRun.summary, runs), strict=True))
    # One that was forced out a moment ago has lost its results, but its commits may yet be repeated.
    cache.update({key: read[key] for key, run in zip(unread, runs, strict=True) if run.state == "finished"})
    return [read[key] if key in read else known[key] for key in keys]
