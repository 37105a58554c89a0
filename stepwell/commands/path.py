"""`stepwell path`: print where a finished output is."""

from argparse import Namespace

from executor.api import Store
from stepwell.commands.arguments import add_step_arguments
from stepwell_common.strict_json import strict_json

add_arguments = add_step_arguments


def run(args: Namespace) -> int:
    path = Store(args.store).path(args.step)
    print(strict_json({"path": path}) if args.json else path)
    return 0
