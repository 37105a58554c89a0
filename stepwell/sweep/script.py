"""`run_sweep`: a sweep from Python, whose winner can feed the next stage."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from executor import Step
from executor.api.config import Exact, map_steps, parse_assignments
from executor.api.session import RerunChoice, Session
from executor.cli.command_line import escape_unprintable, json_output, raise_if_failed
from executor.cli.script_flags import flags_with
from stepwell.sweep.driver import SweepDriver
from stepwell.sweep.launch import Launch
from stepwell.sweep.readers.experiment import project_imports
from stepwell_common.raw_yaml import Quoted


@dataclass(frozen=True)
class SweepMember:
    name: str
    config: Any  # As `build` was given it.
    steps: Any  # As `build` returned them. Those that are finished have their outputs.


@dataclass(frozen=True)
class SweepResult:
    members: list[SweepMember]
    winners: list[SweepMember]  # The best group: a member for each seed, in the file's order.

    @property
    def winner(self) -> SweepMember | None:
        """The best group's first member, not its luckiest. None if the file has no `select`."""
        return next(iter(self.winners), None)


def run_sweep(
    file: str | os.PathLike[str],
    /,
    *overrides: str | Mapping[str, Any],
    store: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    budget: float | None = None,
    only: Sequence[str] = (),
    yes: bool = False,
    keep: bool = False,
    **values: Any,
) -> SweepResult:
    """Run a sweep's file as `stepwell sweep` does, and return its members and its winner.

    Override a field with "key=value", a mapping or a keyword. In the last two, the value may be any object,
    such as a step of an earlier winner. In a script, its launch flags hold too, and take precedence.
    """
    escape_unprintable()
    flags = flags_with(store=store and os.fspath(store), workers=workers, budget=budget)
    own = {"file": Path(file), "only": [only] if isinstance(only, str) else list(only), "code": []}
    args = Namespace(**vars(flags) | own | dict.fromkeys(["halving", "canary", "trials"]))
    assignments: dict[str, Any] = {}
    for each in (*overrides, values):
        assignments |= parse_assignments([each]) if isinstance(each, str) else _as_typed(each)
    launch = Launch(args, assignments, RerunChoice(yes or args.yes, keep, in_code=True))
    with json_output(args.json) as emit:
        with project_imports(keep_path=True) as restore_imports:
            launch.read()
            status = launch.run(restore_imports)
        if launch.has_debugged or (args.dry_run and launch.session.steps.planned()):
            emit(launch.document)
            print("The script stops here, since what follows may need these results.", file=sys.stderr)
            sys.exit(status)
    raise_if_failed(launch.session)
    return _result(launch.driver, launch.session)


def _as_typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Write plain values as on a command line, so that they are read as their fields' types."""

    def typed(value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return Quoted(os.fspath(value))
        try:
            return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_json)
        except (TypeError, ValueError):
            return Exact(value)

    return {key: typed(value) for key, value in values.items()}


def _as_json(value: Any) -> Any:
    """An axis is often a `range`, NumPy's numbers, or a list of paths."""
    if isinstance(value, range):
        return list(value)
    return value.tolist() if type(value).__module__ == "numpy" else os.fspath(value)


def _result(driver: SweepDriver, session: Session) -> SweepResult:
    def finished(step: Step) -> Step:
        return replace(step, output=session.steps[session.graph.hashes[step]].output)

    members = {
        name: SweepMember(name, config, map_steps(steps, finished))
        for name, (config, steps) in driver.members.built.items()
    }
    winners = [members[member.name] for member in driver.winner.members] if driver.winner else []
    return SweepResult(list(members.values()), winners)
