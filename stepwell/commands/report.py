"""`stepwell report`: write an HTML page that compares runs."""

from argparse import ArgumentParser, Namespace

from analysis.report.write import write_study
from executor.cli import flags
from stepwell.commands.questions import add_question_flags, load_study, print_result


def add_arguments(parser: ArgumentParser) -> None:
    add_question_flags(parser)
    parser.add_argument(
        "--out", default="report.html", metavar="X.html", help="X_selection.json goes beside it"
    )
    parser.add_argument("--title", default="")
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:
    written = write_study(load_study(args), args.out)
    lines = [*(f"! {notice}" for notice in written.notices), f"{written.verdict.headline}."]
    lines.append(f"Wrote {written.page} and {written.selection}")
    print_result(args, {"report": str(written.page), "selection": str(written.selection)}, "\n".join(lines))
    return 0
