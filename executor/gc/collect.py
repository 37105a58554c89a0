"""Delete garbage, in an order that is safe to interrupt anywhere.

No file is deleted while a record could lead a launch to it, and the records that say what is garbage are
never removed. So whatever a killed collection leaves is harmless, and the next one finds it.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from executor.errors import StoreError
from executor.gc.folders import Kind
from executor.gc.inventory import FolderFiles, merged, take_inventory
from executor.gc.liveness import Roots
from executor.store import cache, fetched, holds, space
from executor.store.derived import forget_derived
from executor.store.ledger import Ledger

_MAX_ROUNDS = 5


def collect(
    ledger: Ledger,
    agreed: Collection[FolderFiles],
    roots: Roots | None = None,
    include: Collection[Kind] = (),
) -> list[FolderFiles]:
    """Delete the `agreed` folders' files if they are still garbage, and return those that were deleted."""
    urls = {item.url for item in agreed}
    for _ in range(_MAX_ROUNDS):
        round = _open_round(ledger)
        garbage = [item for item in take_inventory(ledger, roots, include).garbage if item.url in urls]
        if _retire(ledger, round, merged(item.folder.retires for item in garbage)):
            holds.drop_dead_holds(ledger)
            forget_derived(ledger.files.root)
            return [item for item in garbage if _remove(item)]
    raise StoreError("Launches kept starting while gc was looking, so it removed nothing. Run it again.")


def _open_round(ledger: Ledger) -> str | None:
    """Open a round of collection. Returns None on a full disk."""
    try:
        return holds.open_round(ledger)
    except OSError as error:
        if space.is_full(error):
            return None
        raise StoreError(f"Cannot write to the store {ledger.files.root}: {error.strerror}.") from None


def _retire(ledger: Ledger, round: str | None, retirement: holds.Retirement | None) -> bool:
    """Retire what `retirement` lists, unless a launch has started since the round was opened."""
    if retirement:
        with space.unless_full():
            if round:
                return holds.close_round(ledger, round, retirement)
        # The disk is full, so no launch can start from now on, and the markers take no room.
        if round and holds.is_decided(ledger, round):
            return False
        holds.apply_retirement(ledger, retirement)
    if round:
        holds.drop_round(ledger, round)
    return True


def _remove(item: FolderFiles) -> bool:
    folder = item.folder
    guard = cache.unless_used(item.lock) if folder.kind is Kind.FETCHED else contextlib.nullcontext(True)
    with guard as is_free:
        if is_free:
            try:
                folder.files.each(folder.files.unlink, item.sizes)
            except OSError as error:
                raise StoreError(f"Cannot remove {error.filename}: {error.strerror}.") from None
            if folder.kind is Kind.FETCHED:
                fetched.forget(Path(item.url))
            if path := folder.files.local(folder.key):
                for parent, _, _ in os.walk(path, topdown=False):
                    with contextlib.suppress(OSError):  # It holds something that stays.
                        os.rmdir(parent)
        return is_free
