"""`stepwell gc`: show what a store holds, and remove what nothing needs."""

import argparse
import sys
from collections import Counter
from typing import Any

from executor import UsageError
from executor.api import OPTIONAL, Inventory, Kind, Store
from executor.cli.command_line import json_output
from stepwell.commands.arguments import add_store_arguments
from stepwell.commands.gc_roots import roots_of
from stepwell_common.text import count, printable, short_path, size, table

_MOST_LISTED = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE [key=value ...]",
        help="also remove all that these scripts and sweep files do not reach; overrides follow their file, "
        "and flags go in quotes with it",
    )
    parser.add_argument(
        "--include",
        nargs="+",
        action="extend",
        default=[],
        choices=list(OPTIONAL),
        metavar="KIND",
        help=f"also remove these, which otherwise stay: {', '.join(OPTIONAL)}",
    )
    parser.add_argument("--dry-run", action="store_true", help="show what would go, and stop")
    parser.add_argument("--yes", "-y", action="store_true", help="remove without asking")
    add_store_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for name in () if args.keep else args.include:
        if OPTIONAL[name] in (Kind.EARLIER, Kind.OTHERS):
            raise UsageError(f"--include {name} needs --keep, to name the experiments that you still want.")
    with json_output(args.json) as emit:
        store = Store(args.store)
        inventory = store.inventory(roots_of(store, args.keep) if args.keep else None, args.include)
        print(_summary(inventory))
        removed = []
        if not inventory.garbage:
            print("Nothing to remove.")
        elif _confirm(args, size(sum(item.bytes for item in inventory.garbage))):
            removed = store.collect(inventory)
            print(f"Removed {size(sum(item.bytes for item in removed))}.")
            if spared := len(inventory.garbage) - len(removed):
                print(f"Left {count(spared, 'folder')} that came into use, or went, in the meantime.")
        emit({"store": store.url} | _as_json(inventory, {item.url: item.bytes for item in removed}))
    return 0


def _confirm(args: argparse.Namespace, amount: str) -> bool:
    if args.dry_run or not (args.yes or (sys.stdin and sys.stdin.isatty())):
        how = "without --dry-run" if args.dry_run else "with --yes"
        print(f"Nothing was removed. To remove {amount}, run it again {how}.")
        return False
    if args.yes:
        return True
    print(f"Remove {amount}? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (agreed := sys.stdin.readline().strip().lower() in ("y", "yes")):
        print("Nothing was removed.")
    return agreed


def _summary(inventory: Inventory) -> str:
    hints = {kind: f"--include {name}" for name, kind in OPTIONAL.items() if kind not in inventory.include}
    lines = [
        [
            *("can go" if it["garbage"] else "stays", it["kind"], size(it["bytes"])),
            *(count(it["files"], "file"), f"to remove: {hints[it['kind']]}" if it["kind"] in hints else ""),
        ]
        for it in _kinds(inventory)
    ]
    parts = [table(lines)] if lines else []
    if inventory.launches or inventory.running:
        users = ", ".join([*dict.fromkeys([*inventory.launches, *inventory.running])][:_MOST_LISTED])
        parts.append(printable(f"Running, so what they need stays: {users}. `stepwell cancel` ends one."))
    # These are the only ones that it would cost work to get back.
    if unreached := [item for item in inventory.garbage if item.folder.kind is Kind.UNREACHED]:
        largest = sorted(unreached, key=lambda item: -item.bytes)[:_MOST_LISTED]
        listed = table([["", size(item.bytes), short_path(item.url)] for item in largest])
        more = len(unreached) - len(largest)
        rest = f"\n  and {more:,} more, which --json lists" if more else ""
        parts.append(f"Not reached, and run again if they are ever needed:\n{listed}{rest}")
    return "".join(f"{part}\n\n" for part in parts).removesuffix("\n")


def _kinds(inventory: Inventory) -> list[dict[str, Any]]:
    sizes, files = Counter[Kind](), Counter[Kind]()
    for item in inventory.contents:
        sizes[item.folder.kind] += item.bytes
        files[item.folder.kind] += len(item.sizes)
    return [
        {"kind": kind, "garbage": kind.is_garbage, "bytes": sizes[kind], "files": files[kind]}
        for kind in Kind
        if files[kind]
    ]


def _as_json(inventory: Inventory, removed: dict[str, int]) -> dict[str, Any]:
    return {
        "kinds": _kinds(inventory),
        "garbage": [
            {"kind": item.folder.kind, "step": item.folder.step, "path": item.url, "bytes": item.bytes}
            | {"removed": item.url in removed}
            for item in inventory.garbage
        ],
        "running": {"launches": inventory.launches, "steps": inventory.running},
        "removable_bytes": sum(item.bytes for item in inventory.garbage),
        "removed_bytes": sum(removed.values()),
    }
