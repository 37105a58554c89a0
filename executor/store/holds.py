"""Holds, which stop `stepwell gc` from deleting what a launch relies on, with no lock and no waiting.

A launch writes a hold on its steps. gc opens a round, reads the holds, and then creates a retirement: the
list of attempts that no longer count. A launch that finds a round open after writing its hold races gc to
create that record, empty. So either gc saw the hold, or gc loses and must look again, or the launch sees the
retirement, applies it itself, and plans again. Files are deleted only after their attempt is retired.
"""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from executor.errors import StoreError
from executor.store import space
from executor.store.copies import copy_ledger
from executor.store.leases import is_known_dead, this_holder
from executor.store.ledger import Ledger
from executor.store.records import Record, new_id
from stepwell_common import secrets

# Far longer than a lease, since nothing waits for this, and a laptop that slept should find its inputs.
_ABANDONED_AFTER_SECONDS = 24 * 3600


@dataclass(frozen=True)
class HoldRecord(Record):
    id: str
    launch: str
    holder: dict[str, object]
    time: float
    steps: list[str]
    sources: list[str]  # Their URLs, since a source may lie in the store.


@dataclass(frozen=True)
class Retirement(Record):
    steps: list[tuple[str, int]] = field(default_factory=list)  # Hash and attempt.
    copies: list[tuple[str, str, int]] = field(default_factory=list)  # The same, after the region's store.
    nonce: str = field(default_factory=new_id)


class Hold:
    """A launch's hold. Create it before reading the store, and `take` it before relying on what was read."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._rounds = ledger, set(ledger.files.names("gc"))
        self._key: str | None = None

    def take(self, id: str, launch: str, steps: Iterable[str], sources: Iterable[str] = ()) -> bool:
        """Protect `steps` and their inputs from gc. Returns whether what was read before is still valid.

        `id` is the driver's, if there is one: its entry shows other machines that the hold is alive.
        """
        urls = sorted({secrets.mask(url) if "://" in url else url for url in set(sources)})
        record = HoldRecord(id, launch, this_holder(), time.time(), list(steps), urls)
        self._key = f"holds/{id}.json"
        try:
            self._ledger.files.write(self._key, record.to_bytes())
        except OSError as error:
            raise StoreError(space.full_message(error.filename)) if space.is_full(error) else error from None
        before, self._rounds = self._rounds, set(self._ledger.files.names("gc"))
        undecided = [name.removesuffix(".open") for name in self._rounds if name.endswith(".open")]
        for round in undecided:
            close_round(self._ledger, round, Retirement())
        return not undecided and before == self._rounds

    def release(self) -> None:
        if self._key:
            with contextlib.suppress(OSError, StoreError):
                self._ledger.files.remove(self._key)


def live_holds(ledger: Ledger) -> list[HoldRecord]:
    def is_live(hold: HoldRecord) -> bool:
        heard = max(hold.time, (ledger.read_json(f"drivers/{hold.id}.json") or {}).get("time", 0))
        return not is_known_dead(hold.holder) and time.time() - heard < _ABANDONED_AFTER_SECONDS

    return list(filter(is_live, ledger.read_all("holds", HoldRecord)))


def drop_dead_holds(ledger: Ledger) -> None:
    for hold in ledger.read_all("holds", HoldRecord):
        if is_known_dead(hold.holder):
            ledger.files.remove(f"holds/{hold.id}.json")


def open_round(ledger: Ledger) -> str:
    round = new_id()
    ledger.files.write(f"gc/{round}.open", b"")
    return round


def close_round(ledger: Ledger, round: str, retirement: Retirement) -> bool:
    """Race to close a round with `retirement`, and apply the winner. Returns whether this one won."""
    key = f"gc/{round}.json"
    won = ledger.files.create(key, retirement.to_bytes(), durable=True)
    winner = retirement if won else Retirement.from_bytes(ledger.files.read(key))
    apply_retirement(ledger, winner or Retirement())
    drop_round(ledger, round)
    return won


def is_decided(ledger: Ledger, round: str) -> bool:
    return ledger.files.exists(f"gc/{round}.json")


def drop_round(ledger: Ledger, round: str) -> None:
    ledger.files.remove(f"gc/{round}.open")


def apply_retirement(ledger: Ledger, retirement: Retirement) -> None:
    ledger.files.each(lambda step: ledger.retire(*step), retirement.steps)
    ledger.files.each(lambda copy: copy_ledger(copy[0]).retire(copy[1], copy[2]), retirement.copies)


def collected(ledger: Ledger) -> set[tuple[str, int]]:
    """The attempts that gc retired, as opposed to those that were forced out."""
    return {(hash, number) for each in ledger.read_all("gc", Retirement) for hash, number in each.steps}
