"""The two ways to run steps: `main` for scripts, and `run` for notebooks and tests."""

import argparse
import dataclasses
import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from executor.cli import flags
from executor.cli.command_line import (
    conclude,
    cost_as_json,
    escape_unprintable,
    exit_status,
    json_output,
    raise_if_failed,
    settings_from,
)
from executor.cli.debug import debug
from executor.cli.script_flags import debugs, flags_with, newly_forced
from executor.config.overrides import override, parse_assignments
from executor.declare.arguments import is_instance_of_dataclass, plain, type_hints
from executor.declare.steps import Step, StepFunction
from executor.driver.budget.report import CostReport
from executor.driver.display.graph import draw
from executor.driver.display.summary import plan_table, print_warnings, results, steps_as_json, tally
from executor.driver.inspection import open_session
from executor.driver.reruns.prompt import RerunChoice
from executor.driver.session import Session
from executor.errors import UsageError
from executor.identity.graph import Graph, children_of, map_steps, steps_in
from executor.identity.snapshot import restart_if_stale
from executor.plan.state import State
from executor.store.artifacts import Artifact
from executor.store.launches import Member
from stepwell_common import secrets


def run[T](
    steps: T,
    store: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    force: Sequence[str] = (),
    budget: float | None = None,
    yes: bool = False,
    keep: bool = False,
) -> T:
    """Finish `steps` (a step, or a list, dict or dataclass of them), and return the same shape, finished.

    In a script, the launch flags on its command line hold too, and take precedence.
    """
    escape_unprintable()
    graph, args = Graph(), flags_with(store=store and os.fspath(store), workers=workers, budget=budget)
    targets, settings = graph.add(steps_in(steps)), settings_from(args)
    forced = [*([force] if isinstance(force, str) else force), *newly_forced(graph, args.force, lenient=True)]
    answer = RerunChoice(yes or args.yes, keep, in_code=True)
    if debugs(graph, args, lenient=True):
        with json_output(args.json) as emit:
            sys.exit(debug(graph, args.debug, settings, forced, answer, emit))
    with json_output(args.json) as emit, open_session(graph, settings, forced, answer=answer) as session:
        session.plan(targets)
        name = graph.nodes[targets[-1]].name
        members = _members(graph, steps, name, config=None)
        if not args.dry_run:
            session.register(name, members)
            session.execute(targets)
            print_warnings(session.steps.values())
        elif session.steps.planned():
            emit(_as_json(session, _show_plan(session, members, args)))
            print("The script stops here, since what follows may need these results.", file=sys.stderr)
            sys.exit(0)
        else:
            print(tally(session.steps.values()))
    raise_if_failed(session)
    return map_steps(
        steps, lambda step: dataclasses.replace(step, output=session.steps[graph.hashes[step]].output)
    )


def main(steps: Any, config: Any = None) -> NoReturn:
    """Read the command line, run, and exit.

    `main(steps)` runs a step, or a list, dict or dataclass of them. `main(build, config)` applies the
    `key=value` overrides to the dataclass `config`, and runs the steps that `build(config)` returns.
    """
    caller = sys._getframe(1).f_globals
    if "get_ipython" in caller and "__file__" not in caller:
        raise UsageError("main is for scripts, and reads a command line. In a notebook, call run(steps).")
    if caller.get("__name__") == "__main__":
        restart_if_stale()
        gc.set_threshold(50_000)  # Nearly all that a driver makes lives to the end, and it runs no step.
    secrets.mask_terminal()
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__, allow_abbrev=False)
    flags.add_launch_flags(parser)
    if is_instance_of_dataclass(config):
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        parser.epilog = "fields:\n" + "\n".join(
            f"  {key}={value}".replace("%", "%%") for key, value in secrets.scrub(plain(config)).items()
        )
    sys.exit(exit_status(lambda args: _launch(steps, config, args), flags.parse(parser)))


def default_config(build: Callable[..., Any]) -> Any:
    """The config that `build` starts from: its argument's default, or else that argument's dataclass."""
    body = build.body if isinstance(build, StepFunction) else build
    signature = build.signature if isinstance(build, StepFunction) else inspect.signature(build)
    parameter, *others = [*signature.parameters.values(), None]
    if parameter and all(other is None or other.default is not other.empty for other in others):
        if is_instance_of_dataclass(parameter.default):
            return parameter.default
        if dataclasses.is_dataclass(hint := type_hints(body).get(parameter.name)):
            return hint
    name = getattr(build, "__name__", "build")
    raise UsageError(f"{name} must take one dataclass, as in def {name}(config: Config), and return steps.")


def _launch(steps: Any, config: Any, args: argparse.Namespace) -> int:
    with json_output(args.json) as emit:
        settings = settings_from(args)
        shape, config = _built(steps, config, parse_assignments(args.overrides))
        graph = Graph()
        targets = _targets(graph, shape)
        if debugs(graph, args):
            return debug(graph, args.debug, settings, args.force, RerunChoice(args.yes), emit)
        with open_session(
            graph, settings, newly_forced(graph, args.force), answer=RerunChoice(args.yes)
        ) as session:
            session.plan(targets)
            states, name, costs = session.steps.values(), Path(sys.argv[0]).stem, None
            members = _members(graph, shape, " ".join([name, *args.overrides]), config)
            try:
                if args.dry_run:
                    if costs := _show_plan(session, members, args):
                        costs.check()
                    return 0
                session.register(name, members)
                if any(each.state is State.PLANNED for each in states):
                    print(tally(states), flush=True)
                session.execute(targets)
                if shown := results(states):
                    print(f"\n{shown}\n")
                return conclude(session)
            finally:
                if args.json:
                    emit(_as_json(session, costs))


def _show_plan(session: Session, members: list[Member], args: argparse.Namespace) -> CostReport | None:
    """Print what `--dry-run` or `--graph` asks for."""
    states = session.steps.values()
    if args.graph:
        print(draw(states, args.graph))
        return None
    members = [member.scrubbed() for member in members]
    costs = CostReport(session.quoter, session.steps, members, as_asked=not args.local)
    print(plan_table(states), costs.text(), tally(states), sep="\n\n")
    return costs


def _as_json(session: Session, costs: CostReport | None) -> dict[str, Any]:
    document = {"steps": steps_as_json(session.steps.values(), session.ledger.files)}
    return costs.add_to(document) if costs else document | cost_as_json(session)


def _built(steps: Any, config: Any, assignments: dict[str, str]) -> tuple[Any, Any]:
    if not callable(steps) or (config is None and isinstance(steps, StepFunction)):
        if assignments or config is not None:
            raise UsageError(
                "This script has no config to override. End it with main(build, config) to give it one."
            )
        return steps, None
    config = default_config(steps) if config is None else config
    if not dataclasses.is_dataclass(config):
        raise UsageError(f"The config given to main must be a dataclass, not a {type(config).__name__}.")
    if assignments or isinstance(config, type):
        config = override(config, assignments)
    secrets.remember(plain(config))
    return steps(config), config


def _targets(graph: Graph, shape: Any) -> list[str]:
    """The steps whose outputs must exist. A pipeline's intermediates are not: a deleted one costs nothing."""
    hashes = graph.add(steps_in(shape))
    wanted = {*graph.sinks(hashes), *graph.add(_outside_pipelines(shape))}
    return [hash for hash in hashes if hash in wanted]


def _outside_pipelines(shape: Any) -> Iterator[Step]:
    if isinstance(shape, Step):
        yield shape
    elif not is_instance_of_dataclass(shape):
        for part in children_of(shape).values():
            yield from _outside_pipelines(part)


def _members(graph: Graph, shape: Any, name: str, config: Any) -> list[Member]:
    parts = children_of(shape) if isinstance(shape, list | tuple | dict) else {None: shape}
    targets = {key: graph.add(steps_in(part, allow_none=True)) for key, part in parts.items()}
    members = []
    for key, hashes in _split_into_runs(graph, targets).items():
        settings = plain(config) if config is not None and key is None else _arguments(graph, hashes)
        members.append(Member(name if key is None else f"{name}/{key}", settings, hashes))
    return members


def _arguments(graph: Graph, hashes: list[str]) -> dict[str, Any]:
    """What stands in for a config where there is none: the plain arguments of each function."""
    steps: list[Step] = [graph.nodes[hash].step for hash in hashes]
    return {
        step.function.__name__: plain(
            {k: v for k, v in step.arguments.items() if not isinstance(v, Artifact)}
        )
        for step in steps
    }


def _split_into_runs(graph: Graph, parts: dict[Any, list[str]]) -> dict[Any, list[str]]:
    """The steps of each run in a script's targets, given the targets under each key of its list or dict.

    They are one run, unless several parts end in the same function, as in `[dpo(a), dpo(b)]`.
    """
    everything = graph.upstream(hash for hashes in parts.values() for hash in hashes)
    used = {other for hash in everything for other in graph.nodes[hash].inputs}
    ends = {
        key: {graph.nodes[hash].function for hash in hashes if hash not in used}
        for key, hashes in parts.items()
    }
    if len(set().union(*ends.values())) == sum(map(len, ends.values())):
        return {None: everything}
    return {key: graph.upstream(hashes) for key, hashes in parts.items() if ends[key]}
