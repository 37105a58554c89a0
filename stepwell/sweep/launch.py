"""Runs `stepwell sweep` from end to end: reads the file, applies the flags, runs, and prints results."""

import functools
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from executor import UsageError
from executor.api import Settings
from executor.api.config import Exact, digest, parse_assignments, plain, restart_if_stale, untyped
from executor.api.session import (
    CostReport,
    RerunChoice,
    Session,
    State,
    draw,
    open_session,
    plan_table,
    results,
    steps_as_json,
    tally,
)
from executor.cli.command_line import conclude, cost_as_json, json_output, settings_from
from executor.cli.debug import debug
from executor.cli.script_flags import debugs, newly_forced
from stepwell.sweep import summary
from stepwell.sweep.cost import estimate_cost
from stepwell.sweep.driver import SweepDriver
from stepwell.sweep.halving import RungResult
from stepwell.sweep.names import slug
from stepwell.sweep.readers.command_line import read_wandb_with_axes
from stepwell.sweep.readers.experiment import project_imports
from stepwell.sweep.readers.matrix_file import read_matrix
from stepwell.sweep.readers.wandb_file import WandbProgram, is_wandb_file, read_wandb
from stepwell.sweep.report import SweepReport
from stepwell.sweep.spec import MAX_MEMBERS, HalvingSpec, Sweep
from stepwell_common.text import listed, printable
from stepwell_common.yaml_file import read_yaml

_MAX_STEPS_SHOWN = 100


def launch(args: Namespace) -> int:
    overrides = parse_assignments(args.overrides) | ({"smoke": "true"} if args.smoke else {})
    each = Launch(args, overrides, RerunChoice(args.yes))
    with project_imports() as restore_imports:
        with json_output(args.json):  # An experiment may print as it is imported.
            each.read()
        restart_if_stale()
        with json_output(args.json) as emit:
            try:
                return each.run(restore_imports)
            finally:
                if each.document:
                    emit(each.document)


class Launch:
    """One launch of a sweep, from the command or from `run_sweep`. Call `read`, then `run`."""

    sweep: Sweep
    driver: SweepDriver
    session: Session

    def __init__(self, args: Namespace, overrides: Mapping[str, Any], answer: RerunChoice) -> None:
        self._args, self._overrides, self._answer = args, overrides, answer
        self._settings = settings_from(args)
        self.document: dict[str, Any] = {}  # What `--json` prints.
        self.has_debugged = False

    def read(self) -> None:
        self.sweep = _with_flags(_read(self._args, self._overrides), self._args)

    def run(self, restore_imports: Callable[[], None]) -> int:
        """Returns the exit status. `restore_imports` is called before the report, which needs our modules."""
        args, settings, sweep, in_code = self._args, self._settings, self.sweep, self._answer.in_code
        for note in sweep.notes:
            print(f"note: {printable(note)}", file=sys.stderr)
        is_narrowed = args.only or (not in_code and (args.force or args.debug))
        sweep = _freeze_search(sweep, settings) if is_narrowed else sweep
        driver = self.driver = SweepDriver(sweep, args.only)
        graph = driver.members.graph
        force = newly_forced(graph, args.force, lenient=True) if in_code else args.force
        if debugs(graph, args, lenient=in_code):
            self.has_debugged = True
            return debug(graph, args.debug, settings, force, self._answer, self.document.update)
        quote = functools.partial(_quote, sweep, settings, args.only, force)
        session = self.session = open_session(graph, settings, force, sweep.canary, self._answer, quote)
        report = SweepReport(driver, settings.store, _report_name(sweep, self._overrides, args.only))
        page = costs = status = None
        try:
            with session:
                if args.graph:
                    driver.run(session, dry_run=True)
                    print(draw(session.steps.values(), args.graph))
                    return 0
                costs = estimate_cost(driver, session, as_asked=not args.local) if args.dry_run else None
                status = _dry_run(driver, session, costs) if costs else _run(driver, session, report)
        finally:
            restore_imports()
            if report.was_live or not (args.dry_run or status is None):
                page = report.finish(session)
            if args.json:
                document = _as_json(driver, session) | {"report": page and str(page)}
                document["verdict"] = report.verdict and report.verdict.as_dict()
                self.document = costs.add_to(document) if costs else document | cost_as_json(session)
        if driver.selection_error and sweep.selection and sweep.selection.must_be_logged:
            raise driver.selection_error
        if driver.selection_error:
            print(f"note: {printable(str(driver.selection_error))}", file=sys.stderr)
        return status


def _read(args: Namespace, overrides: Mapping[str, Any]) -> Sweep:
    top = read_yaml(args.file, UsageError)
    if is_wandb_file(top):
        if key := next((key for key, raw in overrides.items() if isinstance(raw, Exact)), None):
            raise UsageError(f"A W&B sweep file takes only plain values, and {key} is not one.")
        return read_wandb_with_axes(lambda given: read_wandb(top, given, args.code, args.dry_run), overrides)
    if args.code:
        raise UsageError("--code is for W&B sweep files. In an experiment, write command(..., code=[...]).")
    return read_matrix(top, overrides)


def _with_flags(sweep: Sweep, args: Namespace) -> Sweep:
    if args.canary is not None:
        sweep = replace(sweep, canary=args.canary)
    if args.halving is False:
        sweep = replace(sweep, halving=None)
    elif args.halving and not sweep.halving:
        if isinstance(sweep.experiment, WandbProgram):
            raise UsageError(f"--halving needs brackets. Add early_terminate to {sweep.file}.")
        if not sweep.selection:
            raise UsageError(
                f"--halving needs a metric to rank by. Add `select: {{maximize: X}}` to {sweep.file}."
            )
        sweep = replace(sweep, halving=HalvingSpec(sweep.selection.rule))
    if args.trials is not None:
        if not sweep.search:
            raise UsageError(f"--trials is for a search, and {sweep.file} is a grid. Use --only.")
        if not 1 <= args.trials <= (most := MAX_MEMBERS // len(sweep.points)):
            raise UsageError(f"--trials must be from 1 to {most:,}.")
        sweep = replace(sweep, search=replace(sweep.search, trials=args.trials))
    return sweep


def _freeze_search(sweep: Sweep, settings: Settings) -> Sweep:
    """Replace an adaptive search by its trials so far, since --only and --force need known members."""
    if not (sweep.search and sweep.search.is_adaptive):
        return sweep
    driver = SweepDriver(sweep)
    with Session(driver.members.graph, settings) as session:
        driver.run(session, dry_run=True)
    return replace(sweep, points=driver.members.points, search=None)


def _quote(sweep: Sweep, settings: Settings, only: Sequence[str], force: Sequence[str]) -> CostReport:
    """Estimate the cost by a separate dry run, since only that shows which members are already pruned."""
    driver = SweepDriver(sweep, only)
    with Session(driver.members.graph, settings, force) as session:
        return estimate_cost(driver, session)


def _report_name(sweep: Sweep, overrides: Mapping[str, Any], only: Sequence[str]) -> str:
    """Name the report, so that a partial, smoke or overridden run does not overwrite the full sweep's."""
    is_smoke = untyped(overrides.get("smoke")) not in (None, False, 0)
    changed = {
        key: plain(raw.value) if isinstance(raw, Exact) else raw
        for key, raw in sorted(overrides.items())
        if key != "smoke"
    }
    variant = f".{slug(list(changed))}-{digest(changed)[:6]}" if changed else ""
    return sweep.name + variant + ".smoke" * is_smoke + ".only" * bool(only)


def _dry_run(driver: SweepDriver, session: Session, costs: CostReport) -> int:
    to_run = [step for step in session.steps.values() if step.state is State.PLANNED]
    if 0 < len(to_run) <= _MAX_STEPS_SHOWN:
        print(plan_table(to_run), end="\n\n")
    print(printable(summary.header(driver.sweep.name, driver.members)))
    print(f"\n{summary.members_table(driver.members, session.steps)}\n\n{costs.text()}\n")
    sweep = driver.sweep
    if sweep.halving and not driver.winner:
        rungs = listed(map(str, sweep.halving.rungs), 3)
        print(
            f"Halving will keep {sweep.halving.keep:.0%} of the groups at each of {rungs}, so less will run."
        )
    if sweep.selection and sweep.selection.winner_only and not driver.winner:
        print(f"Only the winner will run {', '.join(entry.text() for entry in sweep.selection.winner_only)}.")
    if sweep.search and sweep.search.is_adaptive and not driver.winner:
        print(f"The search will choose further trials, up to {sweep.search.trials:,} in all, unquoted.")
    print(tally(session.steps.values()))
    costs.check()
    return 0


def _run(driver: SweepDriver, session: Session, report: SweepReport) -> int:
    def update_report() -> None:
        if report.was_live or session.steps.planned():
            report.keep_current()

    def show(result: RungResult) -> None:
        update_report()
        halving = driver.sweep.halving
        if halving and (text := summary.round_text(result, halving.rule, session.steps)):
            print(f"\n{printable(text)}\n", flush=True)

    print(printable(summary.header(driver.sweep.name, driver.members)), flush=True)
    report.print_path()
    try:
        driver.run(session, dry_run=False, on_round=show, on_registered=update_report)
    finally:
        report.stop_updates()  # Before the session publishes its runs, which an update also does.
    if driver.ranking and driver.sweep.selection:
        print(f"\n{printable(summary.ranking_text(driver, driver.sweep.selection.rule))}")
    chosen = driver.winner.members if driver.winner else [] if driver.ranking else driver.members.all
    if shown := results([session.steps[hash] for hash in dict.fromkeys(h for m in chosen for h in m.steps)]):
        print(f"\n{shown}")
    print()
    return conclude(session)


def _as_json(driver: SweepDriver, session: Session) -> dict[str, Any]:
    scrubbed = [member.scrubbed() for member in driver.members.all]
    return {
        "steps": steps_as_json(session.steps.values(), session.ledger.files),
        "members": summary.members_as_json(driver.members, session.steps, scrubbed),
        "ranking": summary.ranking_as_json(driver.ranking),
        "winner": driver.winner and driver.winner.key,
    }
