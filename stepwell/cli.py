"""The `stepwell` command."""

import argparse
import io
import sys
from typing import NoReturn

from analysis import AnalysisError
from executor import UsageError, flags
from executor.command_line import exit_status
from stepwell import analysis_commands, store_commands, sweep


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot write must not end a sweep.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="stepwell", description="Run sweeps, look into a store, and compare runs.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (sweep, store_commands, analysis_commands):
        module.add_commands(commands)
    sys.exit(exit_status(_run, flags.parse(parser)))


def _run(args: argparse.Namespace) -> int:
    try:
        return args.run(args)
    except AnalysisError as error:
        raise UsageError(str(error)) from None
