"""Stopping a step or a whole launch, wherever its driver and its workers are."""

import argparse
import time

from executor.config.settings import load_settings
from executor.store.drivers import EVERYTHING, ask_to_cancel, live_drivers
from executor.store.launches import read_launches
from executor.store.leases import Observer
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome
from executor.store.stored_steps import read_steps
from stepwell.commands.lookup import add_step_arguments, find_step, open_store
from stepwell_common.strict_json import strict_json
from stepwell_common.text import count

_POLL_SECONDS = 0.3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser)


def run(args: argparse.Namespace) -> int:
    ledger = open_store(args.store)
    drivers = live_drivers(ledger)
    launches = [launch for launch in read_launches(ledger) if launch.name == args.step]
    # Drivers are told first, so that none takes the stop for a preemption and starts the step again.
    if launches:
        hashes = {hash for launch in launches for hash in launch.steps}
        drivers = [driver for driver in drivers if driver.launch == args.step]
    else:
        hashes = {find_step(ledger, args.step)}
    for driver in drivers:
        ask_to_cancel(ledger, driver, [EVERYTHING] if launches else hashes)
    running = [
        entry.claim
        for hash, entry in read_steps(ledger, hashes).items()
        if hash in hashes and not entry.ending
    ]
    for claim in running:
        ledger.files.mark(claim.cancel)
    if running and not args.json:
        print(f"Waiting for {count(len(running), 'step')} to checkpoint and stop.", flush=True)
    _await(ledger, running, {driver.id for driver in drivers} if launches else set())
    names = [claim.name for claim in running]
    if args.json:
        print(strict_json({"stopped": names, "drivers": len(drivers)}))
    elif names or drivers:
        print(f"Cancelled {args.step}. Its checkpoints are kept, so running it again resumes it.")
    else:
        print(f"{args.step} is not running.")
    return 0


def _await(ledger: Ledger, claims: list[Claim], drivers: set[str]) -> None:
    observer, deadline = Observer(ledger), time.monotonic() + load_settings().grace_seconds
    while time.monotonic() < deadline:
        claims = [claim for claim in claims if not observer.look(claim.hash, claim.attempt, time.monotonic())]
        if not claims and drivers.isdisjoint(driver.id for driver in live_drivers(ledger)):
            return
        time.sleep(_POLL_SECONDS)
    for claim in claims:  # Its holder ends the step as soon as it sees this.
        ledger.end(claim.ending(Outcome.STOPPED))
