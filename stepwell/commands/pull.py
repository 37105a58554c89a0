"""`stepwell pull`: copy a W&B project's runs into an archive."""

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter

from analysis import AnalysisError
from analysis.pull.project import PullResult
from analysis.pull.project import pull as pull_project
from analysis.runs.filters import Condition
from executor.cli import flags
from stepwell.commands.questions import CONDITION_HELP, add_repeated, print_result
from stepwell_common.text import count, printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("project", metavar="ENTITY/PROJECT")
    parser.add_argument("--out", required=True, metavar="DIR", help="the archive")
    for field in ("name", "tag", "group", "state"):
        text = f"only runs with this {field}; takes *, and may be repeated to allow several"
        parser.add_argument(f"--{field}", action="append", help=text)
    add_repeated(parser, "--where", "--config", metavar="CONDITION", help=CONDITION_HELP)
    parser.add_argument("--no-files", action="store_true", help="list the runs' files without fetching them")
    parser.add_argument("--workers", type=int, default=8, metavar="N", help="runs fetched at once (8)")
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:
    if args.workers < 1:
        raise AnalysisError("--workers must be at least 1.")
    fields = {"name": args.name, "tags": args.tag, "group": args.group, "state": args.state}
    where = [Condition(f"run.{key}", "=", tuple(values)) for key, values in fields.items() if values]
    where += map(Condition.parse, args.where)
    tally: Counter[str] = Counter()

    def show_progress(run: PullResult, total: int) -> None:
        tally[run.status] += 1
        remarks = [run.error, run.warning, *(f"{e['name']}: {e['error']}" for e in run.file_errors)]
        line = f"[{tally.total()}/{total}] {run.status:9} {run.name}"
        print(printable("\n    ".join(filter(None, [line, *remarks]))), file=sys.stderr, flush=True)

    pulled = pull_project(
        args.project, args.out, tuple(where), not args.no_files, args.workers, show_progress
    )
    counts = [f"{runs} {status}" for status, runs in sorted(tally.items())]
    if file_errors := sum(len(run.file_errors) for run in pulled):
        counts.append(count(file_errors, "file error"))
    summary = f"{count(len(pulled), 'run')} of {args.project} in {args.out}: {', '.join(counts)}"
    print_result(args, {"runs": [vars(run) for run in pulled]}, summary)
    return 1 if tally["failed"] or file_errors else 0
