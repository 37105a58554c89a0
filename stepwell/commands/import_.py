"""`stepwell import`: add other tools' logs to an archive."""

from argparse import ArgumentParser, Namespace

from analysis.errors import counted
from analysis.importing import import_files
from analysis.terminal import columns
from executor.cli import flags
from stepwell.commands.questions import answer


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--out", required=True, metavar="DIR", help="the archive")
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:

    runs = import_files(args.files, args.out)
    document = [
        {"id": run.id, "name": run.name, "state": run.state, "history_rows": len(run.rows)} for run in runs
    ]
    listing = columns([[run.name, run.state, counted(len(run.rows), "row")] for run in runs])
    answer(args, {"runs": document}, f"{listing}\nImported {counted(len(runs), 'run')} into {args.out}")
    return 0
