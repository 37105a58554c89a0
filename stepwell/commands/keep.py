"""`stepwell keep`: reuse results across an edit to code that the user knows to be harmless."""

import argparse
from typing import Any

from executor import UsageError
from executor.api.plans import by_reason
from stepwell.commands.arguments import add_store_arguments
from stepwell.commands.plans import add_words, get_plan, note_if_cut_short, read_request
from stepwell_common.strict_json import strict_json
from stepwell_common.text import count, duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser)
    add_words(parser)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="say what would be kept, and write nothing")


def run(args: argparse.Namespace) -> int:
    steps = get_plan(read_request(args, _add_flags), args.store, keep=True, dry_run=args.dry_run)
    note_if_cut_short(steps)
    kept, refused = ([step for step in steps if key in step] for key in ("kept", "refused"))
    refused = [step for step in refused if step["state"] != "pruned"]
    refusals = by_reason((step["name"], step["refused"]) for step in refused)
    has_failed = bool(refused) and (not kept or any(step["named"] for step in refused))
    if args.json:
        print(strict_json({"kept": list(map(_as_json, kept)), "refused": list(map(_as_json, refused))}))
    elif kept:
        print(_kept_text(kept, args.dry_run))
    if has_failed:
        raise UsageError(f"{count(len(refused), 'step')} cannot be kept:\n{refusals}")
    if not args.json:
        # Until work is kept, a sweep cannot tell which of its steps are pruned.
        outlook = "Nothing was written." if args.dry_run and kept else _outlook(steps, bool(kept))
        print(f"Not kept:\n{refusals}\n" * bool(refused) + outlook)
    return 0


def _as_json(step: dict[str, Any]) -> dict[str, Any]:
    keys = ("name", "function", "hash", "earlier", "kept", "seconds", "refused", "why")
    return {key: step[key] for key in keys if key in step}


def _kept_text(kept: list[dict[str, Any]], dry_run: bool) -> str:
    work = duration(sum(step["seconds"] for step in kept))
    reasons = [
        (step["name"], step["why"] + " (unfinished: it resumes)" * (step["kept"] != "result"))
        for step in kept
    ]
    verb = "Would keep" if dry_run else "Kept"
    return f"{verb} {count(len(kept), 'step')}, {work} of work:\n{by_reason(reasons)}"


def _outlook(steps: list[dict[str, Any]], has_kept: bool) -> str:
    left = sum(step["state"] == "planned" for step in steps)
    outlook = f"That leaves {count(left, 'step')} unfinished." if left else "That leaves nothing to run."
    if has_kept:
        return outlook
    if not left:
        return "There is nothing to keep: nothing has to run."
    return f"There is nothing to keep: no earlier version has work for the {count(left, 'unfinished step')}."
