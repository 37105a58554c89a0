"""Finding the stored version that is nearest to each step that has to run.

A step's outline is its identity and its inputs' without their code. An earlier step with the same outline is
the same call before an edit, whatever it was named, and so it is the nearest. Failing that, it is the
one that agrees on most arguments, among those that are no earlier version of another step in the graph.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from executor.explain.candidates import Catalogue
from executor.explain.definitions import Definitions
from executor.explain.differences import Comparer, Difference
from executor.explain.versions import Kind, Version, script_in
from executor.identity.graph import Graph
from executor.store.ledger import Ledger

_MOST_RIVALS = 20
_MOST_FEATURES = 500


class Outline(NamedTuple):
    named: int
    nameless: int  # Without the names of functions and classes too, so that it survives a rename.


class VersionMatcher:
    def __init__(self, graph: Graph, ledger: Ledger, secrets: list[str]) -> None:
        self._graph, self._secrets, self._script = graph, secrets, script_in(sys.orig_argv[1:])
        self._catalogue = Catalogue(ledger, graph, self._secrets)
        self._present: dict[str, Version] = {}
        self._outlines: dict[str, Outline] = {}
        self._compare = Comparer(self._version, graph.nodes, Definitions(graph))

    def last_launched(self, hash: str) -> int:
        """When the latest launch that had this step began, in nanoseconds."""
        return self._catalogue.listed[hash].nanoseconds if hash in self._catalogue.listed else 0

    def nearest(self, hashes: list[str]) -> dict[str, Difference]:
        """For those of `hashes` that have an earlier version. Each must come after its inputs."""
        nodes = [self._graph.nodes[hash] for hash in hashes]
        self._catalogue.read_for(nodes, self._script, self._compare.definitions.lacks_step)
        stored = [hash for hash in self._catalogue.versions if hash not in self._graph.nodes]
        if not stored:
            return {}
        stored.sort(key=self.last_launched, reverse=True)
        found = self._before_an_edit(hashes, stored, list(self._graph.nodes), "named")
        rest = [hash for hash in hashes if hash not in found]
        ours = {self._outline(hash).named for hash in self._graph.nodes.keys() - rest}
        orphans = [hash for hash in stored if self._outline(hash).named not in ours]
        found |= self._before_an_edit(rest, orphans, rest, "nameless")
        taken = {self._outline(difference.earlier.hash).named for difference in found.values()}
        orphans = [hash for hash in orphans if self._outline(hash).named not in taken]
        rest = [hash for hash in rest if hash not in found]
        return self._less_siblings(rest, self._most_alike(rest, orphans, found))

    def _before_an_edit(
        self, hashes: list[str], stored: list[str], rivals: list[str], key: str
    ) -> dict[str, Difference]:
        def grouped(hashes: list[str]) -> dict[int, list[Version]]:
            groups = defaultdict(list)
            for hash in hashes:
                groups[getattr(self._outline(hash), key)].append(self._known(hash))
            return groups

        olds, twins, found = grouped(stored), grouped(rivals), {}
        for hash in hashes:
            outline = getattr(self._outline(hash), key)
            if difference := self._best(self._known(hash), olds[outline], twins[outline]):
                found[hash] = difference
        return found

    def _best(self, new: Version, olds: list[Version], twins: list[Version]) -> Difference | None:
        """The one with the fewest changes, and of those the newest. None where it would be a guess.

        `twins` are the present steps that differ from `new` in code alone, such as in a lambda.
        """
        if len(twins) > _MOST_RIVALS:
            olds = [old for old in olds if old.name == new.name]
        ranked = []
        for old in [old for old in olds if self._compare.are_akin(old, new)][:_MOST_RIVALS]:
            difference = self._compare(old.hash, new.hash)
            if difference.is_code_only and self._fits_best(old, new, twins):
                rank = old.name != new.name and len(twins) > 1, len(difference.changes)
                ranked.append(((*rank, -self.last_launched(old.hash), old.name != new.name), difference))
        ranked.sort(key=lambda pair: pair[0])
        is_a_tie = len(ranked) > 1 and ranked[0][0] == ranked[1][0]
        return ranked[0][1] if ranked and not is_a_tie else None

    def _fits_best(self, old: Version, new: Version, twins: list[Version]) -> bool:
        namesakes = [twin for twin in twins if twin.name == old.name] or twins
        if new not in namesakes or len(namesakes) > _MOST_RIVALS:
            return False
        changes = len(self._compare(old.hash, new.hash).changes)
        others = (self._compare(old.hash, twin.hash) for twin in namesakes if twin is not new)
        return all(len(other.changes) > changes for other in others if other.is_code_only)

    def _most_alike(
        self, hashes: list[str], orphans: list[str], found: dict[str, Difference]
    ) -> dict[str, Difference]:
        index = _Index(self._features(self._known(hash), {}) for hash in orphans) if hashes else None
        for new in map(self._known, hashes):
            assert index
            features = list(self._features(new, found))
            name, function = ("name", new.name), ("function", new.function)
            for required in ([name, function], [name], [function]):
                place = index.best(required, features)
                if place is not None and self._compare.are_akin(self._known(orphans[place]), new):
                    difference = self._compare(orphans[place], new.hash)
                    # One with our outline and no other difference was passed over as possibly another's.
                    was_weighed = self._outline(orphans[place]).nameless == self._outline(new.hash).nameless
                    if not (was_weighed and difference.is_code_only):
                        found[new.hash] = difference
                    break
        return found

    def _less_siblings(self, hashes: list[str], found: dict[str, Difference]) -> dict[str, Difference]:
        """A step that stood on another member's inputs is that member's, as a sweep's winner's export is."""
        heirs = defaultdict(set)
        for hash in self._graph.nodes:
            heirs[self._outline(hash).named].add(hash)
        for hash, difference in found.items():
            heirs[self._outline(difference.earlier.hash).named].add(hash)
        names = Counter(node.name for node in self._graph.nodes.values())
        for new in (self._known(hash) for hash in hashes if hash in found):
            old, inputs = found[new.hash].earlier, set(new.inputs)
            theirs = filter(None, (heirs[self._outline(other).named] for other in old.inputs))
            is_the_namesake = old.name == new.name and names[new.name] == 1
            if not is_the_namesake and any(steps.isdisjoint(inputs) for steps in theirs):
                del found[new.hash]
                heirs[self._outline(old.hash).named].remove(new.hash)
        return found

    def _features(self, version: Version, found: dict[str, Difference]) -> Iterator[Hashable]:
        yield from (("name", version.name), ("function", version.function))
        for _, (path, part) in zip(range(_MOST_FEATURES), version.root.walk(), strict=False):
            if part.kind is Kind.STEP:
                counterpart = found[part.exact].earlier.hash if part.exact in found else part.exact
                yield path, self._outline(counterpart).nameless
            else:
                yield path, part.label
                if part.kind is not Kind.VALUE:
                    yield path, part.exact, *part.code.values()

    def _outline(self, wanted: str) -> Outline:
        stack = [wanted]
        while stack:
            if (top := stack[-1]) in self._outlines:
                stack.pop()
            elif (version := self._version(top)) is None:
                self._outlines[top] = Outline(hash(top), hash(top))
            elif missing := [other for other in version.inputs if other not in self._outlines]:
                stack += missing
            else:
                self._outlines[top] = self._own_outline(version)
        return self._outlines[wanted]

    def _own_outline(self, version: Version) -> Outline:
        named: set[Hashable] = set()
        nameless: set[Hashable] = set()
        for path, part in version.root.walk():
            if part.kind is Kind.STEP:
                named.add((path, self._outlines[part.exact].named))
                nameless.add((path, self._outlines[part.exact].nameless))
            else:
                named.add(item := (path, part.exact if part.kind is Kind.SOURCE else part.label))
                nameless.add(path if part.kind in (Kind.FUNCTION, Kind.RECORD) else item)
        return Outline(hash(frozenset(named)), hash(frozenset(nameless)))

    def _version(self, hash: str) -> Version | None:
        if hash in self._graph.nodes and hash not in self._present:
            self._present[hash] = Version.of_node(self._graph.nodes[hash], self._script, self._secrets)
        return self._present.get(hash) or self._catalogue.versions.get(hash)

    def _known(self, hash: str) -> Version:
        return self._version(hash) or self._catalogue.versions[hash]


class _Index:
    """Finds the item that shares most features with another. A set of items is a number, with a bit each."""

    def __init__(self, items: Iterable[Iterable[Hashable]]) -> None:
        self._having: dict[Hashable, int] = defaultdict(int)
        for place, features in enumerate(items):
            for feature in features:
                self._having[feature] |= 1 << place

    def best(self, required: Iterable[Hashable], features: Iterable[Hashable]) -> int | None:
        """The place of the first of the best."""
        leaders = -1
        for feature in required:
            leaders &= self._having.get(feature, 0)
        if not leaders:
            return None
        digits: list[int] = []  # Every item's score in binary, lowest digit first.
        for feature in features:
            carry = self._having.get(feature, 0) & leaders
            for power, digit in enumerate(digits):
                digits[power], carry = digit ^ carry, digit & carry
            digits += [carry] if carry else []
        for digit in reversed(digits):
            leaders = leaders & digit or leaders
        return (leaders & -leaders).bit_length() - 1
