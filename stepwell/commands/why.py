"""`stepwell why`: explain why steps run, from an experiment as it is now or from the store."""

import argparse
import sys
from collections import Counter
from typing import Any

from executor.api import Store, aliases, load_settings, match_steps
from executor.api.plans import LastLaunch, draw_plan
from executor.cli import flags
from stepwell.commands.arguments import add_store_arguments
from stepwell.commands.plans import Request, add_words, get_plan, note_if_cut_short, read_request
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
    if request.file or request.launch_args or args.graph or not request.steps:
        planned = get_plan(request, args.store)
        note_if_cut_short(planned)
        steps = [step for step in planned if step.get("named") or not request.steps]
    else:
        planned = steps = _named(request.steps, args.store)
    if args.json:
        keys = ("name", "function", "hash", "state", "why", "earlier", "changes", "kept")
        print(strict_json({"steps": [{key: step[key] for key in keys if key in step} for step in steps]}))
    elif args.graph:
        print(draw_plan(planned, args.graph))
    elif request.steps:
        print(printable("\n".join(map(_in_full, steps))))
    else:
        print(_overview(steps))
    return 0


def _named(words: list[str], store: str | None) -> list[dict[str, Any]]:
    """Explain these steps. A launch stopped at the rerun prompt recorded nothing, so it is asked first."""
    last = LastLaunch.load()
    is_pending = last and last.was_stopped and (not store or load_settings(store=store).store == last.store)
    pending = get_plan(Request(None, [], []), store) if is_pending else []
    planned = {step["hash"]: step for step in pending if step["state"] == "planned"}
    names = {hash: aliases(step["name"], step["function"]) for hash, step in planned.items()}
    store = store or (last.store if last and is_pending else None)
    steps = []
    for word in words:
        steps += [planned[h] for h in match_steps(word, names, min_digits=4)] or [Store(store).why(word)]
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
