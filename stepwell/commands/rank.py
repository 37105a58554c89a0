"""`stepwell rank`: rank groups of runs by a final metric."""

from argparse import ArgumentParser, Namespace

from analysis import AnalysisError
from analysis.report.write import ranking_as_json
from analysis.runs.run import last_step
from analysis.study.notices import find_notices
from analysis.study.significance import make_verdict
from analysis.terminal import ranking_text
from executor.cli import flags
from stepwell.commands.questions import add_question_flags, load_study, print_result


def add_arguments(parser: ArgumentParser) -> None:
    add_question_flags(parser)
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:
    study = load_study(args)
    if study.rule is None:
        raise AnalysisError("Name the metric to rank by, with --maximize or --minimize.")
    lengths = {run: run.last_step or last_step(run.curves()) for run in study.runs}
    verdict, found = make_verdict(study), find_notices(study, lengths)
    document = args.json and ranking_as_json(study, verdict, found)
    print_result(args, document, ranking_text(study, verdict, found))
    return 0
