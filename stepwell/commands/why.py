"""`stepwell why`: what makes a step run, from an experiment as it is now or from the store."""

import argparse
import sys
from collections import Counter
from typing import Any

from executor.cli import flags
from executor.config.settings import load_settings
from executor.driver.display.graph import GraphStep, draw_steps
from executor.driver.reruns.last_launch import LastLaunch
from executor.explain.reasons import reasons_for
from executor.store.ledger import Ledger
from executor.store.stored_steps import read_steps
from stepwell.commands.launching import Request, add_words, note_if_cut_short, read_request, send
from stepwell.commands.lineage import kept_attempt
from stepwell.commands.lookup import add_store_arguments, find_step, open_store
from stepwell_common.strict_json import strict_json
from stepwell_common.text import count, printable, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser)
    add_words(parser)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    flags.add_graph_flags(parser)


def run(args: argparse.Namespace) -> int:
    request = read_request(args, _add_flags)
    if request.file or request.passed_on or args.graph or not request.steps:
        planned = send(request, args.store, keep=False, dry_run=True)
        note_if_cut_short(planned)
        steps = [step for step in planned if step.get("named") or not request.steps]
    else:
        planned = steps = _named(request.steps, args.store)
    if args.json:
        keys = ("name", "function", "hash", "state", "why", "earlier", "changes", "kept")
        print(strict_json({"steps": [{key: step[key] for key in keys if key in step} for step in steps]}))
    elif args.graph:
        drawn = [GraphStep._make(step.get(key) for key in GraphStep._fields) for step in planned]
        print(draw_steps(drawn, args.graph))
    elif request.steps:
        print(printable("\n".join(map(_in_full, steps))))
    else:
        print(_overview(steps))
    return 0


def _named(words: list[str], store: str | None) -> list[dict[str, Any]]:
    """A launch that stopped at its question has left nothing in the store, so it is asked first."""
    last = LastLaunch.load()
    is_pending = last and last.was_stopped and (not store or load_settings(store=store).store == last.store)
    pending = send(Request(None, [], []), store, keep=False, dry_run=True) if is_pending else []
    steps = []
    for word in words:
        steps += [step for step in pending if step["state"] == "planned" and _is_called(step, word)] or [
            _from_the_store(open_store(store or (last.store if last and is_pending else None)), word)
        ]
    if last and not is_pending:
        print("From the store. For what would run after your edits: stepwell why", file=sys.stderr)
    return steps


def _is_called(step: dict[str, Any], word: str) -> bool:
    names = (step["name"], step["function"], *step["name"].split("/"))
    return word in names or (len(word) >= 4 and step["hash"].startswith(word))


def _from_the_store(ledger: Ledger, word: str) -> dict[str, Any]:
    hash = find_step(ledger, word)
    entry = read_steps(ledger, [hash]).get(hash)
    step = {
        "name": entry.claim.name if entry else word,
        "hash": hash,
        "state": entry.state if entry else "planned",
    }
    if entry and (claim := kept_attempt(ledger, entry.claim)) and (kept := claim.kept):
        changes = [f"kept from {kept.hash[:12]}, over an edit that was declared harmless:", *kept.changes]
        why = f"{changes[0]} {'; '.join(kept.changes)}"
        return step | {"why": why, "earlier": kept.hash, "changes": changes, "kept": True}
    # A launch that only resumes a step does not know what set it going.
    causes = (said for said in reasons_for(ledger, hash) if not said["why"].startswith("attempt "))
    return step | next(causes, {"why": "the store has no record of why"})


def _in_full(step: dict[str, Any]) -> str:
    earlier = f", after {step['earlier'][:12]}" if "earlier" in step and "kept" not in step else ""
    lines = step.get("changes") or [step.get("why") or "it does not run: its result is in the store"]
    return "\n  ".join([f"{step['name']} ({step['hash'][:12]}, {step['state']}{earlier})", *lines])


def _overview(steps: list[dict[str, Any]]) -> str:
    to_run = [[step["name"], step["hash"][:12], step["why"]] for step in steps if step["state"] == "planned"]
    states = Counter(step["state"] for step in steps if step["state"] != "planned")
    tally = f"{count(len(steps), 'step')}: {len(to_run):,} to run"
    tally += "".join(f", {number:,} {state}" for state, number in states.items())
    return f"{table([['step', 'hash', 'why'], *to_run])}\n\n{tally}" if to_run else tally
