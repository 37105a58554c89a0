"""Steps that another driver is running, which this one can follow only through the store."""

from collections.abc import Callable

from executor.plan.state import StepState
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
        """The steps that it is time to look at again."""
        if self._clock() - self._looked < self._interval:
            return []
        self._looked = self._clock()
        return list(self._attempts)

    def look(self, row: StepState) -> Ending | Status:
        """How the step is getting on, or how its latest attempt ended. It is then no longer followed."""
        hash = row.node.hash
        row.attempts = self._attempts[hash] = self._ledger.latest_attempt(hash, self._attempts[hash])
        if ending := self._observer.look(hash, row.attempts, self._clock()):
            self.discard(hash)
            return ending
        row.region = self._observer.claim(hash).region
        return Status.in_heartbeat(self._observer.heartbeat(hash))
