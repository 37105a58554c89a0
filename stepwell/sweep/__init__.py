"""`stepwell sweep`: many configs of one experiment, run as one graph.

A file (`matrix_file` or `wandb_file`) is read into a `spec.Sweep`. The `roster` turns its cells into named
members of one graph, and the `driver` runs them, through `halving` and `search` where the file asks.
The driver remembers nothing: each decision is made again, in the same way, from what the store holds.

This module has only the flags, so that `stepwell --help` imports none of that.
"""

from argparse import BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from executor import flags


def add_commands(commands: Any) -> None:
    summary = "Run the members of a matrix file or a W&B sweep file"
    parser = commands.add_parser("sweep", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("file", type=Path, metavar="SWEEP.yaml")
    flags.add_launch_flags(parser)
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="MEMBERS",
        help="pick members by name, by a glob of names, or by value as in lr=1e-5,seed=0; may be repeated",
    )
    parser.add_argument("--smoke", action="store_true", help="the same as smoke=true")
    parser.add_argument(
        "--halving",
        action=BooleanOptionalAction,
        help="stop the weaker groups early (default: as in the file)",
    )
    parser.add_argument(
        "--canary", action=BooleanOptionalAction, help="let one member prove each step first (default: yes)"
    )
    parser.add_argument("--trials", type=int, metavar="N", help="how many settings a search tries")
    parser.add_argument(
        "--code",
        action="append",
        default=[],
        metavar="PATH",
        help="a further file or folder that the program of a W&B sweep file depends on",
    )
    parser.set_defaults(run=_run)


def _run(args: Namespace) -> int:
    from stepwell.sweep.launch import launch

    return launch(args)
