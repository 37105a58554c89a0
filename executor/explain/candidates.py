"""The steps that earlier launches named, and the claims of those few that are worth reading.

Launches are read newest first, and claims within a budget that grows with the steps to explain, so the
size of the store hardly matters.
"""

import contextlib
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from pathlib import PurePath
from typing import NamedTuple

from executor.explain.versions import Version
from executor.identity.graph import Graph, Node
from executor.store.cache import cache_folder
from executor.store.digests import canonical
from executor.store.files import Disk
from executor.store.launches import Launch
from executor.store.ledger import Ledger

MOST_LISTED = 300_000
_LAUNCHES_AT_ONCE = 64
_SPARE_READS = 400
_LAUNCHES_PREDICTED = 4
_HASH = re.compile(r"[0-9a-f]{64}")
_CODE = ("code", "version")


class Listing(NamedTuple):
    """The latest launch that had a step, and what it called the step."""

    name: str
    function: str
    launch: str
    nanoseconds: int


class Catalogue:
    def __init__(self, ledger: Ledger, graph: Graph, secrets: list[str]) -> None:
        self._ledger, self._graph, self._secrets = ledger, graph, secrets
        self.listed: dict[str, Listing] = {}  # Newest first.
        self.versions: dict[str, Version] = {}
        self._asked: set[str] = set()
        seen = 0
        for nanoseconds, launch in _launches(ledger):
            for hash, (name, function) in launch.steps.items():
                if hash not in self.listed:
                    self.listed[hash] = Listing(name, function, launch.name, nanoseconds)
            if (seen := seen + len(launch.steps)) > MOST_LISTED:
                break

    def read_for(self, nodes: list[Node], script: str | None, is_gone: Callable[[str], bool]) -> None:
        """Read the likeliest earlier versions of `nodes`: the newest few for each, then twice as many."""
        queues = list(self._queues(nodes, script, is_gone))
        limit, depth = len(self._asked) + _SPARE_READS + 2 * len(nodes), 1
        while queues and len(self._asked) < limit:
            wanted = (hash for queue, share in queues for hash in queue[depth // 2 * share : depth * share])
            unread = [hash for hash in dict.fromkeys(wanted) if hash not in self._asked]
            self._read(unread[: limit - len(self._asked)])
            queues = [(queue, share) for queue, share in queues if not self._asked.issuperset(queue)]
            depth *= 2
        if queues:
            self._read(hash for hash in self._predicted(nodes) if hash in self.listed)

    def _queues(
        self, nodes: list[Node], script: str | None, is_gone: Callable[[str], bool]
    ) -> Iterator[tuple[list[str], int]]:
        """Lists of candidates, each with the number of steps that look to it."""
        by_name, by_function = defaultdict(list), defaultdict(list)
        names, functions = Counter(node.name for node in nodes), Counter(node.function for node in nodes)
        for hash, listing in self.listed.items():
            if hash not in self._graph.nodes:
                by_function[listing.function].append(hash)
                if listing.name in names:
                    by_name[listing.name].append(hash)
        yield from ((by_name[name], share) for name, share in names.items())
        yield from ((by_function[function], share) for function, share in functions.items())
        if unheard_of := sum(share for function, share in functions.items() if not by_function[function]):
            ours = PurePath(script or "").stem
            gone = [hash for function, hashes in by_function.items() if is_gone(function) for hash in hashes]
            gone.sort(key=lambda hash: (self.listed[hash].launch != ours, -self.listed[hash].nanoseconds))
            yield gone, unheard_of

    def _read(self, hashes: Iterable[str]) -> None:
        """These, and all that they were built on. Every attempt at a hash has the same identity."""
        while unread := [
            h for h in dict.fromkeys(hashes) if h not in self._asked and h not in self._graph.nodes
        ]:
            self._asked.update(unread)
            claims = list(
                filter(None, self._ledger.files.each(lambda hash: self._ledger.claim(hash, 1), unread))
            )
            versions = (Version.of_claim(claim, self._secrets) for claim in claims)
            self.versions |= {version.hash: version for version in versions if version.is_legible}
            hashes = [other for claim in claims for other in claim.inputs]

    def _predicted(self, nodes: list[Node]) -> Iterator[str]:
        """The hashes that `nodes` had under the code of recent launches: a way to one among thousands."""
        editions: dict[int, dict[str, dict[str, object]]] = defaultdict(dict)
        for old in (old for hash, old in self.versions.items() if hash in self.listed):
            code = {key: old.identity[key] for key in _CODE if key in old.identity}
            editions[self.listed[old.hash].nanoseconds][old.function] = code
        order = self._graph.upstream(node.hash for node in nodes)
        for launch in sorted(editions, reverse=True)[:_LAUNCHES_PREDICTED]:
            was: dict[str, str] = {}
            for node in (self._graph.nodes[hash] for hash in order):
                identity = node.identity
                if code := editions[launch].get(node.function, {}):
                    identity = {key: value for key, value in identity.items() if key not in _CODE} | code
                was[node.hash] = _digest_with(canonical(identity), was)
            yield from was.values()


def _digest_with(identity: str, was: dict[str, str]) -> str:
    return hashlib.sha256(_HASH.sub(lambda hash: was.get(hash[0], hash[0]), identity).encode()).hexdigest()


def _launches(ledger: Ledger) -> Iterator[tuple[int, Launch]]:
    """Newest first. A launch's record never changes, so one from a bucket is fetched only once."""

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
    for batch in batched(sorted(names, reverse=True), _LAUNCHES_AT_ONCE):
        for name, data in zip(batch, ledger.files.each(read, batch), strict=True):
            if launch := Launch.from_bytes(data):
                yield int(name.partition("-")[0]), launch
