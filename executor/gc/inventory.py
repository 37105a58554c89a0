"""List a store's files, and assign each to a classified folder. Only folders that records name are read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from executor.declare.sources import cache_prefix
from executor.gc.folders import Folder, Kind, recorded, top
from executor.gc.liveness import Liveness, Roots
from executor.store import cache
from executor.store.files import Disk, Files
from executor.store.holds import Retirement, live_holds
from executor.store.ledger import Ledger

_LOG = re.compile(
    r"[^/]+/\d+\.work/((log(\.rank\d+)?\.txt|(history|created)\.jsonl)(\.parts/\d+-\d+)?|cancel|"
    r"(heartbeat|manifest)\.json|checkpoints/[^/]+\.(json|damaged))"
)


@dataclass(frozen=True)
class FolderFiles:
    """A folder's files, with their sizes by key."""

    folder: Folder
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def url(self) -> str:
        return self.folder.files.url(self.folder.key)

    @property
    def bytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def lock(self) -> Path:
        """For files in the cache, the folder that their readers lock."""
        return Path(self.folder.files.url(self.folder.key.partition(".")[0]))


@dataclass(frozen=True)
class Inventory:
    contents: list[FolderFiles]
    launches: list[str]  # The names of those that are alive,
    running: list[str]  # and of the steps that are.
    roots: Roots | None
    include: Collection[Kind] = ()

    @property
    def garbage(self) -> list[FolderFiles]:
        return [item for item in self.contents if item.folder.kind.is_garbage]


def take_inventory(ledger: Ledger, roots: Roots | None = None, include: Collection[Kind] = ()) -> Inventory:
    """Classify a store's files. This writes nothing to it."""
    holds = live_holds(ledger)
    liveness = Liveness(ledger, holds, roots, include)
    by_root: dict[tuple[str, str], dict[str, Folder]] = defaultdict(dict)
    for folder in [*liveness.folders(), *_cache_folders(liveness)]:
        folders = by_root[folder.files.root, top(folder.key)]
        if other := folders.get(folder.key):
            first = min(other, folder, key=lambda each: each.kind.rank)
            folder = first._replace(retires=merged([other.retires, folder.retires]))
        folders[folder.key] = folder
    contents = [item for some in ledger.files.each(_sort_files, by_root.values()) for item in some]
    launches, running = [hold.launch for hold in holds], [claim.name for claim in liveness.running]
    return Inventory(list(map(_mark_if_used, contents)), launches, running, roots, include)


def merged(retirements: Iterable[Retirement | None]) -> Retirement | None:
    found = list(filter(None, retirements))
    steps = sorted({step for each in found for step in each.steps})
    return Retirement(steps, sorted({copy for each in found for copy in each.copies})) if found else None


def _sort_files(folders: dict[str, Folder]) -> list[FolderFiles]:
    """Sort the files below one top-level folder. Each belongs to the innermost folder that holds it."""
    first = next(iter(folders.values()))
    files, root = first.files, top(first.key)
    owned: dict[str, dict[str, int]] = {key: {} for key in folders}
    others: dict[Kind, dict[str, int]] = {Kind.LOG: {}, Kind.PARTIAL: {}, Kind.FOREIGN: {}}
    for name, stat in files.stats(root).items():
        key = parent = f"{root}/{name}"
        if _LOG.fullmatch(key):
            others[Kind.LOG][key] = stat.size
            continue
        while (parent := parent.rpartition("/")[0]) and parent not in folders:
            pass
        if parent and folders[parent].owns(key[len(parent) + 1 :], stat):
            owned[parent][key] = stat.size
        elif parent and folders[parent].may_own(key[len(parent) + 1 :], stat):
            others[Kind.PARTIAL][key] = stat.size
        else:
            others[Kind.FOREIGN][key] = stat.size
    return [FolderFiles(folders[key], sizes) for key, sizes in owned.items() if sizes] + [
        FolderFiles(Folder(kind, first.step, files, root), sizes) for kind, sizes in others.items() if sizes
    ]


def _cache_folders(liveness: Liveness) -> Iterator[Folder]:
    """The folders in this machine's cache that this store's records name. Other stores share the cache."""
    scratch, outputs, sources = map(_in_cache, ("scratch", "outputs", "sources"))
    for each in liveness.attempts if scratch or outputs or sources else ():
        claim = each.claim
        for name in scratch.get(claim.id, ()):
            kind = Kind.IN_USE if each.stopped is None else Kind.SCRATCH
            yield Folder(kind, claim.name, _cache("scratch"), name)
        kind = Kind.IN_USE if claim.hash in liveness.busy else Kind.FETCHED
        for name in outputs.get(claim.id, ()):
            if each.commit and name == claim.id:
                yield recorded(kind, each, _cache("outputs"), name, each.commit.files, retires=None)
            elif name != claim.id:
                yield Folder(kind, claim.name, _cache("outputs"), name)
        for pin in claim.provenance.get("sources", {}).values() if sources else ():
            for name in sources.get(cache_prefix(pin), ()):
                yield Folder(kind, claim.name, _cache("sources"), name)


def _cache(kind: str) -> Files:
    return Disk(str(cache.cache_root() / kind))


def _in_cache(kind: str) -> dict[str, list[str]]:
    """The folders of one kind, by the id that they begin with."""
    found = defaultdict(list)
    for name in _cache(kind).names(""):
        found[re.split(r"[-.]", name)[0]].append(name)
    return found


def _mark_if_used(item: FolderFiles) -> FolderFiles:
    if item.folder.kind is Kind.FETCHED:
        with cache.unless_used(item.lock) as is_free:
            if not is_free:
                return FolderFiles(item.folder._replace(kind=Kind.IN_USE), item.sizes)
    return item
