"""What `why`, `keep` and `gc --keep` share: work out which launch the user means, and get its plan."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from executor import UsageError
from executor.api import load_settings
from executor.api.plans import Inspector, LastLaunch, Steps, command_text, request_plan

_SUFFIXES = (".py", ".yaml", ".yml")
_DRY_RUN_FLAGS = ("--dry-run", "--graph", "--mermaid")  # They would end a launch before it answers.
_SWITCHES = re.compile(r"--(no-)?(smoke|local|yes|detach|halving|canary)")  # Flags that take no value.


@dataclass(frozen=True)
class Request:
    file: str | None
    steps: list[str]
    launch_args: list[str]  # Overrides, and the launch's own flags.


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
    """Split the words into a file, steps and launch arguments. `add_flags` adds the command's own."""
    if {"-h", "--help"}.intersection(args.words):
        args.parser.print_help()
        args.parser.exit()
    end = args.words.index("--") if "--" in args.words else len(args.words)
    own = argparse.ArgumentParser(prog=args.parser.prog, add_help=False, allow_abbrev=False)
    add_flags(own)
    words = [word for word in own.parse_known_args(args.words[:end], args)[1] if word not in _DRY_RUN_FLAGS]
    file = words.pop(0) if words and words[0].endswith(_SUFFIXES) else None
    if file and not os.path.isfile(file):
        raise UsageError(f"There is no file {file}.")
    steps: list[str] = []
    launch_args: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        follows_a_flag = before.startswith("-") and "=" not in before and not _SWITCHES.fullmatch(before)
        (launch_args if "=" in word or word.startswith("-") or follows_a_flag else steps).append(word)
    return Request(file, steps, launch_args + args.words[end + 1 :])


def get_plan(
    request: Request,
    store: str | None,
    keep: bool = False,
    dry_run: bool = True,
    inspector: Inspector | None = None,
) -> Steps:
    argv, store = _command(request, store)
    return request_plan(argv, store, request.steps, keep, dry_run, inspector)


def note_if_cut_short(steps: Steps) -> None:
    if is_cut_short(steps):
        note = "note: the script was followed only as far as its first run() with steps to run."
        print(note, file=sys.stderr)


def is_cut_short(steps: Steps) -> bool:
    """Whether a script stopped at a `run()` with unfinished steps, so that its later steps are unknown."""
    return any(it["in_code"] and it["state"] == "planned" and it.get("kept") != "result" for it in steps)


def _command(request: Request, store: str | None) -> tuple[list[str], str | None]:
    store = store and load_settings(store=store).store
    if request.file:
        start = [] if request.file.endswith(".py") else ["-P", "-m", "stepwell", "sweep"]
        return [*start, request.file, *request.launch_args], store
    last = LastLaunch.load()
    if last is None or store not in (None, last.store):
        raise UsageError(
            "No launch from this folder to this store is on record. Name the script or matrix file first, "
            "with the overrides that it was launched with."
        )
    argv = [*last.argv, *request.launch_args]
    print(f"The last launch from here: {command_text(argv)}", file=sys.stderr)
    return argv, last.store
