"""What is finished already, what has to run, and why."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from executor.errors import UsageError
from executor.identity.graph import Graph, Node
from executor.plan.variants import ReadsChecker
from executor.store.holds import collected
from executor.store.ledger import Commit, Head, Ledger
from executor.store.names import aliases, match_steps
from executor.store.outputs import Output, intact_commits
from executor.store.records import Outcome
from stepwell_common.text import suggest

NEW = "new"
_MAX_SINKS_CHECKED = 256  # On a bucket, each check may be two requests.


@dataclass
class Plan:
    """Every step is in `commits` or in `why`."""

    heads: dict[str, Head]
    commits: dict[str, Commit] = field(default_factory=dict)
    why: dict[str, str] = field(default_factory=dict)
    replacing: dict[str, int] = field(default_factory=dict)  # Attempts up to this one do not count.
    damaged: set[str] = field(default_factory=set)


def make_plan(
    graph: Graph,
    targets: Sequence[str],
    ledger: Ledger,
    replacing: dict[str, int],
    checker: ReadsChecker,
    check_files: bool = True,
) -> Plan:
    """Plan `targets` and their inputs. `replacing` says which attempts the user has forced out.

    Files are checked only where they will be used, so a deleted intermediate costs nothing until then.
    """
    checker.refresh()
    order = graph.upstream(targets)
    heads = ledger.heads(order)
    replacing = replacing | {hash: head.attempt for hash, head in heads.items() if head.retired}
    checked_targets = _checked_targets(graph, targets, ledger) if check_files else []
    damaged: dict[str, str] = {}
    checked: set[str] = set()
    while True:
        plan = Plan(heads, replacing=replacing | {hash: heads[hash].attempt for hash in damaged})
        for hash in order:
            _decide(plan, graph, graph.nodes[hash], ledger, checker, damaged.get(hash))
        read = {other for hash in plan.why for other in graph.nodes[hash].inputs}
        if not (checked or ledger.files.local("")):  # A worker will need the very records of what it reads.
            finals = (hash for hash in set(checked_targets) - read if hash in plan.commits)
            ends = {hash: plan.commits[hash] for hash in finals if not plan.heads[hash].lacks_records}
            checked_targets = list(set(checked_targets) - intact_commits(ledger, ends))
        used = read.union(checked_targets)
        unchecked = [hash for hash in used - checked if hash in plan.commits] if check_files else []
        outputs = [Output(ledger, hash, plan.commits[hash], graph.nodes[hash].name) for hash in unchecked]
        problems = dict(zip(unchecked, ledger.files.each(Output.damage, outputs), strict=True))
        if not any(problems.values()):
            break
        checked.update(unchecked)
        damaged |= {hash: problem for hash, problem in problems.items() if problem}
    plan.damaged = set(damaged)
    if any(head.retired for head in heads.values()):
        gone = (hash for hash, attempt in collected(ledger) if heads.get(hash, Head()).attempt == attempt)
        plan.why |= dict.fromkeys(gone, "`stepwell gc` removed what it had made")
    return plan


def _checked_targets(graph: Graph, targets: Sequence[str], ledger: Ledger) -> Sequence[str]:
    """The targets whose files are checked even if no step reads them."""
    if ledger.files.local(""):
        return targets
    ends = graph.sinks(targets)
    return ends if len(ends) <= _MAX_SINKS_CHECKED else []


def _decide(
    plan: Plan, graph: Graph, node: Node, ledger: Ledger, checker: ReadsChecker, damage: str | None
) -> None:
    head = plan.heads.get(node.hash) or Head()
    waiting_for = [other for other in node.inputs if other not in plan.commits]
    inputs = {other: plan.commits[other].id for other in node.inputs if other in plan.commits}
    chosen = None if waiting_for else checker.choose(node, head, inputs, plan.replacing.get(node.hash, 0))
    if damage:
        plan.why[node.hash] = f"its output is damaged: {damage}"
    elif head.attempt <= plan.replacing.get(node.hash, -1):
        plan.why[node.hash] = "forced"
    elif isinstance(chosen, Commit):
        plan.commits[node.hash] = chosen
    elif chosen and head.is_done:
        plan.why[node.hash] = chosen
    elif not head.attempt:
        plan.why[node.hash] = NEW
    elif head.is_done:
        names = ", ".join(graph.nodes[other].name for other in waiting_for[:3])
        plan.why[node.hash] = f"its input {names} runs again" if names else "one of its inputs was replaced"
    else:
        ending = ledger.ending(node.hash, head.attempt) if head.ended else None
        plan.why[node.hash] = (
            f"attempt {head.attempt} {_OUTCOME_TEXT[ending.outcome] if ending else 'has not ended'}"
        )


_OUTCOME_TEXT = {outcome: f"was {outcome}" for outcome in Outcome} | {
    Outcome.FAILED: "failed",
    Outcome.OUT_OF_MEMORY: "ran out of memory",
}


def matching(graph: Graph, patterns: Iterable[str], flag: str = "--force ") -> set[str]:
    """The steps that `patterns` name: by name, function, glob or the start of a hash."""
    names = {hash: aliases(node.name, node.function) for hash, node in graph.nodes.items()}
    for step, hash in graph.hashes.items():
        names[hash].add(step.name)
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := match_steps(pattern, names)):
            raise UsageError(
                f"{flag}{pattern} matches no step. {suggest(pattern, set().union(*names.values()))}"
            )
        found.update(matches)
    return found
