"""`stepwell logs`: print what each attempt at a step printed."""

from argparse import ArgumentParser, Namespace

from executor.api import Store
from stepwell.commands.arguments import add_step_arguments
from stepwell_common.strict_json import strict_json
from stepwell_common.text import local_time, printable


def add_arguments(parser: ArgumentParser) -> None:
    add_step_arguments(parser)
    parser.add_argument("--follow", "-f", action="store_true", help="keep printing until the step has ended")


def run(args: Namespace) -> int:
    chunks, attempt = Store(args.store).logs(args.step, args.follow and not args.json), None
    if args.json:
        print(strict_json({"logs": [{"attempt": chunk.attempt, "log": chunk.text} for chunk in chunks]}))
        return 0
    for chunk in chunks:
        if chunk.attempt != attempt:
            attempt = chunk.attempt
            print(f"--- attempt {attempt}, {chunk.region}, {local_time(chunk.started)}", flush=True)
        for line in chunk.text.removesuffix("\n").split("\n") if chunk.text else ():
            # A progress bar redraws its line after each carriage return, and only the last state matters.
            print(printable(line.rstrip("\r").rpartition("\r")[2]), flush=True)
        if chunk.state:
            print(f"--- {chunk.state}", flush=True)
    return 0
