"""`stepwell why`: what makes a step run, from an experiment as it is now or from the store."""

import argparse
import sys
from collections import Counter
from typing import Any

from executor.api import Store, aliases, load_settings, match_steps
from executor.cli import flags
from executor.driver.display.graph import GraphStep, draw_steps
from executor.driver.reruns.last_launch import LastLaunch
from stepwell.commands.arguments import add_store_arguments
from stepwell.commands.launching import Request, add_words, note_if_cut_short, read_request, send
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
    planned = {step["hash"]: step for step in pending if step["state"] == "planned"}
    names = {hash: aliases(step["name"], step["function"]) for hash, step in planned.items()}
    store = store or (last.store if last and is_pending else None)
    steps = []
    for word in words:
        steps += [planned[hash] for hash in match_steps(word, names, min_digits=4)] or [
            Store(store).why(word)
        ]
    if last and not is_pending:
        print("From the store. For what would run after your edits: stepwell why", file=sys.stderr)
    return steps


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
