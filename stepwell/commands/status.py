"""`stepwell status`: how every step in a store stands."""

import argparse
import time
from collections import Counter
from typing import Any

from executor.cost.prices import Cost, charges
from executor.store.drivers import live_drivers
from executor.store.launches import read_launches
from executor.store.ledger import Ledger
from executor.store.stored_steps import StoredStep, read_steps
from stepwell.commands.lookup import (
    add_store_arguments,
    open_store,
)
from stepwell_common.strict_json import strict_json
from stepwell_common.text import count, duration, local_time, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)


def run(args: argparse.Namespace) -> int:
    ledger = open_store(args.store)
    entries = sorted(read_steps(ledger).values(), key=lambda entry: entry.claim.started)
    steps = {entry.claim.hash: overview(ledger, entry) for entry in entries}
    each = ledger.files.each(lambda entry: Cost.of(charges(ledger, entry.claim, entry.ending)), entries)
    costs, total = dict(zip(steps, each, strict=True)), sum(each, Cost())
    drivers, launches = live_drivers(ledger), list(read_launches(ledger))
    running = {
        driver.launch: next((each for each in launches if each.name == driver.launch), None)
        for driver in drivers
    }
    for launch in filter(None, [*running.values(), *launches[:1]]):
        for hash, (name, function) in launch.steps.items():
            blank = {"name": name, "function": function, "hash": hash, "state": "planned", "attempts": 0}
            steps[hash] = steps.get(hash, blank) | {"name": name}
    for hash, step in steps.items():
        step["usd"] = costs.get(hash, Cost()).usd
        reason = next((driver.waiting[hash] for driver in drivers if hash in driver.waiting), None)
        if reason and step["state"] != "running":
            step |= {"state": "waiting", "detail": reason}
        elif drivers and step["state"] == "planned":
            step["detail"] = "its inputs are not finished"
    if args.json:
        print(
            strict_json({"steps": list(steps.values()), "cost": {"usd": total.usd, "known_usd": total.known}})
        )
        return 0
    columns = [
        "name",
        "hash",
        "state",
        "region",
        "attempts",
        "started",
        *["cost"] * bool(total.known),
        "detail",
    ]
    shown = (step | {"hash": hash[:12], "cost": costs.get(hash, "")} for hash, step in steps.items())
    lines = [[step.get(key, "") for key in columns] for step in shown]
    states = Counter(step["state"] for step in steps.values())
    print(table([columns, *lines]))
    print(
        f"\n{count(len(steps), 'step')}: {', '.join(f'{number} {state}' for state, number in states.items())}"
    )
    print(f"Cost so far: {total}{', since not every attempt had a price' if total.unpriced else ''}.")
    return 0


def overview(ledger: Ledger, entry: StoredStep) -> dict[str, Any]:
    claim, done = entry.claim, entry.ending if entry.state == "done" else None
    return {
        "name": claim.name,
        "function": claim.function,
        "hash": claim.hash,
        "state": entry.state,
        "path": ledger.home(done.store).url(done.folder) if done else None,
        "result": done.result if done else None,
        "region": claim.region,
        "attempts": claim.attempt,
        "started": local_time(claim.started),
        "detail": _detail(ledger, entry),
    }


def _detail(ledger: Ledger, entry: StoredStep) -> str:
    if entry.state == "stale":
        return "it or an input was replaced, or removed by gc"
    if entry.ending and entry.ending.error:
        return entry.ending.error.splitlines()[-1][:100]
    if entry.claim.kept and entry.state == "done":
        return f"kept from {entry.claim.kept.hash[:12]}"
    if entry.state == "done" and entry.ending:
        return f"took {duration(max(0, entry.ending.ended - entry.claim.started))}"
    if entry.ending:
        return "at {} of {}".format(*entry.ending.progress) if entry.ending.progress else ""
    pulse = ledger.read_json(entry.claim.heartbeat) or {}
    silence = time.time() - pulse.get("time", entry.claim.started)
    parts = [
        pulse.get("phase"),
        pulse.get("total") and f"{pulse['done']}/{pulse['total']}",
        pulse.get("loss") is not None and f"loss {pulse['loss']:.4g}",
        silence > entry.claim.lease_seconds and f"silent for {duration(silence)}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str) and part)
