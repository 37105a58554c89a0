"""`stepwell show`: print a result, and where it came from."""

from argparse import Namespace
from typing import Any

import yaml

from executor.api import Store
from stepwell.commands.arguments import add_step_arguments
from stepwell_common.strict_json import strict_json
from stepwell_common.text import printable

add_arguments = add_step_arguments


def run(args: Namespace) -> int:
    record = Store(args.store).show(args.step)
    if args.json:
        print(strict_json(record))
        return 0
    del record["identity"]
    record["lineage"] = {_title(step): _what_it_read(step) for step in record["lineage"]}
    record["libraries"] = " ".join(f"{name}=={version}" for name, version in record["libraries"].items())
    print(printable(yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=110)), end="")
    return 0


def _title(step: dict[str, Any]) -> str:
    kept = f", kept from {step['kept_from'][:12]}" if "kept_from" in step else ""
    return printable(f"{step['name']} ({step['hash'][:12]}){kept}")


def _what_it_read(step: dict[str, Any]) -> list[str]:
    inputs = [_title(each) + ", which has run again since" * ("replaced" in each) for each in step["inputs"]]
    return [*inputs, *(f"source {location} ({pin[:12]})" for location, pin in step["sources"].items())]
