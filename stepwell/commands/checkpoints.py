"""`stepwell checkpoints`: list what a step has saved, and what it would resume from."""

from argparse import Namespace
from typing import Any

from executor.api import Store
from stepwell.commands.arguments import add_step_arguments
from stepwell_common.strict_json import strict_json
from stepwell_common.text import short_path, size, table

add_arguments = add_step_arguments


def run(args: Namespace) -> int:
    step = Store(args.store).checkpoints(args.step)
    if args.json:
        print(strict_json(step))
    elif step["checkpoints"]:
        print(table([["step", "label", "size", "region", "path", ""], *map(_line, step["checkpoints"])]))
    else:
        print(f"{args.step} has no checkpoints. Its state is {step['state']}.")
    return 0


def _line(each: dict[str, Any]) -> list[object]:
    notes = [
        each["damage"] and f"damaged: {each['damage']}",
        each["resume"] and "a resume starts here",
        not each["current"] and "of work that no longer counts",
    ]
    where = [each["region"] or "", short_path(each["path"])]
    return [each["step"], each["label"] or "", size(each["bytes"]), *where, next(filter(None, notes), "")]
