"""`stepwell compare`: find where two runs diverge, and check gates."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from analysis.archive.reader import read_archive
from analysis.compare import gates
from analysis.compare.diff import compare, pick_run
from analysis.importers.files import read_files
from analysis.runs.run import Run
from analysis.study.question import read_sources
from analysis.terminal import comparison_text
from executor.api import load_settings, refresh_runs
from executor.cli import flags
from stepwell.commands.questions import print_result

GATE_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


def add_arguments(parser: ArgumentParser) -> None:
    forms = "a run's name in the store, SOURCE:NAME, a run's folder, or logs that `import` takes"
    parser.add_argument("a", metavar="A", help=f"the baseline: {forms}")
    parser.add_argument("b", metavar="B", help="the candidate")
    parser.add_argument("--store", metavar="URL", help="the store or archive in which to look up plain names")
    parser.add_argument(
        "--gates", type=Path, metavar="FILE", help="exit 0 on pass, 1 on fail, 3 if inconclusive"
    )
    parser.add_argument("--out", metavar="X.html", help="also write a page with the curves overlaid")
    parser.add_argument("--examples", metavar="METRIC", help="list the examples that differ most in this")
    flags.add_json_flag(parser)


def run(args: Namespace) -> int:
    limits = gates.read_gates(args.gates) if args.gates else []
    found = compare(_find_run(args.a, args.store), _find_run(args.b, args.store), args.examples)
    outcomes = [gates.apply_gate(gate, found) for gate in limits]
    text = comparison_text(found, outcomes)
    if args.out:
        from analysis.report.comparison import write_comparison

        text += f"\n\nWrote {write_comparison(found, outcomes, args.out).page}"
    results = [vars(o) | {"gate": str(o.gate), "metric": o.gate.metric} for o in outcomes]
    verdict = gates.overall_status(outcomes) if outcomes else None
    print_result(args, found.as_dict() | {"gates": results, "verdict": verdict}, text)
    return GATE_EXIT_STATUS[verdict or "pass"]


def _find_run(reference: str, store: str | None) -> Run:
    name: str | None
    source, _, name = reference.rpartition(":")
    if Path(reference).exists() or name.startswith("//"):
        source, name = reference, None
    elif not source:
        source, name = (reference, None) if "/" in reference else (store or load_settings().store, reference)
    return pick_run(_read(source), name, source)


def _read(source: str) -> list[Run]:
    if Path(source).is_dir():
        refresh_runs(source)
        if runs := read_archive(source):
            return runs
    elif not Path(source).is_file() or source.endswith((".yaml", ".yml")):
        return read_sources([source], refresh_runs)[0]
    return [run.as_run(source) for run in read_files([source])]
