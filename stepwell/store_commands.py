"""The commands that look into a store: status, logs, path, show and cancel."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from executor import flags
from executor.errors import StoreError
from executor.launches import read_launches
from executor.store.drivers import live_drivers
from executor.store.files import damage
from executor.store.ledger import Ledger
from executor.store.records import FORMAT, Claim, Ending
from executor.store.survey import Entry, survey
from executor.summary import strict_json
from executor.text import count, duration, local_time, printable, table
from stepwell.cancel import cancel
from stepwell.logs import logs
from stepwell.lookup import find_entry, find_step, open_store


def add_commands(commands: Any) -> None:
    def add(run: Callable[[argparse.Namespace], int], names_a_step: bool = True) -> argparse.ArgumentParser:
        parser = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run)
        if names_a_step:
            parser.add_argument("step", help="a name, or the start of a hash")
        flags.add_store_flag(parser)
        flags.add_json_flag(parser)
        return parser

    add(status, names_a_step=False)
    add(logs).add_argument(
        "--follow", "-f", action="store_true", help="keep printing until the step has ended"
    )
    add(path)
    add(show)
    add(cancel)


def status(args: argparse.Namespace) -> int:
    """list the steps in a store and how they stand"""
    ledger = open_store(args.store)
    entries = sorted(survey(ledger).values(), key=lambda entry: entry.claim.started)
    steps = {entry.claim.hash: _overview(ledger, entry) for entry in entries}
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
        reason = next((driver.waiting[hash] for driver in drivers if hash in driver.waiting), None)
        if reason and step["state"] != "running":
            step |= {"state": "waiting", "detail": reason}
        elif drivers and step["state"] == "planned":
            step["detail"] = "its inputs are not finished"
    if args.json:
        print(strict_json({"steps": list(steps.values())}))
        return 0
    columns = ["name", "hash", "state", "region", "attempts", "started", "detail"]
    lines = [
        [step.get(key, "") if key != "hash" else hash[:12] for key in columns] for hash, step in steps.items()
    ]
    states = Counter(step["state"] for step in steps.values())
    print(table([columns, *lines]))
    print(
        f"\n{count(len(steps), 'step')}: {', '.join(f'{number} {state}' for state, number in states.items())}"
    )
    return 0


def path(args: argparse.Namespace) -> int:
    """print where a finished step's output is"""
    ledger = open_store(args.store)
    entry = find_entry(ledger, find_step(ledger, args.step), args.step)
    if entry.state != "done" or entry.ending is None:
        reason = (
            "it or one of its inputs was replaced"
            if entry.state == "stale"
            else f"its state is {entry.state}"
        )
        raise StoreError(f"{args.step} has no current output: {reason}. Run its experiment again.")
    if problem := damage(ledger.home(entry.ending.store), entry.ending.folder, entry.ending.files):
        raise StoreError(f"The output of {args.step} is damaged: {problem}. Run its experiment again.")
    url = ledger.home(entry.ending.store).url(entry.ending.folder)
    print(strict_json({"path": url}) if args.json else url)
    return 0


def show(args: argparse.Namespace) -> int:
    """print a step's result, and where it came from"""
    import yaml

    ledger = open_store(args.store)
    entry = find_entry(ledger, find_step(ledger, args.step), args.step)
    claim, provenance = entry.claim, dict(entry.claim.provenance)
    libraries = ledger.recall(provenance.pop("libraries")) or {}
    tries = [(ledger.claim(claim.hash, n), ledger.ending(claim.hash, n)) for n in range(1, claim.attempt + 1)]
    record = _overview(ledger, entry) | provenance
    record |= {
        "devices": entry.ending.devices if entry.ending else None,
        "inputs": [
            {"name": other.claim.name, "hash": hash, "commit": claim.inputs[hash]}
            for hash, other in survey(ledger, claim.inputs).items()
            if hash in claim.inputs
        ],
        "history": [_attempt(ledger, *pair) for pair in tries if pair[0]],  # type: ignore[arg-type]
        "format": FORMAT,
    }
    if args.json:
        print(strict_json(record | {"identity": claim.identity, "libraries": libraries}))
    else:
        record["libraries"] = " ".join(f"{name}=={version}" for name, version in libraries.items())
        print(printable(yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=110)), end="")
    return 0


def _overview(ledger: Ledger, entry: Entry) -> dict[str, Any]:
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


def _detail(ledger: Ledger, entry: Entry) -> str:
    if entry.state == "stale":
        return "it or an input was replaced"
    if entry.ending and entry.ending.error:
        return entry.ending.error.splitlines()[-1][:100]
    if entry.state == "done" and entry.ending:
        return f"took {duration(max(0, entry.ending.ended - entry.claim.started))}"
    if entry.ending:
        return "at {} of {}".format(*entry.ending.progress) if entry.ending.progress else ""
    pulse = ledger.recall(entry.claim.heartbeat) or {}
    silence = time.time() - pulse.get("time", entry.claim.started)
    parts = [
        pulse.get("phase"),
        pulse.get("total") and f"{pulse['done']}/{pulse['total']}",
        pulse.get("loss") is not None and f"loss {pulse['loss']:.4g}",
        silence > entry.claim.lease_seconds and f"silent for {duration(silence)}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str) and part)


def _attempt(ledger: Ledger, claim: Claim, ending: Ending | None) -> dict[str, Any]:
    return {
        "attempt": claim.attempt,
        "outcome": str(ending.outcome) if ending else None,
        "region": claim.region,
        "host": claim.holder.get("host"),
        "started": local_time(claim.started),
        "ended": local_time(ending.ended) if ending else None,
        "moved_bytes": ending.moved_bytes if ending else None,
        "resumed_from": claim.checkpoints[-1].step if claim.checkpoints else None,
        "log": ledger.files.url(claim.log),
    } | ({"error": ending.error} if ending and ending.error else {})
