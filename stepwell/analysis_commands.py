"""The commands `pull`, `import`, `report`, `rank` and `compare`.

Each imports `analysis` only when it runs, so that `stepwell --help` stays quick.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis.run import Run
    from analysis.study import Study

GATE_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
CONDITION_HELP = "such as lr=1e-5, seed=0,2, steps>=100, tags!=debug or a name pattern; may be repeated"


def add_commands(commands: Any) -> None:
    def add(name: str, run: Any, summary: str) -> ArgumentParser:
        parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("--json", action="store_true", help="print one JSON document")
        parser.set_defaults(run=run)
        return parser

    parser = add("pull", pull, "Copy a W&B project's runs into an archive, or update it")
    parser.add_argument("project", metavar="ENTITY/PROJECT")
    parser.add_argument("--out", required=True, metavar="DIR", help="the archive")
    for field in ("name", "tag", "group", "state"):
        text = f"only runs with this {field}; takes *, and may be repeated to allow several"
        parser.add_argument(f"--{field}", action="append", help=text)
    _add_repeated(parser, "--where", "--config", metavar="CONDITION", help=CONDITION_HELP)
    parser.add_argument("--no-files", action="store_true", help="list the runs' files without fetching them")
    parser.add_argument("--workers", type=int, default=8, metavar="N", help="runs fetched at once (8)")

    parser = add(
        "import", import_, "Add .wandb logs, W&B exports, history tables or trainer states to an archive"
    )
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--out", required=True, metavar="DIR", help="the archive")

    parser = add("report", report, "Write an HTML report that compares runs")
    _add_question(parser)
    parser.add_argument(
        "--out", default="report.html", metavar="X.html", help="X_selection.json goes beside it"
    )
    parser.add_argument("--title", default="")

    _add_question(add("rank", rank, "Rank groups of runs by a final metric"))

    parser = add("compare", compare, "Hold run B against run A, step by step")
    forms = "a run's name in the store, SOURCE:NAME, a run's folder, or a file that `import` takes"
    parser.add_argument("a", metavar="A", help=f"the baseline: {forms}")
    parser.add_argument("b", metavar="B", help="the candidate")
    parser.add_argument("--store", metavar="URL", help="the store or archive in which to look up plain names")
    parser.add_argument(
        "--gates", type=Path, metavar="FILE", help="exit 0 on pass, 1 on fail, 3 if inconclusive"
    )
    parser.add_argument("--out", metavar="X.html", help="also write a page with the curves overlaid")


def _add_repeated(parser: ArgumentParser, *flags: str, **options: Any) -> None:
    parser.add_argument(*flags, action="append", default=[], **options)


def _add_question(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="an archive, a store or a report file")
    _add_repeated(parser, "--by", metavar="KEY", help="group by these config keys (default: by all settings)")
    for flag in ("maximize", "minimize"):
        parser.add_argument(f"--{flag}", metavar="METRIC", help="what to rank by")
        parser.add_argument(f"--then-{flag}", metavar="METRIC", help="what breaks a tie")
    _add_repeated(parser, "--where", metavar="CONDITION", help=f"keep runs that match: {CONDITION_HELP}")
    _add_repeated(parser, "--exclude", metavar="CONDITION", help="leave out runs that match")
    _add_repeated(
        parser, "--ignore", metavar="KEY", help="a config key in which runs of one group may differ"
    )


def _refresh(source: str) -> None:
    from stepwell.runs import refresh

    refresh(source)


def _study(args: Namespace) -> "Study":
    from analysis import Question, Rule
    from analysis.filters import Condition
    from analysis.question import read_sources
    from analysis.study import make_study

    def keys(values: list[str]) -> tuple[str, ...]:
        return tuple(key.strip() for value in values for key in value.split(",") if key.strip())

    goals = args.maximize, args.minimize, args.then_maximize, args.then_minimize
    asked = Question(
        by=keys(args.by),
        rule=Rule.of(*goals) if any(goals) else None,
        where=tuple(map(Condition.parse, args.where)),
        exclude=tuple((Condition.parse(text),) for text in args.exclude),
        ignore=keys(args.ignore),
        title=getattr(args, "title", ""),
    )
    runs, in_files = read_sources(args.sources, _refresh)
    return make_study(runs, in_files.amended(asked))


def _answer(args: Namespace, document: Any, text: str) -> None:
    from analysis.files import strict_json
    from analysis.terminal import printable

    encoding = sys.stdout.encoding or "utf-8"
    print(
        strict_json(document) if args.json else printable(text).encode(encoding, "replace").decode(encoding)
    )


def rank(args: Namespace) -> int:
    from analysis import AnalysisError
    from analysis.noise import judge
    from analysis.notices import notices
    from analysis.report import ranking_record
    from analysis.run import last_step
    from analysis.terminal import ranking_text

    study = _study(args)
    if study.rule is None:
        raise AnalysisError("Name the metric to rank by, with --maximize or --minimize.")
    lengths = {run: run.last_step or last_step(run.curves()) for run in study.runs}
    verdict, found = judge(study), notices(study, lengths)
    _answer(args, ranking_record(study, verdict, found), ranking_text(study, verdict, found))
    return 0


def report(args: Namespace) -> int:
    from analysis.report import write_study

    written = write_study(_study(args), args.out)
    lines = [*(f"! {notice}" for notice in written.notices), f"{written.verdict.headline}."]
    lines.append(f"Wrote {written.page} and {written.selection}")
    _answer(args, {"report": str(written.page), "selection": str(written.selection)}, "\n".join(lines))
    return 0


def compare(args: Namespace) -> int:
    from analysis import comparison, gates
    from analysis.terminal import comparison_text

    limits = gates.read_gates(args.gates) if args.gates else []
    found = comparison.compare(_find_run(args.a, args.store), _find_run(args.b, args.store))
    outcomes = [gates.apply_gate(gate, found) for gate in limits]
    text = comparison_text(found, outcomes)
    if args.out:
        from analysis.report.comparison import write_comparison

        text += f"\n\nWrote {write_comparison(found, outcomes, args.out).page}"
    results = [vars(o) | {"gate": str(o.gate), "metric": o.gate.metric} for o in outcomes]
    verdict = gates.overall(outcomes) if outcomes else None
    _answer(args, found.as_dict() | {"gates": results, "verdict": verdict}, text)
    return GATE_EXIT_STATUS[verdict or "pass"]


def _find_run(reference: str, store: str | None) -> "Run":
    from analysis.comparison import pick_run
    from analysis.importing import read_files
    from analysis.question import read_sources
    from executor.settings import load_settings

    name: str | None
    source, _, name = reference.rpartition(":")
    if Path(reference).exists() or name.startswith("//"):
        source, name = reference, None
    elif not source:
        source, name = (reference, None) if "/" in reference else (store or load_settings().store, reference)
    if Path(source).is_file() and not source.endswith((".yaml", ".yml")):
        return pick_run([run.as_run(source) for run in read_files([source])], name, source)
    return pick_run(read_sources([source], _refresh)[0], name, source)


def import_(args: Namespace) -> int:
    from analysis.errors import counted
    from analysis.importing import import_files
    from analysis.terminal import columns

    runs = import_files(args.files, args.out)
    document = [
        {"id": run.id, "name": run.name, "state": run.state, "history_rows": len(run.rows)} for run in runs
    ]
    listing = columns([[run.name, run.state, counted(len(run.rows), "row")] for run in runs])
    _answer(args, {"runs": document}, f"{listing}\nImported {counted(len(runs), 'run')} into {args.out}")
    return 0


def pull(args: Namespace) -> int:
    from collections import Counter

    from analysis import AnalysisError
    from analysis.errors import counted
    from analysis.filters import Condition
    from analysis.pull import Pulled
    from analysis.pull import pull as pull_project
    from analysis.terminal import printable

    if args.workers < 1:
        raise AnalysisError("--workers must be at least 1.")
    fields = {"name": args.name, "tags": args.tag, "group": args.group, "state": args.state}
    where = [Condition(f"run.{key}", "=", tuple(values)) for key, values in fields.items() if values]
    where += map(Condition.parse, args.where)
    tally: Counter[str] = Counter()

    def show_progress(run: Pulled, total: int) -> None:
        tally[run.status] += 1
        remarks = [run.error, run.warning, *(f"{e['name']}: {e['error']}" for e in run.file_errors)]
        line = f"[{tally.total()}/{total}] {run.status:9} {run.name}"
        print(printable("\n    ".join(filter(None, [line, *remarks]))), file=sys.stderr, flush=True)

    pulled = pull_project(
        args.project, args.out, tuple(where), not args.no_files, args.workers, show_progress
    )
    counts = [f"{count} {status}" for status, count in sorted(tally.items())]
    if file_errors := sum(len(run.file_errors) for run in pulled):
        counts.append(counted(file_errors, "file error"))
    summary = f"{counted(len(pulled), 'run')} of {args.project} in {args.out}: {', '.join(counts)}"
    _answer(args, {"runs": [vars(run) for run in pulled]}, summary)
    return 1 if tally["failed"] else 0
