"""`stepwell checkpoints`: what a step has saved, and what it would resume from."""

import argparse
from typing import Any

from executor.store import checkpoints
from executor.store.ledger import Ledger
from executor.store.records import SavedCheckpoint
from executor.store.stored_steps import StoredStep
from stepwell.commands.lookup import add_step_arguments, find_entry, find_step, open_store
from stepwell_common.strict_json import strict_json
from stepwell_common.text import short_path, size, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser)


def run(args: argparse.Namespace) -> int:
    ledger = open_store(args.store)
    entry = find_entry(ledger, find_step(ledger, args.step), args.step)
    found = _checkpoints(ledger, entry)
    if args.json:
        step = {"name": entry.claim.name, "hash": entry.claim.hash, "state": entry.state}
        print(strict_json(step | {"checkpoints": found}))
    elif found:
        print(table([["step", "label", "size", "region", "path", ""], *map(_line, found)]))
    else:
        print(f"{args.step} has no checkpoints. Its state is {entry.state}.")
    return 0


def _checkpoints(ledger: Ledger, entry: StoredStep) -> list[dict[str, Any]]:
    """Those of the latest attempt, after the labelled ones of any work that it has replaced."""
    latest = entry.claim
    claims = list(filter(None, (ledger.claim(latest.hash, n + 1) for n in range(latest.attempt))))
    regions = {claim.store: claim.region for claim in claims}
    replaced = {claim.origin: claim for claim in claims if claim.origin != latest.origin}.values()
    earlier = [it for claim in replaced for it in checkpoints.labelled(checkpoints.saved_by(ledger, claim))]
    resumes = not entry.stale and checkpoints.resumable(ledger, latest.hash, latest.attempt, latest.inputs)
    resume_from = checkpoints.intact(ledger, latest)[-1:] if resumes else []

    def describe(saved: SavedCheckpoint) -> dict[str, Any]:
        return {
            "step": saved.step,
            "label": saved.keep,
            "bytes": sum(saved.files.values()),
            "region": regions.get(saved.store),
            "path": ledger.home(saved.store).url(saved.folder),
            "resume": saved in resume_from,
            "current": not entry.stale and saved not in earlier,
            "damage": checkpoints.damage_to(ledger, saved),
        }

    described = map(describe, [*earlier, *checkpoints.saved_by(ledger, latest)])
    # Once nothing would resume from it, a checkpoint that is gone is no news.
    return [each for each in described if not each["damage"] or (resumes and each["current"])]


def _line(each: dict[str, Any]) -> list[object]:
    notes = [
        each["damage"] and f"damaged: {each['damage']}",
        each["resume"] and "a resume starts here",
        not each["current"] and "of work that no longer counts",
    ]
    where = [each["region"] or "", short_path(each["path"])]
    return [each["step"], each["label"] or "", size(each["bytes"]), *where, next(filter(None, notes), "")]
