"""The files that are really there, sorted into lots. Only folders that the records name are looked into."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from executor.declare.sources import cache_prefix
from executor.gc.folders import Kind, Lot, recorded, top
from executor.gc.liveness import Needs, Reach
from executor.store import cache
from executor.store.files import Disk, Files
from executor.store.holds import Verdict, live_holds
from executor.store.ledger import Ledger

_LOG = re.compile(
    r"[^/]+/\d+\.work/(log(\.rank\d+)?\.txt|history\.jsonl|heartbeat\.json|cancel|checkpoints/[^/]+\.json)"
)


@dataclass(frozen=True)
class Parcel:
    """A lot's files, with their sizes by key."""

    lot: Lot
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def url(self) -> str:
        return self.lot.files.url(self.lot.key)

    @property
    def bytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def lock(self) -> Path:
        """For a parcel in the cache, the folder that its users lock."""
        return Path(self.lot.files.url(self.lot.key.partition(".")[0]))


@dataclass(frozen=True)
class Inventory:
    parcels: list[Parcel]
    launches: list[str]  # The names of those that are alive,
    running: list[str]  # and of the steps that are.

    @property
    def garbage(self) -> list[Parcel]:
        return [parcel for parcel in self.parcels if parcel.lot.kind.is_garbage]


def take_inventory(ledger: Ledger, reach: Reach | None = None) -> Inventory:
    """Writes nothing to the store."""
    holds = live_holds(ledger)
    needs = Needs(ledger, holds, reach)
    folders: dict[tuple[str, str], dict[str, Lot]] = defaultdict(dict)
    for lot in [*needs.lots(), *_cache_lots(needs)]:
        lots = folders[lot.files.root, top(lot.key)]
        lots[lot.key] = _settled(lots[lot.key], lot) if lot.key in lots else lot
    parcels = [parcel for some in ledger.files.each(_parcels, folders.values()) for parcel in some]
    return Inventory(
        list(map(_unless_used, parcels)),
        [hold.launch for hold in holds],
        [each.name for each in needs.running],
    )


def joined(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    found = list(filter(None, verdicts))
    steps = sorted({step for verdict in found for step in verdict.steps})
    return Verdict(steps, sorted({copy for verdict in found for copy in verdict.copies})) if found else None


def _settled(one: Lot, other: Lot) -> Lot:
    first = min(one, other, key=lambda lot: lot.kind.rank)
    return dataclasses.replace(first, retires=joined([one.retires, other.retires]))


def _parcels(lots: dict[str, Lot]) -> list[Parcel]:
    """Sort the files below one top-level folder. Each belongs to the innermost lot that holds it."""
    any_lot = next(iter(lots.values()))
    files, folder = any_lot.files, top(any_lot.key)
    parcels = {key: Parcel(lot) for key, lot in lots.items()}
    logs, foreign = (Parcel(Lot(kind, any_lot.step, files, folder)) for kind in (Kind.LOG, Kind.FOREIGN))
    for name, stat in files.stats(folder).items():
        key = f"{folder}/{name}"
        lot = next((lots[it] for it in map(str, PurePosixPath(key).parents) if it in lots), None)
        if _LOG.fullmatch(key):
            logs.sizes[key] = stat.size
        elif lot and lot.wrote(key.removeprefix(f"{lot.key}/"), stat):
            parcels[lot.key].sizes[key] = stat.size
        else:
            foreign.sizes[key] = stat.size
    return [parcel for parcel in (*parcels.values(), logs, foreign) if parcel.sizes]


def _cache_lots(needs: Needs) -> Iterator[Lot]:
    """Other stores share the cache, so only what this one's records name is taken up."""
    scratch, outputs, sources = map(_in_cache, ("scratch", "outputs", "sources"))
    for each in needs.attempts:
        claim = each.claim
        for name in scratch.get(claim.id, ()):
            kind = Kind.IN_USE if each.stopped is None else Kind.SCRATCH
            yield Lot(kind, claim.name, _cache("scratch"), name)
        kind = Kind.IN_USE if claim.hash in needs.busy else Kind.FETCHED
        for name in outputs.get(claim.id, ()):
            if each.commit and name == claim.id:
                yield recorded(kind, each, _cache("outputs"), name, each.commit.files)
            elif name != claim.id:
                yield Lot(kind, claim.name, _cache("outputs"), name)
        for pin in claim.provenance.get("sources", {}).values() if sources else ():
            yield from (
                Lot(kind, claim.name, _cache("sources"), n) for n in sources.get(cache_prefix(pin), ())
            )


def _cache(kind: str) -> Files:
    return Disk(str(cache.cache_root() / kind))


def _in_cache(kind: str) -> dict[str, list[str]]:
    """The folders of one kind, by the id that they begin with."""
    found = defaultdict(list)
    for name in _cache(kind).names(""):
        found[re.split(r"[-.]", name)[0]].append(name)
    return found


def _unless_used(parcel: Parcel) -> Parcel:
    if parcel.lot.kind is Kind.FETCHED:
        with cache.unless_used(parcel.lock) as is_free:
            if not is_free:
                return Parcel(dataclasses.replace(parcel.lot, kind=Kind.IN_USE), parcel.sizes)
    return parcel
