"""The arguments that the commands over a store share."""

from argparse import ArgumentParser

from executor.cli import flags


def add_store_arguments(parser: ArgumentParser) -> None:
    flags.add_store_flag(parser)
    flags.add_json_flag(parser)


def add_step_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("step", help="a name, or the start of a hash")
    add_store_arguments(parser)
