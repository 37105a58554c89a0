"""The `stepwell` command. Only the module of the command that is named gets imported."""

import argparse
import gc
import importlib.util
import io
import keyword
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn

_COMMANDS = {
    "init": "start a project that runs as it is",
    "sweep": "run the members of a matrix file or a W&B sweep file",
    "doctor": "check this machine and each region with a small real job",
    "preview": "show training examples as the model will see them, with the trained tokens marked",
    "status": "list the steps in a store and their states",
    "logs": "print what each attempt at a step printed",
    "cancel": "stop a step, a sweep or a script's launch; checkpoints are kept",
    "path": "print where a finished step's output is",
    "show": "print a step's result, and where it came from",
    "why": "say why a step runs: what differs from its nearest earlier version",
    "keep": "reuse results across an edit to code that you know to be harmless",
    "chat": "talk to a run, a kept checkpoint or a model folder",
    "checkpoints": "list a step's checkpoints",
    "gc": "show what a store holds that nothing needs, and remove it",
    "pull": "copy a W&B project's runs into an archive, or update it",
    "import": "add the logs of W&B, TensorBoard, Lightning, MLflow or a trainer to an archive",
    "report": "write an HTML report that compares runs",
    "rank": "rank groups of runs by a final metric",
    "compare": "compare run B with run A, step by step",
}


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot write must not end a sweep.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Nearly all that a command makes lives to its end. Those that read a whole store and exit never collect.
    gc.set_threshold(0 if sys.argv[1:2] in (["status"], ["rank"], ["gc"]) else 100_000)
    _import_ours("stepwell_common")
    from stepwell_common import secrets

    secrets.mask_terminal()
    args = parse(sys.argv[1:])
    from executor.cli.command_line import exit_status

    sys.exit(exit_status(_run, args))


def parse(argv: list[str]) -> argparse.Namespace:
    """The arguments, with the command's function as `run`."""
    parser = argparse.ArgumentParser(
        prog="stepwell", description="Run sweeps, look into a store, and compare runs.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    name = parser.parse_args(argv[:1]).command

    _import_ours("executor", "analysis")
    from executor.cli import flags

    module = importlib.import_module(f"stepwell.commands.{name}{'_' * keyword.iskeyword(name)}")
    module.add_arguments(commands.choices[name])
    commands.choices[name].set_defaults(run=module.run)
    return flags.parse(commands.choices[name], argv[1:])


def _import_ours(*packages: str) -> None:
    """Import these from beside this package: a project may have modules of the same names on PYTHONPATH."""
    for name in packages:
        spec = PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
        if name not in sys.modules and spec and spec.loader:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])


def _run(args: argparse.Namespace) -> int:
    from analysis import AnalysisError
    from executor import UsageError

    try:
        return args.run(args)
    except AnalysisError as error:
        raise UsageError(str(error)) from None
