"""Head starts: finds earlier work that a step can build on, since it differs only in `incidental` arguments.

Those arguments stay in the hash, and the step does run. It gets the other call's output or checkpoints as
`ctx.earlier`, and redoes only what they affect. The index is a hint: candidates are checked by their records.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from executor.identity.graph import Graph, Node
from executor.plan.state import StepTable
from executor.plan.variants import ReadsChecker
from executor.store import checkpoints
from executor.store.digests import digest
from executor.store.ledger import Commit, Ledger
from executor.store.outputs import Output
from executor.store.reuse import find_commit, reads_of, same_output
from executor.store.stored_steps import StoredStep
from stepwell_common import secrets

type _Call = tuple[dict[str, Any], Mapping[str, str]]  # An identity, and its inputs' commit ids.
type _Input = tuple[str, str]  # A hash and a commit id.


class HeadStarts:
    """`nearest` gives a step's nearest earlier version, for work that is older than the index."""

    def __init__(
        self,
        graph: Graph,
        ledger: Ledger,
        steps: StepTable,
        checker: ReadsChecker,
        nearest: Callable[[str], str | None],
    ) -> None:
        self._graph, self._ledger, self._steps, self._checker = graph, ledger, steps, checker
        self._nearest = nearest

    def note(self, hash: str) -> None:
        """List a step that is starting, for later calls to find."""
        if paths := _incidental(node := self._graph.nodes[hash]):
            self._ledger.files.mark(f"{_index(self._core(node, paths)[0])}/{hash}")

    def find(self, hash: str, replaced: Collection[str]) -> StoredStep | None:
        """Find the attempt that has come furthest. There is none if the step or an input was forced."""
        node = self._graph.nodes[hash]
        if not (paths := _incidental(node)) or any(each in replaced for each in (hash, *node.inputs)):
            return None
        core, inputs = self._core(node, paths)
        others = {*self._ledger.files.names(_index(core)), self._nearest(hash) or hash} - {hash, *replaced}
        attempts = filter(None, map(self._latest, sorted(others)))
        found = [old for old in attempts if self._matches(old, paths, core, inputs)]
        ranked = sorted(found, key=lambda old: (-self.share(old), old.claim.started))
        usable = (old for old in ranked if self.share(old) and not self._is_damaged(old))
        return next(
            (old for old in usable if not self._checker.changed(node, reads_of(self._ledger, old))), None
        )

    def keeps_curve(self, hash: str, old: StoredStep, metric: str) -> bool:
        """Whether a step differs from `old` in nothing that the curve of `metric` depends on."""
        node = self._graph.nodes[hash]
        declared = node.step.function.curve_inputs
        inputs = declared(node.step.arguments, metric) if declared else ()
        paths = [path for path in _incidental(node) if path not in inputs]
        return self._matches(old, paths, *self._core(node, paths))

    def share(self, old: StoredStep) -> float:
        """The share of the work that an attempt has saved."""
        if old.state == "done":
            return 1
        saved, progress = checkpoints.intact(self._ledger, old.claim), old.ending and old.ending.progress
        total = progress[1] if progress else (self._ledger.read_json(old.claim.heartbeat) or {}).get("total")
        return saved[-1].step / max(total or 0, saved[-1].step + 1) if saved and total else 0

    def _core(self, node: Node, paths: Sequence[str]) -> tuple[Any, list[_Input]]:
        def call(hash: str, _: str = "") -> _Call:
            commits = self._steps.input_commits(hash)
            return secrets.scrub(self._graph.nodes[hash].identity), {
                h: each.id for h, each in commits.items()
            }

        return _without(call(node.hash), paths, call)

    def _latest(self, hash: str) -> StoredStep | None:
        attempt = self._ledger.latest_attempt(hash)
        claim = self._ledger.claim(hash, attempt) if attempt else None
        if claim is None or self._ledger.is_retired(hash, attempt):
            return None
        old = StoredStep(claim, self._ledger.ending(hash, attempt))
        return None if old.state in ("running", "stale") else old

    def _matches(self, old: StoredStep, paths: Sequence[str], core: Any, inputs: list[_Input]) -> bool:
        def call(hash: str, id: str) -> _Call:
            made = find_commit(self._ledger, hash, id)
            claim = made and self._ledger.claim(hash, made.attempt)
            return (claim.identity, claim.inputs) if claim else ({}, {})

        def is_same(then: _Input, now: _Input) -> bool:
            output, notes = self._steps[now[0]].output, self._graph.nodes[now[0]].step.function.notes
            if output is None or then[1] == now[1]:
                return output is not None
            return same_output(self._ledger, find_commit(self._ledger, *then), output.ending, notes)

        old_core, old_inputs = _without((old.claim.identity, old.claim.inputs), paths, call)
        return digest(old_core) == digest(core) and all(map(is_same, old_inputs, inputs))

    def _is_damaged(self, old: StoredStep) -> bool:
        commit = Commit(old.claim.attempt, old.claim.id)
        return old.state == "done" and bool(
            Output(self._ledger, old.claim.hash, commit, old.claim.name).damage()
        )


def _incidental(node: Node) -> Sequence[str]:
    declared = node.step.function.incidental
    return declared(node.step.arguments) if declared else ()


def _index(core: Any) -> str:
    key = digest(core)
    return f"index/{key[:2]}/{key}.calls"


def _without(
    call: _Call, paths: Sequence[str], look_up: Callable[[str, str], _Call]
) -> tuple[Any, list[_Input]]:
    """Take `paths` out of an identity, following them into inputs. Returns the rest, and its other inputs.

    A path names arguments and fields. A last part of `*` empties a dict, and `version` is an input's version.
    """
    inputs: list[_Input] = []

    def members(named: dict[str, Any], paths: list[list[str]], commits: Mapping[str, str]) -> dict[str, Any]:
        return {
            name: visit(named[name], [path[1:] for path in paths if path[:1] == [name]], commits)
            for name in sorted(named)
            if [name] not in paths
        }

    def visit(value: Any, paths: list[list[str]], commits: Mapping[str, str]) -> Any:
        match value:
            case {"step": str(hash)} if paths:
                identity, commits = look_up(hash, commits.get(hash, ""))
                return visit(identity, paths, commits)
            case {"step": str(hash)}:
                inputs.append((hash, commits.get(hash, "")))
                return "input"
            case {"dict": _} if ["*"] in paths:
                return "dict"
            case {"arguments": dict(named)} | {"fields": dict(named)} if paths:
                left_out = {"arguments", "fields", *(["version"] if ["version"] in paths else [])}
                rest = {key: item for key, item in value.items() if key not in left_out}
                return [visit(rest, [], commits), members(named, paths, commits)]
            case dict():
                return members(value, [], commits)
            case list():
                return [visit(item, [], commits) for item in value]
        return value

    return visit(call[0], [path.split(".") for path in paths], call[1]), inputs
