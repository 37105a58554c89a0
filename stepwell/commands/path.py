"""`stepwell path`: where a finished output lies."""

import argparse

from executor.errors import StoreError
from executor.store.files import damage
from stepwell.commands.lookup import (
    add_step_arguments,
    find_entry,
    find_step,
    open_store,
)
from stepwell_common.strict_json import strict_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser)


def run(args: argparse.Namespace) -> int:
    ledger = open_store(args.store)
    entry = find_entry(ledger, find_step(ledger, args.step), args.step)
    if entry.state != "done" or entry.ending is None:
        reason = (
            "it or one of its inputs was replaced, or removed by gc"
            if entry.state == "stale"
            else f"its state is {entry.state}"
        )
        raise StoreError(f"{args.step} has no current output: {reason}. Run its experiment again.")
    if problem := damage(ledger.home(entry.ending.store), entry.ending.folder, entry.ending.files):
        raise StoreError(
            f"The output of {args.step} is damaged: {problem}. It is rebuilt when a step next needs it, "
            f"or at once if you run its experiment with --force {entry.claim.hash[:12]}."
        )
    url = ledger.home(entry.ending.store).url(entry.ending.folder)
    print(strict_json({"path": url}) if args.json else url)
    return 0
