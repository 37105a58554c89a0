"""Printing what a step printed, across its attempts and regions."""

import argparse
import time

from executor.store.drivers import live_drivers
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome
from executor.store.stored_steps import StoredStep
from stepwell.commands.lookup import add_step_arguments, find_entry, find_step, open_store
from stepwell_common.strict_json import strict_json
from stepwell_common.text import local_time, printable

_FOLLOW_SECONDS = 0.5
_SECONDS_FOR_A_DRIVER_TO_SPEAK = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser)
    parser.add_argument("--follow", "-f", action="store_true", help="keep printing until the step has ended")


def run(args: argparse.Namespace) -> int:
    ledger = open_store(args.store)
    hash = find_step(ledger, args.step)
    if not args.follow:
        find_entry(ledger, hash, args.step)
    if args.json:
        claims = filter(None, (ledger.claim(hash, n + 1) for n in range(ledger.latest_attempt(hash))))
        texts = [
            {"attempt": c.attempt, "log": (ledger.files.read(c.log) or b"").decode(errors="replace")}
            for c in claims
        ]
        print(strict_json({"logs": texts}))
        return 0
    attempt = 1
    while attempt <= ledger.latest_attempt(hash, attempt - 1) or (
        args.follow and _awaits_attempt(ledger, hash, attempt)
    ):
        if claim := ledger.claim(hash, attempt):
            _print_log(ledger, claim, args.follow)
        attempt += 1
    return 0


def _print_log(ledger: Ledger, claim: Claim, follow: bool) -> None:
    print(f"--- attempt {claim.attempt}, {claim.region}, {local_time(claim.started)}", flush=True)
    printed = 0
    while True:
        state = StoredStep(claim, ledger.ending(claim.hash, claim.attempt)).state
        more_to_come = follow and state == "running"
        data = (ledger.files.read(claim.log) or b"")[printed:]
        data = data[: data.rfind(b"\n") + 1] if more_to_come else data
        printed += len(data)
        for line in data.decode(errors="replace").split("\n")[
            : -1 if data.endswith(b"\n") or not data else None
        ]:
            # A progress bar redraws its line after each carriage return, and only the last state matters.
            print(printable(line.rstrip("\r").rpartition("\r")[2]), flush=True)
        if not more_to_come:
            print(f"--- {state}", flush=True)
            return
        time.sleep(_FOLLOW_SECONDS)


def _awaits_attempt(ledger: Ledger, hash: str, attempt: int) -> bool:
    """Wait for this attempt to be claimed, for as long as some driver may still want it."""
    before = ledger.ending(hash, attempt - 1)
    if before and before.outcome is Outcome.DONE:
        return False
    wanted = time.monotonic()
    while ledger.latest_attempt(hash, attempt - 1) < attempt:
        drivers = live_drivers(ledger)
        if any(
            hash in driver.waiting or not before or before.outcome is Outcome.PAUSED for driver in drivers
        ):
            wanted = time.monotonic()
        if not drivers or time.monotonic() - wanted > _SECONDS_FOR_A_DRIVER_TO_SPEAK:
            return False
        time.sleep(_FOLLOW_SECONDS)
    return True
