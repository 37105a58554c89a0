"""Find the launch flags that are meant for `run`, in a command line that may be somebody else's."""

import argparse
import ast
import atexit
import sys
from typing import Any

from executor.cli import command_line, flags
from executor.driver.reruns.plan_request import PlanRequest
from executor.errors import UsageError
from executor.identity.graph import Graph
from executor.identity.modules import Module
from executor.identity.snapshot import Snapshot
from executor.plan.planner import matching
from stepwell_common.text import printable

# These make flags of a function's parameters or a class's fields, or have flags of their own.
_PARSERS = {
    *("absl", "argh", "chz", "click", "clize", "cyclopts", "datargs", "defopt", "docopt", "draccus", "fire"),
    *("getopt", "hydra", "jsonargparse", "plac", "pydantic_settings", "pyrallis", "sacred", "simple_parsing"),
    *("tap", "typer", "tyro"),
}
_PARSER_CLASSES = {"HfArgumentParser", "LightningCLI", "TrlParser"}
_TEST_RUNNERS = {"_pytest", "unittest"}

_forced: dict[str, set[str]] = {}  # The hashes that each `--force` has matched so far.


def launch_flags() -> argparse.Namespace:
    """The flags of the launch that this process is. Those that are not given, or not ours, have defaults."""
    if command_line.launch_in_progress:
        return command_line.launch_in_progress
    parser = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False)
    flags.add_launch_flags(parser)
    words = sys.argv[1:]
    given = {word.partition("=")[0] for word in words}.intersection(parser._option_string_actions)
    theirs = _taken_by_others(given) if given else set()
    # With a mark, a flag is unknown to the parser, and its value is a stray word.
    words = [f"--their{word}" if word.partition("=")[0] in theirs else word for word in words]
    try:
        args = parser.parse_known_args(words)[0]
    except argparse.ArgumentError as error:
        raise UsageError(f"{sys.argv[0]}: {error}.") from None
    args.dry_run |= bool(args.graph)
    return args


def flags_with(**given: Any) -> argparse.Namespace:
    """The launch's flags, with the arguments of a call in code for those that are not given."""
    args = vars(launch_flags())
    return argparse.Namespace(**args | {name: value for name, value in given.items() if args[name] is None})


def debugs(graph: Graph, args: argparse.Namespace, lenient: bool = False) -> bool:
    """Whether `--debug` applies to this graph. If `lenient`, its step may come later in the script."""
    if not args.debug or args.dry_run or PlanRequest.from_environment():
        return False
    atexit.unregister(_report_unused_debug)
    try:
        matching(graph, [args.debug], "--debug ")
    except UsageError:
        if not lenient:
            raise
        atexit.register(_report_unused_debug, args.debug)
        return False
    return True


def _report_unused_debug(pattern: str) -> None:
    print(f"warning: --debug {printable(pattern)} matched no step.", file=sys.stderr)


def newly_forced(graph: Graph, patterns: list[str], lenient: bool = False) -> list[str]:
    """The hashes that `--force` names, less those that an earlier `run` of this script has forced.

    A name may be meant for another part of the script. One that `lenient` lets pass is reported at exit.
    """
    hashes: set[str] = set()
    for pattern in patterns:
        if not _forced and lenient:
            atexit.register(_report_unused_force)
        before = _forced.setdefault(pattern, set())
        try:
            found = matching(graph, [pattern])
        except UsageError:
            if lenient or before:
                continue
            raise
        hashes |= found.difference(*_forced.values())
        before |= found
    return sorted(hashes)


def _report_unused_force() -> None:
    for pattern in (pattern for pattern, hashes in _forced.items() if not hashes):
        print(f"warning: --force {printable(pattern)} matched no step.", file=sys.stderr)


def _taken_by_others(given: set[str]) -> set[str]:
    """Those of these flags that the project's code, or the program that runs it, may read for itself."""
    snapshot = Snapshot()
    script = snapshot.script()
    if not script or _is_called_by_a_test_runner() or (script[0].path or "").startswith(f"{sys.prefix}/bin/"):
        return given
    modules = [*script, *snapshot.loaded()]
    imported = {name for module in modules for name in module.imported_names()}
    packages = {name.partition(".")[0] for name in imported}
    names = {name.rpartition(".")[2] for name in imported}.union(*map(_attributes, modules))
    if packages & _PARSERS or names & _PARSER_CLASSES:
        return given
    if not (packages | names) & {"argparse", "optparse", "argv"}:
        return set()
    if "argparse" in packages and names & {"parse_args", "parse_intermixed_args"}:
        return given  # It would have refused a flag that it does not know.
    spelled = {text for module in modules for text in _strings(module)}
    return {flag for flag in given if any(text.startswith(flag) for text in spelled)}


def _is_called_by_a_test_runner() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] not in _TEST_RUNNERS:
        frame = frame.f_back
    return frame.f_back is not None


def _attributes(module: Module) -> set[str]:
    return {node.attr for node in ast.walk(module.tree) if isinstance(node, ast.Attribute)}


def _strings(module: Module) -> set[str]:
    constants = (node.value for node in ast.walk(module.tree) if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}
