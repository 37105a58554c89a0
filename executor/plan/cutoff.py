"""Early cutoff: a step whose inputs ran again, and came out the same, takes over its earlier work.

An input's hash says how it was made, so an edit upstream gives every later step a new hash. A step's content
key has the inputs' outputs in place of their hashes, and the store's index leads from it to the hash that was
last attempted with it. The index is only a hint: each candidate is checked against its records.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from executor.errors import StoreError
from executor.identity.graph import ENV, Graph, Node
from executor.plan.state import StepTable
from executor.plan.variants import ReadsChecker
from executor.store import checkpoints
from executor.store.digests import canonical, digest
from executor.store.holds import Hold
from executor.store.ledger import Commit, Ledger
from executor.store.outputs import Output
from executor.store.records import Claim, Ending, new_id
from executor.store.reuse import find_commit, reads_of, result_text, reuse, same_output, work_seconds
from executor.store.stored_steps import StoredStep
from stepwell_common import secrets

_HASH = re.compile(r"[0-9a-f]{64}")


class EarlyCutoff:
    """`earlier` gives a step's nearest earlier version, for work that is older than the index."""

    def __init__(
        self,
        graph: Graph,
        ledger: Ledger,
        steps: StepTable,
        checker: ReadsChecker,
        earlier: Callable[[str], str | None],
    ) -> None:
        self._graph, self._ledger, self._steps, self._checker = graph, ledger, steps, checker
        self._earlier = earlier
        self._contents: dict[str, str] = {}
        self._same: dict[tuple[str, str], bool] = {}

    def index_key(self, hash: str) -> str | None:
        """Where the index lists a step whose inputs are finished. None if no other hash can be like it."""
        node = self._graph.nodes[hash]
        if not (node.inputs or _has_env(node)):
            return None
        contents = {other: self._content(other) for other in node.inputs}
        key = digest_with({**node.identity, ENV: node.env}, contents)
        return f"index/{key[:2]}/{key}"

    def take_over(self, hash: str) -> Ending | None:
        """Give a step whose inputs are finished the result or checkpoints of the same work, if any."""
        step = self._steps[hash]
        if step.head.retired or (key := self.index_key(hash)) is None:
            return None
        inputs = {other: commit.id for other, commit in self._steps.input_commits(hash).items()}
        indexed: str | None = (self._ledger.files.read(key) or b"").decode()
        # Another step of this graph is no earlier version, even if its inputs happen to have come out alike.
        if not indexed or (indexed != hash and indexed in self._graph.nodes and not _has_env(step.node)):
            indexed = self._earlier(hash)
        for other in dict.fromkeys(filter(None, [step.attempts and hash, indexed])):
            if (old := self._find(step.node, str(other), inputs)) is None:
                continue
            hold = Hold(self._ledger)
            try:
                if hold.take(new_id(), "cutoff", [old.claim.hash]) and self._is_intact(
                    step.node, old, inputs
                ):
                    claim = claim_fields(step.node, step.attempts + 1, inputs)
                    return reuse(self._ledger, old, [], **claim)
            except StoreError:  # A store in trouble is for the attempt to report.
                return None
            finally:
                hold.release()
        return None

    def _find(self, node: Node, other: str, inputs: dict[str, str]) -> StoredStep | None:
        """The newest done attempt at `other` that did `node`'s work, or else the newest that saved some."""
        candidates = list(self._same_work(node, other, inputs))
        done = [old for old in candidates if old.state == "done"]
        origins = {old.claim.origin for old in done}
        unfinished = (old for old in candidates if old.claim.origin not in origins and old.state != "running")
        for old in chain(done, (old for old in unfinished if work_seconds(self._ledger, old) is not None)):
            if not self._names_an_old_input(node, old) and not self._checker.changed(
                node, reads_of(self._ledger, old), same_inputs=False
            ):
                return old
        return None

    def _names_an_old_input(self, node: Node, old: StoredStep) -> bool:
        """Whether its result has a path into an input that has been replaced, which `gc` may remove."""
        if "/" not in (result := result_text(old.ending, ()) if old.ending else ""):
            return False
        now = {self._output(hash)[0].ending.folder for hash in node.inputs}
        then = (find_commit(self._ledger, *each) for each in old.claim.inputs.items())
        return any(made and made.folder not in now and made.folder in result for made in then)

    def _same_work(self, node: Node, other: str, inputs: dict[str, str]) -> Iterator[StoredStep]:
        for claim in self._ledger.newest_claims(other, self._ledger.latest_attempt(other)):
            is_our_own = other == node.hash and claim.inputs == inputs  # The plan has dealt with those.
            if not is_our_own and _is_same_call(node, claim):
                pairs = zip(claim.inputs.items(), node.inputs, strict=True)
                if all(self._came_out_the_same(*before, now) for before, now in pairs):
                    yield StoredStep(claim, self._ledger.ending(other, claim.attempt))

    def _is_intact(self, node: Node, old: StoredStep, inputs: dict[str, str]) -> bool:
        """Whether the work still counts and has its files, and is not unfinished beside our own."""
        claim, latest = old.claim, self._steps[node.hash].attempts
        if not self._ledger.is_current(claim.hash, commit := Commit(claim.attempt, claim.id)):
            return False
        if old.state == "done":
            return not Output(self._ledger, claim.hash, commit, claim.name).damage()
        ours = checkpoints.resumable(self._ledger, node.hash, latest, inputs)
        return not (ours and (ours.kept or checkpoints.saved_by(self._ledger, ours)))

    def _came_out_the_same(self, hash: str, id: str, now: str) -> bool:
        output, notes = self._output(now)
        if id != output.commit.id and (id, output.commit.id) not in self._same:
            old = find_commit(self._ledger, hash, id)
            # A step with no output runs for its effect, on a database say, and that cannot be compared.
            has_output = bool(output.ending.files) or output.ending.result not in (None, {})
            self._same[id, output.commit.id] = has_output and same_output(
                self._ledger, old, output.ending, notes
            )
        return self._same.get((id, output.commit.id), True)

    def _content(self, hash: str) -> str:
        """A digest of a finished step's output. One with no digests on record is known by its commit."""
        output, notes = self._output(hash)
        if (id := output.commit.id) not in self._contents:
            made = output.ending
            files = made.digests if made.digests.keys() == made.files.keys() else id
            self._contents[id] = digest([result_text(made, notes), files])
        return self._contents[id]

    def _output(self, hash: str) -> tuple[Output, tuple[str, ...]]:
        step = self._steps[hash]
        assert step.output
        return step.output, step.node.step.function.notes


def claim_fields(node: Node, attempt: int, inputs: dict[str, str]) -> dict[str, Any]:
    """What a claim says of `node` when it takes over another's work."""
    return {
        "hash": node.hash,
        "attempt": attempt,
        "name": node.name,
        "function": node.function,
        "inputs": inputs,
        "identity": secrets.scrub(node.identity),
    }


def _has_env(node: Node) -> bool:
    """Whether its hash depends on which other steps the graph has, and in what order."""
    return bool(node.env) or ENV in node.identity


def _is_same_call(node: Node, claim: Claim) -> bool:
    """Whether `claim`'s hash is what `node`'s would be on `claim`'s inputs. Masked secrets count too."""
    env = claim.identity.get(ENV)
    if len(claim.inputs) != len(node.inputs):
        return False
    if env != node.identity.get(ENV) and claim.provenance.get(ENV, "") != node.env:
        return False
    identity = {key: value for key, value in node.identity.items() if key != ENV}
    identity |= {} if env is None else {ENV: env}
    return digest_with(identity, dict(zip(node.inputs, claim.inputs, strict=True))) == claim.hash


def digest_with(identity: dict[str, Any], inputs: Mapping[str, str]) -> str:
    """The digest of an identity in which the inputs' hashes are replaced."""
    text = _HASH.sub(lambda match: inputs.get(match[0], match[0]), canonical(identity))
    return hashlib.sha256(text.encode()).hexdigest()
