"""What the analysis commands share: the flags that filter, group and rank runs, and printing."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from analysis import Question, Rule, Run
from analysis.ranking import RULE_OPTIONS
from analysis.runs.filters import Condition
from analysis.study.groups import Study, make_study
from analysis.study.question import read_sources
from stepwell_common.strict_json import strict_json
from stepwell_common.text import printable

CONDITION_HELP = "such as lr=1e-5, seed=0,2, steps>=100, tags!=debug or a name pattern; may be repeated"


def add_repeated(parser: ArgumentParser, *flags: str, **options: Any) -> None:
    parser.add_argument(*flags, action="append", default=[], **options)


def add_question_flags(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="an archive, a store or a report file")
    add_repeated(parser, "--by", metavar="KEY", help="group by these config keys (default: by all settings)")
    for option in RULE_OPTIONS:
        purpose = "what breaks a tie" if option.startswith("then") else "what to rank by"
        parser.add_argument(f"--{option.replace('_', '-')}", metavar="METRIC", help=purpose)
    add_repeated(parser, "--where", metavar="CONDITION", help=f"keep runs that match: {CONDITION_HELP}")
    add_repeated(parser, "--exclude", metavar="CONDITION", help="leave out runs that match")
    add_repeated(parser, "--ignore", metavar="KEY", help="a config key in which runs of one group may differ")


def load_study(args: Namespace) -> Study:
    return make_study(*load_runs(args))


def load_runs(args: Namespace, on_source: Callable[[str], object] = str) -> tuple[list[Run], Question]:
    """Read the sources and the question. `on_source` is told of each archive or store."""

    def refresh(source: str) -> None:
        on_source(source)
        refresh_if_a_store(source)

    def keys(values: list[str]) -> tuple[str, ...]:
        return tuple(key.strip() for value in values for key in value.split(",") if key.strip())

    goals = {option: getattr(args, option) for option in RULE_OPTIONS}
    asked = Question(
        by=keys(args.by),
        rule=Rule.of(**goals) if any(goals.values()) else None,
        where=tuple(map(Condition.parse, args.where)),
        exclude=tuple((Condition.parse(text),) for text in args.exclude),
        ignore=keys(args.ignore),
        title=getattr(args, "title", ""),
    )
    runs, in_files = read_sources(args.sources, refresh)
    return runs, in_files.merged_with(asked)


def refresh_if_a_store(source: str) -> None:
    if "://" in source or os.path.isdir(os.path.expanduser(f"{source}/records")):
        from executor.api import refresh_runs  # A tenth of the time of an archive's report.

        refresh_runs(source)


def print_result(args: Namespace, document: Any, text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(
        strict_json(document) if args.json else printable(text).encode(encoding, "replace").decode(encoding)
    )
