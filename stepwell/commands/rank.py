"""`stepwell rank`: groups of runs, best first."""

from argparse import ArgumentParser, Namespace

from analysis import AnalysisError
from analysis.noise import judge
from analysis.notices import notices
from analysis.report import ranking_record
from analysis.run import last_step
from analysis.terminal import ranking_text
from executor.cli import flags
from stepwell.commands.questions import add_question, answer, study_of


def add_arguments(parser: ArgumentParser) -> None:
    add_question(parser)
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:

    study = study_of(args)
    if study.rule is None:
        raise AnalysisError("Name the metric to rank by, with --maximize or --minimize.")
    lengths = {run: run.last_step or last_step(run.curves()) for run in study.runs}
    verdict, found = judge(study), notices(study, lengths)
    answer(args, ranking_record(study, verdict, found), ranking_text(study, verdict, found))
    return 0
