"""`stepwell report`: write an HTML page that compares runs, and its figures."""

import contextlib
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from analysis import AnalysisError, Question
from analysis.report.live import Watcher, end_updates
from analysis.report.write import Report, page_path, write_study
from analysis.study.groups import Study, make_study
from executor.cli import flags
from stepwell.commands.questions import add_question_flags, add_repeated, load_runs, load_study, print_result
from stepwell_common.text import count, printable

if TYPE_CHECKING:
    from analysis.report.downsampling import CurveCache


def add_arguments(parser: ArgumentParser) -> None:
    add_question_flags(parser)
    parser.add_argument(
        "--out", default="report.html", metavar="X.html", help="X_selection.json goes beside it"
    )
    parser.add_argument("--title", default="")
    parser.add_argument("--watch", action="store_true", help="rewrite the page as runs go on, until Ctrl-C")
    parser.add_argument(
        "--figures", type=Path, metavar="FOLDER", help="also write figures, their data and the ranking here"
    )
    add_repeated(parser, "--metric", metavar="NAME", help="a metric or glob whose curves --figures draws")
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:
    if args.metric and not args.figures:
        raise AnalysisError("--metric chooses the curves of --figures. Add --figures FOLDER.")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin as NumPy loads, and get no work.
    if args.watch:
        study, written = _watch(args)
    else:
        study = load_study(args)
        written = write_study(study, args.out)
    lines = [*(f"! {notice}" for notice in written.notices), f"{written.verdict.headline}."]
    lines.append(f"Wrote {written.page} and {written.selection}")
    document: dict[str, object] = {"report": str(written.page), "selection": str(written.selection)}
    if args.figures:
        from analysis.report.figures import write_figures

        files = write_figures(study, written.verdict, args.figures, args.metric)
        document["figures"] = list(map(str, files))
        lines.append(f"Wrote {count(len(files), 'file')} in {args.figures}")
    print_result(args, document, "\n".join(lines))
    return 0


def _watch(args: Namespace) -> tuple[Study, Report]:
    """Update the page until Ctrl-C or SIGTERM, and then write one that stands alone."""
    from stepwell.sweep.progress import with_progress

    page = page_path(args.out)
    cache: CurveCache = {}
    stores: list[str] = []

    def write(live: "CurveCache | None") -> tuple[Study, Report]:
        stores.clear()
        runs, question = load_runs(args, on_source=stores.append)
        runs, progress = with_progress(runs, stores)
        study = make_study(runs, question)
        return study, write_study(study, page, progress=progress, live=live)

    def update() -> str:
        try:
            return write(cache)[1].revision
        except AnalysisError:
            if watcher.revision is None:  # There is a page to open even before there is a run.
                watcher.revision = write_study(Study(Question(title=args.title)), page, live=cache).revision
            raise

    def say(text: str) -> None:
        print(printable(text), file=sys.stderr if args.json else sys.stdout, flush=True)

    watcher = Watcher(page, update, stores, lambda problem: say(f"Waiting: {problem}"))
    say(f"Keeping {page} current. An open page follows along. Press Ctrl-C to stop.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        watcher.run()
    try:
        return write(None)
    except AnalysisError:
        end_updates(page, None)
        raise
