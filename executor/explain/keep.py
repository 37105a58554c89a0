"""`stepwell keep`: reuses a step's earlier work across an edit that the user has declared harmless."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from executor.errors import StoreError
from executor.explain.differences import Difference
from executor.identity.graph import Graph, Node
from executor.plan.cutoff import claim_fields
from executor.plan.planner import Plan
from executor.plan.variants import ReadsChecker
from executor.store import checkpoints
from executor.store.holds import Hold
from executor.store.leases import is_known_dead
from executor.store.ledger import Head, Ledger
from executor.store.records import new_id
from executor.store.reuse import find_commit, reads_of, reuse, same_output, work_seconds
from executor.store.stored_steps import StoredStep, read_steps


@dataclass(frozen=True)
class Reusable:
    """Work that can be kept: a result, or the checkpoints and history of an unfinished step."""

    node: Node
    difference: Difference
    old: StoredStep
    inputs: dict[str, str]  # The commit id of each input.
    attempt: int
    seconds: float


@dataclass
class KeepPlan:
    reusable: dict[str, Reusable] = field(default_factory=dict)  # In topological order.
    refused: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> dict[str, dict[str, Any]]:
        refused: dict[str, dict[str, Any]] = {hash: {"refused": why} for hash, why in self.refused.items()}
        return refused | {
            hash: {
                "kept": "result" if work.old.state == "done" else "checkpoints",
                "seconds": work.seconds,
                "why": work.difference.reason,
                "earlier": work.old.claim.hash,
            }
            for hash, work in self.reusable.items()
        }


class KeepPlanner:
    """Decides what can be kept. It writes nothing."""

    def __init__(
        self,
        graph: Graph,
        ledger: Ledger,
        plan: Plan,
        checker: ReadsChecker,
        differences: Mapping[str, Difference],
    ) -> None:
        self._graph, self._ledger, self._plan, self._differences = graph, ledger, plan, differences
        self._checker = checker
        code_only = {each.earlier.hash for each in differences.values() if each.is_code_only}
        self._entries = read_steps(ledger, code_only) if code_only else {}
        self._commits = {hash: commit.id for hash, commit in plan.commits.items()}
        self._same_output = functools.cache(self._compare_outputs)

    def decide(self, excluded: Mapping[str, str]) -> KeepPlan:
        """Sort changed steps into reusable and refused. `excluded` gives extra refusals, with reasons."""
        decision, entries = KeepPlan(), list(self._entries.values())
        work = self._ledger.files.each(lambda entry: work_seconds(self._ledger, entry), entries)
        seconds = {entry.claim.hash: each for entry, each in zip(entries, work, strict=True)}
        for hash in (hash for hash in self._plan.why if hash in self._differences):
            node, difference = self._graph.nodes[hash], self._differences[hash]
            if not difference.is_code_only:
                others = [change for change in difference.changes if not change.is_code]
                decision.refused[hash] = f"more than code differs: {difference.describe(others)}"
                continue
            old, head = self._entries.get(difference.earlier.hash), self._plan.heads.get(hash, Head())
            if old is None or (spent := seconds[old.claim.hash]) is None or self._is_ahead(node, head, old):
                continue
            if refusal := excluded.get(hash) or self._refusal(node, head, old, difference):
                decision.refused[hash] = refusal
                continue
            inputs = {other: self._commits[other] for other in node.inputs}
            decision.reusable[hash] = Reusable(node, difference, old, inputs, head.attempt + 1, spent)
            if old.state == "done":
                self._commits[hash] = old.claim.id
        return decision

    def _is_ahead(self, node: Node, head: Head, old: StoredStep) -> bool:
        """Whether the new version has already kept the unfinished work, or has its own checkpoint."""
        ours = self._ledger.claim(node.hash, head.attempt) if head.attempt and old.state != "done" else None
        return bool(ours and ((ours.kept and head.ended) or checkpoints.saved_by(self._ledger, ours)))

    def _refusal(self, node: Node, head: Head, old: StoredStep, difference: Difference) -> str | None:
        attempts = range(1, head.attempt + 1)
        if node.hash in self._plan.replacing or any(self._ledger.is_retired(node.hash, n) for n in attempts):
            return "it was forced, or its output is damaged"
        if old.state == "stale":
            return "its earlier version was invalidated, or depends on an input that was"
        if old.state == "running":
            return f"its earlier version is running: wait, or `stepwell cancel {old.claim.hash[:12]}`"
        ours = None if head.ended else self._ledger.claim(node.hash, head.attempt)
        if ours and not ours.kept and not is_known_dead(ours.holder):
            return f"it is running: wait, or `stepwell cancel {node.hash[:12]}`"
        if change := self._checker.changed(node, reads_of(self._ledger, old)):
            return f"more than code differs: {change}"
        unchanged = [(other, other) for other in node.inputs if other in old.claim.inputs]
        for before, now in difference.inputs + unchanged:
            name = self._graph.nodes[now].name
            if now not in self._commits:
                return f"its input {name} has to run"
            id = old.claim.inputs[before]
            if self._commits[now] != id and not self._same_output(before, id, now):
                return f"its input {name} was rerun, and its output may differ"
        return None

    def _compare_outputs(self, before: str, id: str, now: str) -> bool:
        commit, notes = self._plan.commits.get(now), self._graph.nodes[now].step.function.notes
        new = self._ledger.ending(now, commit.attempt) if commit else None
        return same_output(self._ledger, find_commit(self._ledger, before, id), new, notes)


def keep(ledger: Ledger, reusable: Collection[Reusable], hold: Hold) -> set[str]:
    """Commit reusable work, inputs first. Returns the steps lost to another launch, and their dependents."""
    try:
        if not hold.take(new_id(), "keep", [work.old.claim.hash for work in reusable]):
            raise StoreError("`stepwell gc` has just run, so nothing was kept. Run the command again.")
        missed: set[str] = set()

        def commit(work: Reusable) -> bool:
            return missed.isdisjoint(work.inputs) and _commit(ledger, work)

        for layer in _layers(reusable):
            won = ledger.files.each(commit, layer)
            missed.update(work.node.hash for work, has_won in zip(layer, won, strict=True) if not has_won)
        return missed
    finally:
        hold.release()


def _layers(reusable: Collection[Reusable]) -> list[list[Reusable]]:
    depths: dict[str, int] = {}
    layers: dict[int, list[Reusable]] = {}
    for work in reusable:
        depths[work.node.hash] = 1 + max((depths.get(other, 0) for other in work.inputs), default=0)
        layers.setdefault(depths[work.node.hash], []).append(work)
    return list(layers.values())


def _commit(ledger: Ledger, work: Reusable) -> bool:
    claim = claim_fields(work.node, work.attempt, work.inputs)
    return reuse(ledger, work.old, work.difference.details, **claim) is not None
