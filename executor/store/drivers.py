"""The registry of running drivers: what their steps wait for, and requests to cancel."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from executor.errors import StoreError
from executor.store.leases import is_known_dead, this_holder
from executor.store.ledger import Ledger
from executor.store.records import Record, new_id

EVERYTHING = "*"
_REFRESH_SECONDS = 2
_EXPIRY_SECONDS = 600  # Only `status` and `cancel` use this, so a wrong clock cannot affect a result.


@dataclass(frozen=True)
class DriverRecord(Record):
    id: str
    launch: str
    holder: dict[str, Any]
    time: float
    waiting: dict[str, str]


class DriverRegistration:
    """One driver's entry in the store, for as long as it runs."""

    def __init__(self, ledger: Ledger, launch: str) -> None:
        self.id = new_id()
        self._ledger, self._launch = ledger, launch
        self._refreshed = -math.inf

    def refresh(self, waiting: Callable[[], dict[str, str]]) -> bool:
        """Rewrite the entry, if it is time to."""
        if time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            return False
        self._refreshed = time.monotonic()
        record = DriverRecord(self.id, self._launch, this_holder(), time.time(), waiting())
        with contextlib.suppress(OSError):  # A full disk is for the steps to report.
            self._ledger.files.write(f"drivers/{self.id}.json", record.to_bytes())
        return True

    def cancelled(self) -> set[str]:
        return set(self._ledger.read_json(f"drivers/{self.id}.cancel") or ())

    def leave(self) -> None:
        if self._refreshed > -math.inf:
            with contextlib.suppress(OSError, StoreError):
                self._ledger.files.remove(f"drivers/{self.id}.json")
                self._ledger.files.remove(f"drivers/{self.id}.cancel")


def live_drivers(ledger: Ledger) -> list[DriverRecord]:
    records = ledger.read_all("drivers", DriverRecord)
    return [r for r in records if not is_known_dead(r.holder) and time.time() - r.time < _EXPIRY_SECONDS]


def ask_to_cancel(ledger: Ledger, driver: DriverRecord, hashes: Iterable[str]) -> None:
    key = f"drivers/{driver.id}.cancel"
    ledger.files.write(key, json.dumps(sorted({*(ledger.read_json(key) or ()), *hashes})).encode())
