"""`stepwell show`: a result, and where it came from."""

import argparse
from typing import Any

import yaml

from executor.store.ledger import Ledger
from executor.store.records import FORMAT, Claim, Ending
from executor.store.stored_steps import read_steps
from stepwell.commands.lineage import inputs_of, kept_attempt, lineage, lineage_lines
from stepwell.commands.lookup import (
    add_step_arguments,
    find_entry,
    find_step,
    open_store,
)
from stepwell.commands.status import overview
from stepwell_common.strict_json import strict_json
from stepwell_common.text import local_time, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_step_arguments(parser)


def run(args: argparse.Namespace) -> int:
    ledger = open_store(args.store)
    entry = find_entry(ledger, find_step(ledger, args.step), args.step)
    claim, provenance = entry.claim, dict(entry.claim.provenance)
    libraries = ledger.read_json(provenance.pop("libraries")) or {}
    tries = [(ledger.claim(claim.hash, n), ledger.ending(claim.hash, n)) for n in range(1, claim.attempt + 1)]
    entries = read_steps(ledger, claim.inputs) | {claim.hash: entry}
    ancestors = lineage(entries, claim.hash)
    record = overview(ledger, entry) | _kept(kept_attempt(ledger, claim)) | provenance
    record |= {
        "devices": entry.ending.devices if entry.ending else None,
        "inputs": inputs_of(entries, entry),
        "lineage": ancestors,
        "history": [_attempt(ledger, *pair) for pair in tries if pair[0]],  # type: ignore[arg-type]
        "format": FORMAT,
    }
    if args.json:
        print(strict_json(record | {"identity": claim.identity, "libraries": libraries}))
    else:
        record["lineage"] = lineage_lines(ancestors)
        record["libraries"] = " ".join(f"{name}=={version}" for name, version in libraries.items())
        print(printable(yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=110)), end="")
    return 0


def _kept(claim: Claim | None) -> dict[str, Any]:
    if not (claim and (kept := claim.kept)):
        return {}
    when = local_time(claim.started)
    return {"kept": {"from": kept.hash, "made_by": kept.maker, "when": when, "over": kept.changes}}


def _attempt(ledger: Ledger, claim: Claim, ending: Ending | None) -> dict[str, Any]:
    return (
        {
            "attempt": claim.attempt,
            "outcome": str(ending.outcome) if ending else None,
            "region": claim.region,
            "host": claim.holder.get("host"),
            "started": local_time(claim.started),
            "ended": local_time(ending.ended) if ending else None,
            "moved_bytes": ending.moved_bytes if ending else None,
            "resumed_from": claim.checkpoints[-1].step if claim.checkpoints else None,
            "log": ledger.files.url(claim.log),
        }
        | ({"kept_from": claim.kept.hash} if claim.kept else {})
        | ({"error": ending.error} if ending and ending.error else {})
    )
