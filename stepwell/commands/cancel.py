"""`stepwell cancel`: stop a step or a whole launch."""

from argparse import Namespace

from executor.api import Store
from stepwell.commands.arguments import add_step_arguments
from stepwell_common.strict_json import strict_json
from stepwell_common.text import count

add_arguments = add_step_arguments


def run(args: Namespace) -> int:
    def on_wait(steps: int) -> None:
        if not args.json:
            print(f"Waiting for {count(steps, 'step')} to checkpoint and stop.", flush=True)

    cancelled = Store(args.store).cancel(args.step, on_wait)
    if args.json:
        print(strict_json(cancelled))
    elif cancelled["stopped"] or cancelled["drivers"]:
        print(f"Cancelled {args.step}. Its checkpoints are kept, so running it again resumes it.")
    else:
        print(f"{args.step} is not running.")
    return 0
