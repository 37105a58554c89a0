"""Choosing among the results at one hash, by what each read without declaring it."""

import contextlib
from collections.abc import Container, Mapping, Sequence

from executor.errors import StoreError
from executor.identity.graph import Node
from executor.reads.records import changed_since, missed_by
from executor.store.ledger import Commit, Head, Ledger
from executor.store.reuse import reuse
from executor.store.stored_steps import StoredStep


class ReadsChecker:
    """Checks recorded reads against this machine. It remembers its answers until `refresh`."""

    def __init__(self, ledger: Ledger, untracked: Sequence[str] = ()) -> None:
        # The ids of this launch's own attempts. Rechecking one could rerun it for ever.
        self.trusted: set[str] = set()
        self.uploads: Mapping[str, Container[str]] = {}  # The paths that each region gets, unless it has all.
        self._ledger, self._untracked = ledger, untracked
        self._answers: dict[tuple[object, ...], str | None] = {}

    def refresh(self) -> None:
        self._answers.clear()

    def changed(self, node: Node, reads: str | None, id: str = "", same_inputs: bool = True) -> str | None:
        """What has changed among the `reads` of the attempt `id`, in words, if anything has."""
        if reads is None or id in self.trusted:
            return None
        env = node.step.how.variables
        key = (reads, same_inputs, *env.items(), *(source.location for source in node.sources))
        if key not in self._answers:
            self._answers[key] = changed_since(
                self._ledger, reads, env, node.sources, self._untracked, same_inputs
            )
        return self._answers[key]

    def left_out(self, reads: str | None, region: str | None) -> str | None:
        """An error, if an attempt with these `reads` wanted a file that `region` does not get."""
        sent = self.uploads.get(region or "")
        if not (reads and sent and (name := missed_by(self._ledger, reads, sent, self._untracked))):
            return None
        return (
            f"It looked for {name}, and {region} does not get all of that: ignored and hidden files, "
            "secrets, sources, empty folders and links to folders are not uploaded. Pass it as a Source, or "
            "have git track it. If it cannot affect the result, add it to `untracked` in stepwell.toml."
        )

    def choose(self, node: Node, head: Head, inputs: dict[str, str], above: int) -> Commit | str | None:
        """The newest commit after attempt `above` that can be served, or else what rules out the newest."""
        reason = None
        for variant in (each for each in head.built_on(inputs) if each.commit.attempt > above):
            if (change := self.changed(node, variant.reads, variant.commit.id)) is None:
                return variant.commit
            reason = reason or change
        return reason


def promote(ledger: Ledger, heads: Mapping[str, Head], commits: Mapping[str, Commit]) -> bool:
    """Make each commit its hash's latest attempt, which commands and reports show. Returns if any was not."""

    def repeat(hash: str) -> None:
        # This is only for show, so a store that cannot be written still serves what it has.
        with contextlib.suppress(OSError, StoreError):
            if claim := ledger.claim(hash, commits[hash].attempt):
                old = StoredStep(claim, ledger.ending(hash, claim.attempt))
                reuse(ledger, old, [], attempt=heads[hash].attempt + 1)

    behind = [h for h, commit in commits.items() if commit.attempt < heads[h].attempt and heads[h].ended]
    ledger.files.each(repeat, behind)
    return bool(behind)
