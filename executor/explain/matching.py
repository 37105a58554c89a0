"""Matches each step that must run to its nearest stored version.

A step's call key covers its identity and its inputs', without code. A stored step with the same key is the
same call before an edit, whatever its name. Failing that, the match is the step that shares the most
arguments, among those not matched to another step in the graph.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import NamedTuple

from executor.explain.candidates import Candidates
from executor.explain.definitions import Definitions
from executor.explain.differences import Comparer, Difference
from executor.explain.versions import Kind, Term, Version, script_in
from executor.identity.graph import Graph
from executor.store.ledger import Ledger

_MAX_CANDIDATES = 20
_MAX_FEATURES = 500


class CallKey(NamedTuple):
    named: int
    nameless: int  # Also ignores function and class names, so that it survives a rename.


class VersionMatcher:
    def __init__(self, graph: Graph, ledger: Ledger) -> None:
        self._graph, self._script = graph, script_in(sys.orig_argv[1:])
        self._candidates = Candidates(ledger, graph)
        self._present: dict[str, Version] = {}
        self._keys: dict[str, CallKey] = {}
        self._compare = Comparer(self._version, graph.nodes, Definitions(graph))

    def last_launched(self, hash: str) -> int:
        """When the latest launch that included this step began, in nanoseconds."""
        return self._candidates.launched[hash].nanoseconds if hash in self._candidates.launched else 0

    def nearest(self, hashes: list[str]) -> dict[str, Difference]:
        """Compare each of `hashes`, in topological order, with its earlier version, if it has one."""
        nodes = [self._graph.nodes[hash] for hash in hashes]
        self._candidates.read_for(nodes, self._script, self._compare.definitions.lacks_step)
        stored = [hash for hash in self._candidates.versions if hash not in self._graph.nodes]
        if not stored:
            return {}
        stored.sort(key=self.last_launched, reverse=True)
        found = self._match_code_edits(hashes, stored, list(self._graph.nodes), "named")
        rest = [hash for hash in hashes if hash not in found]
        ours = {self._key(hash).named for hash in self._graph.nodes.keys() - rest}
        unmatched = [hash for hash in stored if self._key(hash).named not in ours]
        found |= self._match_code_edits(rest, unmatched, rest, "nameless")
        taken = {self._key(difference.earlier.hash).named for difference in found.values()}
        unmatched = [hash for hash in unmatched if self._key(hash).named not in taken]
        rest = [hash for hash in rest if hash not in found]
        return self._drop_siblings(rest, self._match_by_similarity(rest, unmatched, found))

    def _match_code_edits(
        self, hashes: list[str], stored: list[str], present: list[str], field: str
    ) -> dict[str, Difference]:
        def grouped(hashes: list[str]) -> dict[int, list[Version]]:
            groups = defaultdict(list)
            for hash in hashes:
                groups[getattr(self._key(hash), field)].append(self._known(hash))
            return groups

        candidates, variants, found = grouped(stored), grouped(present), {}
        for hash in hashes:
            call_key = getattr(self._key(hash), field)
            if difference := self._best(self._known(hash), candidates[call_key], variants[call_key]):
                found[hash] = difference
        return found

    def _best(self, new: Version, candidates: list[Version], variants: list[Version]) -> Difference | None:
        """Pick the candidate with the fewest changes, then the newest. None if that is ambiguous.

        `variants` are the current steps that differ from `new` only in code, such as in a lambda.
        """
        if len(variants) > _MAX_CANDIDATES:
            candidates = [old for old in candidates if old.name == new.name]
        ranked = []
        for old in [old for old in candidates if self._compare.are_same_step(old, new)][:_MAX_CANDIDATES]:
            difference = self._compare(old.hash, new.hash)
            if difference.is_code_only and self._is_closest(old, new, variants):
                rank = old.name != new.name and len(variants) > 1, len(difference.changes)
                ranked.append(((*rank, -self.last_launched(old.hash), old.name != new.name), difference))
        ranked.sort(key=lambda pair: pair[0])
        is_a_tie = len(ranked) > 1 and ranked[0][0] == ranked[1][0]
        return ranked[0][1] if ranked and not is_a_tie else None

    def _is_closest(self, old: Version, new: Version, variants: list[Version]) -> bool:
        same_name = [variant for variant in variants if variant.name == old.name] or variants
        if new not in same_name or len(same_name) > _MAX_CANDIDATES:
            return False
        changes = len(self._compare(old.hash, new.hash).changes)
        others = (self._compare(old.hash, variant.hash) for variant in same_name if variant is not new)
        return all(len(other.changes) > changes for other in others if other.is_code_only)

    def _match_by_similarity(
        self, hashes: list[str], unmatched: list[str], found: dict[str, Difference]
    ) -> dict[str, Difference]:
        index = _FeatureIndex(self._features(self._known(hash), {}) for hash in unmatched) if hashes else None
        for new in map(self._known, hashes):
            assert index
            features = list(self._features(new, found))
            name, function = ("name", new.name), ("function", new.function)
            changed = {path: term.exact for path, term in new.root.walk() if _is_in(term, found)}
            lineage = [(path, self._key(found[hash].earlier.hash).nameless) for path, hash in changed.items()]
            # A name that is only the function's is shared by unrelated runs, so it does not come first.
            by_name: list[list[Hashable]] = [[name, function], [name]] if new.name != new.function else []
            tiers: list[list[Hashable]] = [*by_name, [function, *lineage], [function], [name]]
            for required in tiers:
                position = index.best(required, features)
                old = None if position is None else self._known(unmatched[position])
                if old and self._compare.are_same_step(old, new):
                    difference = self._compare(old.hash, new.hash)
                    # A code-only match with our key was already rejected as ambiguous.
                    was_rejected = self._key(old.hash).nameless == self._key(new.hash).nameless
                    causes = {change for hash in changed.values() for change in found[hash].changes}
                    # Its inputs are explained by a closer run than the one that this step belonged to.
                    is_far = bool(changed) and not by_name and len(difference.inherited) > len(causes)
                    if not (is_far or (was_rejected and difference.is_code_only)):
                        found[new.hash] = difference
                    break
        return found

    def _drop_siblings(self, hashes: list[str], found: dict[str, Difference]) -> dict[str, Difference]:
        """Drop matches built on another sweep member's inputs, such as an earlier winner's export."""
        successors = defaultdict(set)
        for hash in self._graph.nodes:
            successors[self._key(hash).named].add(hash)
        for hash, difference in found.items():
            successors[self._key(difference.earlier.hash).named].add(hash)
        names = Counter(node.name for node in self._graph.nodes.values())
        for new in (self._known(hash) for hash in hashes if hash in found):
            old, inputs = found[new.hash].earlier, set(new.inputs)
            theirs = filter(None, (successors[self._key(other).named] for other in old.inputs))
            is_same_name = old.name == new.name and names[new.name] == 1
            if not is_same_name and any(steps.isdisjoint(inputs) for steps in theirs):
                del found[new.hash]
                successors[self._key(old.hash).named].remove(new.hash)
        return found

    def _features(self, version: Version, found: dict[str, Difference]) -> Iterator[Hashable]:
        yield from (("name", version.name), ("function", version.function))
        for _, (path, term) in zip(range(_MAX_FEATURES), version.root.walk(), strict=False):
            if term.kind is Kind.STEP:
                counterpart = found[term.exact].earlier.hash if term.exact in found else term.exact
                yield path, self._key(counterpart).nameless
            else:
                yield path, term.label
                if term.kind is not Kind.VALUE:
                    yield path, term.exact, *term.code.values()

    def _key(self, wanted: str) -> CallKey:
        stack = [wanted]
        while stack:
            if (top := stack[-1]) in self._keys:
                stack.pop()
            elif (version := self._version(top)) is None:
                self._keys[top] = CallKey(hash(top), hash(top))
            elif missing := [other for other in version.inputs if other not in self._keys]:
                stack += missing
            else:
                self._keys[top] = self._compute_key(version)
        return self._keys[wanted]

    def _compute_key(self, version: Version) -> CallKey:
        named: set[Hashable] = set()
        nameless: set[Hashable] = set()
        for path, term in version.root.walk():
            if term.kind is Kind.STEP:
                named.add((path, self._keys[term.exact].named))
                nameless.add((path, self._keys[term.exact].nameless))
            else:
                named.add(item := (path, term.exact if term.kind is Kind.SOURCE else term.label))
                nameless.add(path if term.kind in (Kind.FUNCTION, Kind.RECORD) else item)
        return CallKey(hash(frozenset(named)), hash(frozenset(nameless)))

    def _version(self, hash: str) -> Version | None:
        if hash in self._graph.nodes and hash not in self._present:
            self._present[hash] = Version.of_node(self._graph.nodes[hash], self._script)
        return self._present.get(hash) or self._candidates.versions.get(hash)

    def _known(self, hash: str) -> Version:
        return self._version(hash) or self._candidates.versions[hash]


def _is_in(term: Term, steps: Container[str]) -> bool:
    return term.kind is Kind.STEP and term.exact in steps


class _FeatureIndex:
    """Finds the item that shares the most features with a query. Sets of items are bitmasks."""

    def __init__(self, items: Iterable[Iterable[Hashable]]) -> None:
        self._having: dict[Hashable, int] = defaultdict(int)
        for position, features in enumerate(items):
            for feature in features:
                self._having[feature] |= 1 << position

    def best(self, required: Iterable[Hashable], features: Iterable[Hashable]) -> int | None:
        """The position of the first best match that has all the `required` features."""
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
