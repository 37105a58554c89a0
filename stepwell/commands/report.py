"""`stepwell report`: an HTML page that compares runs."""

from argparse import ArgumentParser, Namespace

from analysis.report import write_study
from executor.cli import flags
from stepwell.commands.questions import add_question, answer, study_of


def add_arguments(parser: ArgumentParser) -> None:
    add_question(parser)
    parser.add_argument(
        "--out", default="report.html", metavar="X.html", help="X_selection.json goes beside it"
    )
    parser.add_argument("--title", default="")
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:

    written = write_study(study_of(args), args.out)
    lines = [*(f"! {notice}" for notice in written.notices), f"{written.verdict.headline}."]
    lines.append(f"Wrote {written.page} and {written.selection}")
    answer(args, {"report": str(written.page), "selection": str(written.selection)}, "\n".join(lines))
    return 0
