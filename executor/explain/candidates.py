"""Loads the stored steps that may be earlier versions of the steps to explain.

Launches are read newest first, and claims up to a limit that grows with the steps to explain, so the
size of the store hardly matters.
"""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from pathlib import PurePath
from typing import NamedTuple

from executor.explain.versions import Version
from executor.identity.graph import Graph, Node
from executor.plan.cutoff import digest_with
from executor.store.cache import cache_folder
from executor.store.files import Disk
from executor.store.launches import Launch
from executor.store.ledger import Ledger

_MAX_STEPS_SCANNED = 300_000
_BATCH_SIZE = 64
_SPARE_READS = 400
_LAUNCHES_PREDICTED = 4
_CODE = ("code", "version", "edits")


class LastLaunch(NamedTuple):
    """The latest launch that included a step, and the step's name in it."""

    name: str
    function: str
    launch: str
    nanoseconds: int


class Candidates:
    def __init__(self, ledger: Ledger, graph: Graph) -> None:
        self._ledger, self._graph = ledger, graph
        self.launched: dict[str, LastLaunch] = {}  # Newest first.
        self.versions: dict[str, Version] = {}
        self._fetched: set[str] = set()
        seen = 0
        for nanoseconds, launch in _launches(ledger):
            for hash, (name, function) in launch.steps.items():
                if hash not in self.launched:
                    self.launched[hash] = LastLaunch(name, function, launch.name, nanoseconds)
            if (seen := seen + len(launch.steps)) > _MAX_STEPS_SCANNED:
                break

    def read_for(self, nodes: list[Node], script: str | None, is_gone: Callable[[str], bool]) -> None:
        """Read the likeliest earlier versions of `nodes`: the newest few for each, then twice as many."""
        queues = list(self._queues(nodes, script, is_gone))
        limit, depth = len(self._fetched) + _SPARE_READS + 2 * len(nodes), 1
        while queues and len(self._fetched) < limit:
            wanted = (
                hash for queue, weight in queues for hash in queue[depth // 2 * weight : depth * weight]
            )
            unread = [hash for hash in dict.fromkeys(wanted) if hash not in self._fetched]
            self._read(unread[: limit - len(self._fetched)])
            queues = [(queue, weight) for queue, weight in queues if not self._fetched.issuperset(queue)]
            depth *= 2
        if queues:
            self._read(hash for hash in self._predicted(nodes) if hash in self.launched)

    def _queues(
        self, nodes: list[Node], script: str | None, is_gone: Callable[[str], bool]
    ) -> Iterator[tuple[list[str], int]]:
        """Yield lists of candidates, each with the number of steps that draw on it."""
        by_name, by_function = defaultdict(list), defaultdict(list)
        names, functions = Counter(node.name for node in nodes), Counter(node.function for node in nodes)
        for hash, last in self.launched.items():
            if hash not in self._graph.nodes:
                by_function[last.function].append(hash)
                if last.name in names:
                    by_name[last.name].append(hash)
        yield from ((by_name[name], weight) for name, weight in names.items())
        yield from ((by_function[function], weight) for function, weight in functions.items())
        if never_launched := sum(
            weight for function, weight in functions.items() if not by_function[function]
        ):
            ours = PurePath(script or "").stem
            gone = [hash for function, hashes in by_function.items() if is_gone(function) for hash in hashes]
            gone.sort(key=lambda hash: (self.launched[hash].launch != ours, -self.launched[hash].nanoseconds))
            yield gone, never_launched

    def _read(self, hashes: Iterable[str]) -> None:
        """Read these steps and their transitive inputs. Every attempt at a hash has the same identity."""
        known, ledger = self._graph.nodes, self._ledger
        while unread := [h for h in dict.fromkeys(hashes) if h not in self._fetched and h not in known]:
            self._fetched.update(unread)
            claims = list(filter(None, ledger.files.each(lambda hash: ledger.claim(hash, 1), unread)))
            versions = (Version.of_claim(claim) for claim in claims)
            self.versions |= {version.hash: version for version in versions if version.is_readable}
            hashes = [other for claim in claims for other in claim.inputs]

    def _predicted(self, nodes: list[Node]) -> Iterator[str]:
        """Recompute the hashes of `nodes` under recent launches' code, to find one among thousands."""
        code_by_launch: dict[int, dict[str, dict[str, object]]] = defaultdict(dict)
        for old in (old for hash, old in self.versions.items() if hash in self.launched):
            code = {key: old.identity[key] for key in _CODE if key in old.identity}
            code_by_launch[self.launched[old.hash].nanoseconds][old.function] = code
        order = self._graph.upstream(node.hash for node in nodes)
        for launch in sorted(code_by_launch, reverse=True)[:_LAUNCHES_PREDICTED]:
            was: dict[str, str] = {}
            for node in (self._graph.nodes[hash] for hash in order):
                identity = node.identity
                if code := code_by_launch[launch].get(node.function, {}):
                    identity = {key: value for key, value in identity.items() if key not in _CODE} | code
                was[node.hash] = digest_with(identity, was)
            yield from was.values()


def _launches(ledger: Ledger) -> Iterator[tuple[int, Launch]]:
    """Yield launches, newest first. Their records are immutable, so those in a bucket are cached locally."""

    def read(name: str) -> bytes | None:
        if ledger.files.local(""):
            return ledger.files.read(f"launches/{name}")
        with contextlib.suppress(OSError):
            cache = Disk(str(cache_folder("launches")))
            if not (data := cache.read(name)) and (data := ledger.files.read(f"launches/{name}")):
                cache.write(name, data)
            return data
        return ledger.files.read(f"launches/{name}")

    names = [name for name in ledger.files.names("launches") if re.fullmatch(r"\d+-\w+\.json", name)]
    for batch in batched(sorted(names, reverse=True), _BATCH_SIZE):
        for name, data in zip(batch, ledger.files.each(read, batch), strict=True):
            if launch := Launch.from_bytes(data):
                yield int(name.partition("-")[0]), launch
