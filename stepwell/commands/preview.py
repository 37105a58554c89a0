"""`stepwell preview`: show an experiment's examples as the model will see them."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from executor import UsageError
from executor.api.plans import Inspector
from stepwell.commands.arguments import add_store_arguments
from stepwell.commands.plans import add_words, get_plan, read_request
from stepwell_common.strict_json import strict_json
from stepwell_common.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser)
    add_words(parser)
    parser.set_defaults(examples=2)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--examples", type=int, metavar="N", help="how many of each dataset (default: 2)")


def run(args: argparse.Namespace) -> int:
    request = read_request(args, _add_flags)
    if args.examples < 0:
        raise UsageError(f"--examples must be 0 or more, not {args.examples}.")
    inspector = Inspector("posttrain.steps.preview:preview", "tokenize", {"examples": args.examples})
    steps = [step for step in get_plan(request, args.store, inspector=inspector) if step.get("details")]
    if not steps:
        raise UsageError("There is nothing to preview: no step here is posttrain's tokenize.")
    datasets = [{"step": step["name"], **dataset} for step in steps for dataset in step["details"]]
    if args.json:
        print(strict_json({"datasets": datasets}))
    elif shown := [line for dataset in datasets for line in _lines(dataset)]:
        print(printable("\n".join(["The tokens between ⟦ and ⟧ are trained.", *shown])))
    if errors := dict.fromkeys(dataset["error"] for dataset in datasets if "error" in dataset):
        sys.stdout.flush()
        raise UsageError("\n".join(errors))
    return 0


def _lines(dataset: dict[str, Any]) -> Iterator[str]:
    for number, example in enumerate(dataset.get("examples", ()), 1):
        for side, runs in example.items():
            tokens = sum(len(run["tokens"]) for run in runs)
            trained = sum(len(run["tokens"]) for run in runs if run["trained"])
            title = f"example {number}" if side == "example" else f"pair {number}, {side}"
            yield f"\n── {dataset['data']}, {title}: {tokens:,} tokens, {trained:,} trained"
            yield "".join(f"⟦{run['text']}⟧" if run["trained"] else run["text"] for run in runs)
    if "summary" in dataset:
        yield f"\n── {dataset['step']}, {dataset['data']}\n{dataset['summary']}"
