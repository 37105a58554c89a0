"""Removing garbage, in an order that can be cut off anywhere.

No file goes while a record could still lead a launch to it, and the records that say what is garbage are
never removed. So whatever a killed collection leaves is harmless, and the next one finds it.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from executor.errors import StoreError
from executor.gc.folders import Kind
from executor.gc.inventory import Parcel, joined, take_inventory
from executor.gc.liveness import Reach
from executor.store import cache, holds, space
from executor.store.ledger import Ledger

_MOST_ROUNDS = 5


def collect(ledger: Ledger, agreed: Collection[Parcel], reach: Reach | None = None) -> list[Parcel]:
    """Remove those of the `agreed` parcels that are still garbage, and return them."""
    urls = {parcel.url for parcel in agreed}
    for _ in range(_MOST_ROUNDS):
        round = _open_round(ledger)
        doomed = [parcel for parcel in take_inventory(ledger, reach).garbage if parcel.url in urls]
        if _condemn(ledger, round, joined(parcel.lot.retires for parcel in doomed)):
            holds.drop_dead_holds(ledger)
            return [parcel for parcel in doomed if _remove(parcel)]
    raise StoreError("Launches kept starting while gc was looking, so it removed nothing. Run it again.")


def _open_round(ledger: Ledger) -> str | None:
    """None on a full disk."""
    try:
        return holds.open_round(ledger)
    except OSError as error:
        if space.is_full(error):
            return None
        raise StoreError(f"Cannot write to the store {ledger.files.root}: {error.strerror}.") from None


def _condemn(ledger: Ledger, round: str | None, verdict: holds.Verdict | None) -> bool:
    """Retire what `verdict` lists, unless a launch has started since the round was opened."""
    if verdict:
        with space.unless_full():
            if round:
                return holds.close_round(ledger, round, verdict)
        # The disk is full, so no launch can start from now on, and the markers take no room.
        if round and holds.is_decided(ledger, round):
            return False
        holds.carry_out(ledger, verdict)
    if round:
        holds.drop_round(ledger, round)
    return True


def _remove(parcel: Parcel) -> bool:
    lot = parcel.lot
    guard = cache.unless_used(parcel.lock) if lot.kind is Kind.FETCHED else contextlib.nullcontext(True)
    with guard as is_free:
        if is_free:
            try:
                lot.files.each(lot.files.unlink, parcel.sizes)
            except OSError as error:
                raise StoreError(f"Cannot remove {error.filename}: {error.strerror}.") from None
            if lot.kind is Kind.FETCHED:
                cache.forget_sizes(Path(parcel.url))
            if folder := lot.files.local(lot.key):
                for parent, _, _ in os.walk(folder, topdown=False):
                    with contextlib.suppress(OSError):  # It holds something that stays.
                        os.rmdir(parent)
        return is_free
