"""`stepwell import`: add other tools' logs to an archive."""

from argparse import ArgumentParser, Namespace

from analysis.importers.files import import_files
from executor.cli import flags
from stepwell.commands.questions import print_result
from stepwell_common.text import count, table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--out", required=True, metavar="DIR", help="the archive")
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:
    runs = import_files(args.files, args.out)
    document = [run.as_dict() for run in runs]
    listing = table([[run.name, run.state, count(len(run.rows), "row")] for run in runs])
    print_result(args, {"runs": document}, f"{listing}\nImported {count(len(runs), 'run')} into {args.out}")
    return 0
