"""What a launch says about its reruns, and what it asks before it redoes much work for an edit alone."""

import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from executor.driver.reruns.last_launch import commands
from executor.errors import UsageError
from stepwell_common import secrets
from stepwell_common.text import count, duration, printable, table

_MAX_REASONS = 10
_MAX_NAMES = 2


@dataclass(frozen=True)
class RerunChoice:
    """Whether to rerun (`yes`) or to `keep` the work that an edit to code has invalidated."""

    yes: bool = False
    keep: bool = False
    in_code: bool = False  # As arguments of `run`, and not on a command line.


def by_reason(steps: Iterable[tuple[str, str]]) -> str:
    """A line for each reason, after the names of the steps that share it."""
    sharing = defaultdict(list)
    for name, reason in steps:
        member = name[: name.rfind("/") + 1]  # Each member of a sweep has its own upstream step.
        sharing[reason.replace(f"upstream {member}", "upstream ")].append(name)
    lines = []
    for reason, names in list(sharing.items())[:_MAX_REASONS]:
        shown = list(dict.fromkeys(names))[:_MAX_NAMES]
        more = len(names) - len(shown)
        lines.append(["", ", ".join(shown) + f" and {more:,} more" * bool(more), reason])
    others = len(sharing) - len(lines)
    return table(lines) + f"\n  And {count(others, 'other reason')}: see `stepwell why`." * bool(others)


def ask(steps: list[tuple[str, str]], seconds: float, in_code: bool) -> RerunChoice:
    """Ask whether to rerun or to keep. Raises if the user declines, or if there is no terminal."""
    facts = (
        f"This launch would redo {duration(seconds)} of finished work, in {count(len(steps), 'step')}, "
        f"only because code changed:\n{by_reason(steps)}"
    )
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError(f"{facts}\n{_next_commands(in_code)}")
    sys.stdout.flush()
    prompt = "Run it again (y), keep the results because the edit is harmless (k), or stop (N)? "
    print(facts, prompt, sep="\n", end="", file=sys.stderr, flush=True)
    reply = sys.stdin.readline().strip().lower()
    if reply in ("y", "yes", "k", "keep"):
        return RerunChoice(yes=True, keep=reply[0] == "k")
    raise UsageError(_next_commands(in_code))


def _next_commands(in_code: bool) -> str:
    typed, keep = (shlex.join(secrets.scrub(words)) for words in commands())
    keep, redo = ("run(..., keep=True)", "run(..., yes=True)") if in_code else (keep, f"{typed} --yes")
    return printable(
        "Nothing was started.\n"
        f"  If the edit is harmless, keep the results:  {keep}\n"
        f"  If it matters, run them again:              {redo}"
    )
