"""Shows a run's progress: a live table on a terminal, and plain lines elsewhere."""

import math
import re
import shlex
import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from executor.hardware.places import LOCAL
from executor.plan.state import State, StepState
from stepwell_common.text import duration, printable, short_path

_ACTIVE = (State.RUNNING, State.ELSEWHERE)
_SECONDS_BETWEEN_PROGRESS_LINES = 15
_SECONDS_BETWEEN_WRITES = 0.1
_MAX_REASON_LENGTH = 50


class Display(Protocol):
    def changed(self, step: StepState) -> None:
        """Called when a step's state changes."""

    def tick(self) -> None:
        """Called periodically, to refresh the progress of running steps."""

    def say(self, message: str) -> None: ...

    def close(self) -> None: ...


def open_display(steps: Mapping[str, StepState], shown: list[str]) -> Display:
    return LiveDisplay(steps, shown) if sys.stdout.isatty() else PlainDisplay(steps)


def brief(why: str) -> str:
    """Cut a reason down to a few words. `--dry-run` and `stepwell why` give all of it."""
    if len(why) <= _MAX_REASON_LENGTH:
        return why
    first, *others = why.split("; ")
    first = re.sub(r"^upstream .*?: ", "", first)
    if len(first) > _MAX_REASON_LENGTH:
        first = re.sub(r"^(\S+): .* → .*", r"\1 changed", first)
    if len(first) > _MAX_REASON_LENGTH:
        first = f"{first[: _MAX_REASON_LENGTH - 1]}…"
    return first + ", and more" * bool(others)


def _line(step: StepState) -> str:
    why = brief(step.why or "")
    detail = {
        State.RUNNING: why if step.region == LOCAL else f"{why}; in {step.region}",
        State.ELSEWHERE: "another driver is running it",
        State.DONE: duration(step.seconds),
        State.CACHED: "another driver made it" if step.started else "its inputs came out the same",
        State.SKIPPED: "an input failed",
        State.PAUSED: f"at {step.status.done} of {step.status.total}",
    }.get(step.state)
    label = "waiting" if step.state is State.ELSEWHERE else step.state
    hint = f"\n{'':<8} {step.status.hint}" if step.state is State.DONE and step.status.hint else ""
    return f"{label:<8} {step.node.name}" + (f" ({detail})" if detail else "") + hint


def _progress(step: StepState) -> list[str]:
    status, left = step.status, step.seconds_left
    return [
        printable(status.phase),
        f"{status.done}/{status.total}" if status.total else "",
        "" if status.loss is None else f"loss {status.loss:.4g}",
        "" if left is None else f"{duration(left)} left",
    ]


def _failure(step: StepState) -> str:
    log = f"\nLog: {short_path(step.log)}" if step.log else ""
    at_a_breakpoint = (step.error or "").rstrip().endswith("BdbQuit")
    hint = f"\nTo stop at a breakpoint, run with --debug {shlex.quote(step.node.name)}" * at_a_breakpoint
    return printable(f"\n{step.node.name} failed:\n{step.error}{hint}{log}\n")


class PlainDisplay:
    def __init__(self, steps: Mapping[str, StepState]) -> None:
        self._steps = steps
        self._active: dict[str, float] = {}  # When each was last shown.
        self._lines: list[str] = []  # Batched, since each write wakes the reader.
        self._flushed = -math.inf

    def changed(self, step: StepState) -> None:
        self._active.pop(step.node.hash, None)
        if step.state in _ACTIVE:
            self._active[step.node.hash] = time.monotonic()
        if step.state is not State.PLANNED:
            self._lines.append(_line(step))
        if step.state is State.FAILED:
            self._flush()
            print(_failure(step), file=sys.stderr, flush=True)

    def tick(self) -> None:
        if time.monotonic() - self._flushed > _SECONDS_BETWEEN_WRITES:
            self._flush()
        for hash, shown in self._active.items():
            step = self._steps[hash]
            if time.monotonic() - shown > _SECONDS_BETWEEN_PROGRESS_LINES and any(parts := _progress(step)):
                self._active[hash] = time.monotonic()
                self.say(f"{'':<8} {step.node.name}: {', '.join(filter(None, parts))}")

    def say(self, message: str) -> None:
        self._lines.append(message)
        self._flush()

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._lines:
            lines, self._lines, self._flushed = self._lines, [], time.monotonic()
            print("\n".join(lines), flush=True)


class LiveDisplay:
    """Finished steps scroll away as lines, above a table of those that are running."""

    _STYLES = {State.DONE: "green", State.FAILED: "bold red", State.SKIPPED: "yellow"}  # noqa: RUF012

    def __init__(self, steps: Mapping[str, StepState], shown: list[str]) -> None:
        from rich.live import Live

        self._steps, self._shown = steps, shown
        self._active: dict[str, None] = {}
        self._lines: list[
            tuple[str, str]
        ] = []  # Text and style. Batched, since each print redraws the table.
        self._drawn = 0.0
        self._live = Live(auto_refresh=False, transient=True)
        self._live.start()

    def changed(self, step: StepState) -> None:
        self._active.pop(step.node.hash, None)
        if step.state in _ACTIVE:
            self._active[step.node.hash] = None
        elif step.state is not State.PLANNED:
            self._lines.append((f"{_line(step)}\n", self._STYLES.get(step.state, "")))
        if step.state is State.FAILED:
            self.say(_failure(step))

    def tick(self) -> None:
        if time.monotonic() - self._drawn >= _SECONDS_BETWEEN_WRITES:
            self._flush()
            self._draw()

    def say(self, message: str) -> None:
        self._lines.append((f"{message}\n", ""))
        self._flush()

    def close(self) -> None:
        self._flush()
        self._live.stop()

    def _flush(self) -> None:
        from rich.text import Text

        if self._lines:
            lines, self._lines = self._lines, []
            self._live.console.print(Text.assemble(*lines), end="", soft_wrap=True)

    def _draw(self) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        self._drawn = time.monotonic()
        table = Table.grid(padding=(0, 2))
        for hash in list(self._active)[: max(3, self._live.console.height - 4)]:
            step = self._steps[hash]
            phase, *figures = map(Text, _progress(step))
            state = Text("running" if step.state is State.RUNNING else "waiting", "cyan")
            bar = ProgressBar(step.status.total, step.status.done, width=16) if step.status.total else ""
            region = Text("" if step.region in (None, LOCAL) else str(step.region), "dim")
            elapsed = Text(duration(self._drawn - step.started), "dim")
            table.add_row(state, Text(step.node.name), region, phase, bar, *figures, elapsed)
        counts = Counter(self._steps[hash].state for hash in self._shown)
        tally = Text(", ".join(f"{counts[state]} {state}" for state in State if counts[state]), "dim")
        self._live.update(Group(table, tally), refresh=True)
