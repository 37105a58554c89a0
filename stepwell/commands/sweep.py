"""`stepwell sweep`: run the members of a matrix file or a W&B sweep file."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from executor.cli import flags
from stepwell.sweep.launch import launch


def add_arguments(parser: ArgumentParser) -> None:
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


def run(args: Namespace) -> int:
    return launch(args)
