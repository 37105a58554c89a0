"""Stop a step or a whole launch through the store, wherever its driver and workers are."""

import time
from collections.abc import Callable
from typing import Any

from executor.api.lookup import find_step
from executor.store.drivers import EVERYTHING, ask_to_cancel, live_drivers
from executor.store.launches import read_launches
from executor.store.leases import Observer
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome
from executor.store.stored_steps import read_steps

_POLL_SECONDS = 0.3


def cancel(ledger: Ledger, name: str, timeout: float, on_wait: Callable[[int], object]) -> dict[str, Any]:
    launches = [launch for launch in read_launches(ledger) if launch.name == name]
    drivers = [driver for driver in live_drivers(ledger) if not launches or driver.launch == name]
    hashes = {hash for launch in launches for hash in launch.steps} if launches else {find_step(ledger, name)}
    # Drivers are told first, so that none takes the stop for a preemption and starts the step again.
    for driver in drivers:
        ask_to_cancel(ledger, driver, [EVERYTHING] if launches else hashes)
    running = [it.claim for h, it in read_steps(ledger, hashes).items() if h in hashes and not it.ending]
    for claim in running:
        ledger.files.mark(claim.cancel)
    if running:
        on_wait(len(running))
    _await(ledger, running, {driver.id for driver in drivers if launches}, time.monotonic() + timeout)
    return {"stopped": [claim.name for claim in running], "drivers": len(drivers)}


def _await(ledger: Ledger, claims: list[Claim], drivers: set[str], deadline: float) -> None:
    observer = Observer(ledger)
    while time.monotonic() < deadline:
        claims = [claim for claim in claims if not observer.look(claim.hash, claim.attempt, time.monotonic())]
        if not claims and drivers.isdisjoint(driver.id for driver in live_drivers(ledger)):
            return
        time.sleep(_POLL_SECONDS)
    for claim in claims:  # Its holder ends the step as soon as it sees this.
        ledger.end(claim.ending(Outcome.STOPPED))
