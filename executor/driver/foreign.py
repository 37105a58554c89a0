"""Steps that another driver is running, which this one can follow only through the store."""

from collections.abc import Callable

from executor.store.heartbeat import Status
from executor.store.leases import Observer
from executor.store.ledger import Ledger
from executor.store.records import Claim, Ending


class ForeignAttempts:
    def __init__(self, ledger: Ledger, observer: Observer, clock: Callable[[], float]) -> None:
        self._ledger, self._observer, self._clock = ledger, observer, clock
        self._interval = 0.2 if ledger.files.local("") else 1
        self._attempts: dict[str, int] = {}  # The latest that has been seen.
        self._looked = clock()

    def __bool__(self) -> bool:
        return bool(self._attempts)

    def add(self, hash: str, attempt: int) -> None:
        self._attempts[hash] = attempt

    def discard(self, hash: str) -> None:
        self._attempts.pop(hash, None)

    def claims(self) -> list[Claim]:
        return [self._observer.claim(hash) for hash in self._attempts]

    def due(self) -> list[str]:
        """The steps that it is time to poll again."""
        if self._clock() - self._looked < self._interval:
            return []
        self._looked = self._clock()
        return list(self._attempts)

    def poll(self, hash: str) -> Ending | tuple[Claim, Status]:
        """Read the latest attempt's progress, or its ending. A step that has ended is no longer followed."""
        attempt = self._attempts[hash] = self._ledger.latest_attempt(hash, self._attempts[hash])
        if ending := self._observer.look(hash, attempt, self._clock()):
            self.discard(hash)
            return ending
        return self._observer.claim(hash), Status.in_heartbeat(self._observer.heartbeat(hash))
