"""Classify each folder that the records name as live or garbage.

Several attempts may name one folder, as when a result was kept over an edit. Each classifies it, and the
kind that comes first in `Kind` wins. So a folder is garbage only if no attempt at all has a use for it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from executor.gc.attempts import Attempt, read_attempts
from executor.gc.folders import Folder, Kind, journal, leftovers, recorded, top
from executor.gc.projects import used_by_others
from executor.gc.sources import source_urls, sourced_folders
from executor.gc.versions import Unfinished, earlier_versions
from executor.store import checkpoints
from executor.store.copies import copy_ledger
from executor.store.digests import digest
from executor.store.holds import HoldRecord, Retirement, collected
from executor.store.ledger import Ledger
from executor.store.outputs import damage_to
from executor.store.records import Ending
from executor.store.stored_steps import closure


@dataclass(frozen=True)
class Roots:
    """The roots of a collection: the hashes of some experiments' steps, and the URLs of their sources."""

    steps: Collection[str]
    sources: Collection[str] = ()
    unfinished: Collection[Unfinished] = ()
    folders: Collection[str] = ()  # Where the project's experiments are.


class Liveness:
    """Works out which attempts and copies are still needed. With no `roots`, every step is a root.

    The optional kinds in `include` become garbage.
    """

    def __init__(
        self, ledger: Ledger, holds: list[HoldRecord], roots: Roots | None, include: Collection[Kind] = ()
    ) -> None:
        self.attempts = read_attempts(ledger, abridged=roots is None)
        self.running = [each.claim for each in self.attempts if each.stopped is None]
        self._is_idle = not (holds or self.running)
        self._ledger, self._include, self._collected = ledger, include, collected(ledger)
        self._by_hash = defaultdict(list)
        for each in self.attempts:
            self._by_hash[each.claim.hash].append(each)
        claims = [each.claim for each in self.attempts]
        inputs = {claim.hash: claim.inputs for claim in claims}
        held = [hash for hold in holds for hash in hold.steps]
        self.busy = {*held, *(hash for claim in self.running for hash in (claim.hash, *claim.inputs))}
        wanted = closure([*self.busy, *(roots.steps if roots else inputs)], inputs)
        self._spared: dict[str, Kind] = {}
        if roots and Kind.EARLIER not in include:
            earlier = earlier_versions(claims, roots.unfinished)
            self._spared |= dict.fromkeys(closure(earlier, inputs), Kind.EARLIER)
        if roots and Kind.OTHERS not in include:
            theirs = used_by_others(ledger, claims, roots.folders)
            self._spared |= dict.fromkeys(closure(theirs, inputs), Kind.OTHERS)
        self._stores = sorted({each.claim.store for each in self.attempts if each.claim.store})

        # An experiment may take a folder in the store as a source, and cannot even be planned without it.
        readers = (
            each.claim
            for each in self.attempts
            if each.claim.hash in wanted or each.claim.hash in self._spared
        )
        urls = {url for claim in readers for url in source_urls(claim)}
        urls.update(*(hold.sources for hold in holds), roots.sources if roots else ())
        folders = {top(each.claim.folder) for each in self.attempts}
        sourced = sourced_folders(urls, [ledger.files.root, *self._stores], folders)
        self._sourced = {each.claim.hash for each in self.attempts if top(each.claim.folder) in sourced}
        self.busy |= self._sourced
        self._wanted = wanted | closure(self._sourced, inputs)

    def folders(self) -> Iterator[Folder]:
        lasts = {(each.claim.hash, each.claim.origin): each for each in self.attempts}
        for each in self.attempts:
            yield from self._own_folders(each)
            if each.checkpoints:
                yield from self._checkpoint_folders(each, lasts[each.claim.hash, each.claim.origin] is each)
        for store in self._stores:
            yield from self._copy_folders(store)

    def _own_folders(self, attempt: Attempt) -> Iterator[Folder]:
        claim, home = attempt.claim, self._ledger.home(attempt.claim.store)
        if attempt.stopped is None or claim.hash in self._sourced:
            for files in (home, self._ledger.files):
                yield from (Folder(Kind.IN_USE, claim.name, files, key) for key in (claim.folder, claim.work))
            return
        if made := attempt.commit:
            files = self._ledger.home(made.store)
            kind = self._output_kind(attempt)
            yield recorded(kind, attempt, files, made.folder, made.files, _retirement(attempt))
        if not claim.kept:  # Otherwise the folders are another attempt's.
            created = (
                (lambda key: True) if Kind.PARTIAL in self._include else journal(attempt, self._ledger.files)
            )
            yield from leftovers(attempt, home, created)
            if claim.store:
                yield from leftovers(attempt, self._ledger.files, created, is_home=False)

    def _output_kind(self, attempt: Attempt) -> Kind:
        hash = attempt.claim.hash
        if attempt.is_current:
            return self._if_wanted(hash, Kind.OUTPUT)
        if hash in self.busy:
            return Kind.IN_USE
        is_due = attempt.is_replaced or attempt.key in self._collected or Kind.UNREPLACED in self._include
        if is_due and (attempt.is_retired or not self._rests_on_live_work(attempt)):
            return Kind.SUPERSEDED
        return self._if_wanted(hash, Kind.UNREPLACED)

    def _rests_on_live_work(self, attempt: Attempt) -> bool:
        """Whether an earlier attempt at its hash is of use. To retire this one would retire that too."""
        earlier = (each for each in self._by_hash[attempt.claim.hash] if each.key < attempt.key)
        return any(it.is_current if it.commit else it.is_resumable and it.checkpoints for it in earlier)

    def _if_wanted(self, hash: str, kind: Kind) -> Kind:
        return kind if hash in self._wanted else self._spared.get(hash, Kind.UNREACHED)

    def _stays(self, attempt: Attempt) -> bool:
        return not self._if_wanted(attempt.claim.hash, Kind.OUTPUT).is_garbage

    def _checkpoint_folders(self, attempt: Attempt, is_last_resume: bool) -> Iterator[Folder]:
        claim, kind, retires = attempt.claim, Kind.SPENT, None
        if attempt.stopped is None or claim.hash in self._sourced:
            kind = Kind.IN_USE
        elif attempt.is_resumable:
            kind, retires = self._if_wanted(claim.hash, Kind.RESUMABLE), _retirement(attempt)
        labelled = checkpoints.labelled(attempt.checkpoints) if is_last_resume else []
        for saved in attempt.checkpoints:
            its = Kind.LABELLED if saved in labelled and kind.is_garbage else kind
            yield recorded(its, attempt, self._ledger.home(saved.store), saved.folder, saved.files, retires)

    def _copy_folders(self, store: str) -> Iterator[Folder]:
        ledger, uses = copy_ledger(store), self._uses_of_copies()
        wanted = (each for each in self.attempts if each.commit and not self._output_kind(each).is_garbage)
        originals = {digest(each.claim.id): each.commit for each in wanted}
        for copy in read_attempts(ledger):
            claim = copy.claim
            if copy.stopped is None:
                yield Folder(Kind.IN_USE, claim.name, ledger.files, claim.folder)
                continue
            if made := copy.commit:
                # One that no record accounts for is of a source, which anything that runs may be reading.
                kind = uses.get(claim.hash, Kind.COPY if self._is_idle else Kind.IN_USE)
                if kind is Kind.COPY and copy.is_current and self._is_lost(originals.get(claim.hash)):
                    kind = Kind.OUTPUT  # It is all that is left of it.
                retires = Retirement(copies=[(store, claim.hash, claim.attempt)]) if copy.is_current else None
                yield recorded(kind, copy, ledger.files, made.folder, made.files, retires)
            yield from leftovers(copy, ledger.files, created=lambda key: True)

    def _uses_of_copies(self) -> dict[str, Kind]:
        """What a copy of each output and checkpoint would be for, by the hash that it is recorded under."""
        uses: list[tuple[str, Kind]] = []
        for each in self.attempts:
            resumes = each.is_resumable and self._stays(each)
            kind = Kind.IN_USE if each.stopped is None else Kind.RESUMABLE if resumes else Kind.COPY
            uses += [(saved.id, kind) for saved in each.checkpoints]
            uses.append((each.claim.id, Kind.IN_USE if each.claim.hash in self.busy else Kind.COPY))
        return {digest(id): kind for id, kind in sorted(uses, key=lambda use: -use[1].rank)}

    def _is_lost(self, made: Ending | None) -> bool:
        return bool(made and damage_to(self._ledger, made))


def _retirement(attempt: Attempt) -> Retirement | None:
    return None if attempt.is_retired else Retirement(steps=[attempt.key])
