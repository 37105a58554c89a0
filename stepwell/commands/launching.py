"""What `why` and `keep` share: telling which launch is meant, and sending it on an errand."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executor.config.settings import load_settings
from executor.driver.reruns.last_launch import LastLaunch
from executor.driver.reruns.plan_request import VARIABLE, PlanRequest
from executor.errors import StoreError, UsageError
from stepwell_common import secrets
from stepwell_common.text import printable

_SUFFIXES = (".py", ".yaml", ".yml")
_REHEARSALS = ("--dry-run", "--graph", "--mermaid")  # They would end a launch before its errand.
_SWITCHES = re.compile(r"--(no-)?(smoke|local|yes|detach|halving|canary)")  # Flags that take no value.


@dataclass(frozen=True)
class Request:
    file: str | None
    steps: list[str]
    passed_on: list[str]  # Overrides, and the launch's own flags.


def add_words(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="[FILE] [STEP ...] [key=value ...]",
        help="a script or matrix file with the overrides and flags of its launch (default: the last launch "
        "from this folder), and the steps that are meant (default: all)",
    )
    parser.set_defaults(parser=parser)


def read_request(args: argparse.Namespace, add_flags: Callable[[argparse.ArgumentParser], None]) -> Request:
    """Sort out the words. The command's own flags, which `add_flags` adds, may stand among them."""
    if {"-h", "--help"}.intersection(args.words):
        args.parser.print_help()
        args.parser.exit()
    end = args.words.index("--") if "--" in args.words else len(args.words)
    own = argparse.ArgumentParser(prog=args.parser.prog, add_help=False, allow_abbrev=False)
    add_flags(own)
    words = [word for word in own.parse_known_args(args.words[:end], args)[1] if word not in _REHEARSALS]
    file = _existing(words.pop(0)) if words and words[0].endswith(_SUFFIXES) else None
    steps: list[str] = []
    passed_on: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        follows_a_flag = before.startswith("-") and "=" not in before and not _SWITCHES.fullmatch(before)
        (passed_on if "=" in word or word.startswith("-") or follows_a_flag else steps).append(word)
    return Request(file, steps, passed_on + args.words[end + 1 :])


def send(request: Request, store: str | None, keep: bool, dry_run: bool) -> list[dict[str, Any]]:
    """Start the launch, and return what it says of each step."""
    argv, store = _command(request, store)
    with tempfile.TemporaryDirectory(prefix="stepwell-") as folder:
        report = Path(folder, "report.jsonl")
        environment = {VARIABLE: json.dumps(vars(PlanRequest(str(report), keep, dry_run, request.steps)))}
        environment |= {"STEPWELL_STORE": store} if store else {}
        launch = subprocess.run(
            [sys.executable, *argv], env=os.environ | environment, stdout=subprocess.DEVNULL
        )
        if launch.returncode:
            raise (UsageError if launch.returncode == 2 else StoreError)(
                f"{_shown(argv)} could not make its plan."
            )
        if not report.exists():
            raise UsageError(f"{_shown(argv)} launched no steps. Name a script that calls main() or run().")
        steps: dict[str, dict[str, Any]] = {}
        for step in map(json.loads, report.read_text().splitlines()):
            if "kept" not in steps.get(step["hash"], ()):  # A script's later run() finds it cached.
                steps[step["hash"]] = step
        return list(steps.values())


def everything_in(file: str, overrides: list[str], store: str | None) -> list[dict[str, Any]]:
    """Every step that a launch of `file` could want."""
    steps = send(Request(_existing(file), [], overrides), store, keep=False, dry_run=True)
    if _is_cut_short(steps):
        raise UsageError(
            f"{file} calls run() on unfinished steps, so what it needs later is unknown. Finish it first."
        )
    return steps


def note_if_cut_short(steps: list[dict[str, Any]]) -> None:
    if _is_cut_short(steps):
        print(
            "note: the script was followed only as far as its first run() with steps to run.", file=sys.stderr
        )


def _is_cut_short(steps: list[dict[str, Any]]) -> bool:
    return any(
        step["in_code"] and step["state"] == "planned" and step.get("kept") != "result" for step in steps
    )


def _existing(file: str) -> str:
    if not os.path.isfile(file):
        raise UsageError(f"There is no file {file}.")
    return file


def _command(request: Request, store: str | None) -> tuple[list[str], str | None]:
    store = store and load_settings(store=store).store
    if request.file:
        start = [] if request.file.endswith(".py") else ["-P", "-m", "stepwell", "sweep"]
        return [*start, request.file, *request.passed_on], store
    last = LastLaunch.load()
    if last is None or store not in (None, last.store):
        raise UsageError(
            "No launch from this folder to this store is on record. Name the script or matrix file first, "
            "with the overrides that it was launched with."
        )
    argv = [*last.argv, *request.passed_on]
    print(f"The last launch from here: {_shown(argv)}", file=sys.stderr)
    return argv, last.store


def _shown(argv: list[str]) -> str:
    words = ["stepwell", *argv[argv.index("sweep") :]] if "sweep" in argv else ["python", *argv]
    return printable(shlex.join(secrets.scrub(words, secrets.apparent_values())))
