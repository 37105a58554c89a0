"""`stepwell import`: add other tools' logs to an archive."""

import sys
from argparse import ArgumentParser, Namespace

from analysis.importers.files import import_files
from executor.cli import flags
from stepwell.commands.questions import add_repeated, print_result
from stepwell_common.text import count, printable, table

ROLES = ("setting", "metric")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="PATH", help="a log file, or a folder of logs")
    parser.add_argument("--out", required=True, metavar="DIR", help="the archive")
    for role in ROLES:
        add_repeated(parser, f"--{role}", metavar="COLUMN", help=f"in a table of runs, read this as a {role}")
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:
    roles = {column: role for role in ROLES for column in getattr(args, role)}
    runs = import_files(args.files, args.out, roles)
    for note in dict.fromkeys(run.note for run in runs if run.note):
        print(f"note: {printable(note)}", file=sys.stderr)
    document = [run.as_dict() for run in runs]
    listing = table([[run.name, run.known_state, count(len(run.rows), "row")] for run in runs])
    print_result(args, {"runs": document}, f"{listing}\nImported {count(len(runs), 'run')} into {args.out}")
    return 0
