"""The flags that scripts and the `stepwell` command share."""

import argparse


def add_store_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", metavar="URL", help="a folder or bucket (default: outputs)")


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document, and all else to stderr")


def add_graph_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--graph", action="store_const", const="text", help="draw the plan, and stop")
    parser.add_argument(
        "--mermaid", action="store_const", const="mermaid", dest="graph", help="the same, for Mermaid"
    )


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="set a field of the config")
    add_store_flag(parser)
    parser.add_argument("--workers", type=int, metavar="N", help="steps at a time (default: one a processor)")
    parser.add_argument("--dry-run", action="store_true", help="say what would run, why and at what cost")
    parser.add_argument(
        "--budget",
        type=float,
        metavar="USD",
        help="refuse a launch quoted above this, and pause one that spends it",
    )
    parser.add_argument(
        "--force",
        action="append",
        default=[],
        metavar="NAME",
        help="rerun a step, a function or a glob of them, and what is built on it if its output changes",
    )
    parser.add_argument(
        "--debug", metavar="STEP", help="run one step here, where breakpoint() works and an error opens pdb"
    )
    parser.add_argument("--yes", action="store_true", help="do not ask before redoing work after an edit")
    add_graph_flags(parser)
    parser.add_argument("--detach", action="store_true", help="return at once, and run in the background")
    parser.add_argument(
        "--local", action="store_true", help="run on this machine, whatever regions are set up"
    )
    add_json_flag(parser)


def parse(parser: argparse.ArgumentParser, argv: list[str] | None = None) -> argparse.Namespace:
    """Parse a command line in which overrides may stand before, between and after the flags."""
    args, rest = parser.parse_known_args(argv)
    takes_overrides = hasattr(args, "overrides")
    if unknown := [word for word in rest if word.startswith("-") or not takes_overrides]:
        hint = " To set a field, write key=value, without dashes." if takes_overrides else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}.{hint}")
    if takes_overrides:
        args.overrides += rest
    if getattr(args, "graph", None):
        args.dry_run = True
    if getattr(args, "debug", None) and args.detach:
        parser.error("--debug needs the terminal, and --detach gives it up. Remove one.")
    return args
