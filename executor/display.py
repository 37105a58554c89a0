"""Showing a run as it goes: a live table on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import Counter

from executor.placement import LOCAL
from executor.rows import Display, Row
from executor.scheduler import State
from executor.text import duration, printable, short_path

_ACTIVE = (State.RUNNING, State.ELSEWHERE)
_SECONDS_BETWEEN_PROGRESS_LINES = 15


def open_display(rows: list[Row]) -> Display:
    return LiveDisplay(rows) if sys.stdout.isatty() else PlainDisplay()


def _line(row: Row) -> str:
    detail = {
        State.RUNNING: row.why if row.region == LOCAL else f"{row.why}; in {row.region}",
        State.ELSEWHERE: "another driver is running it",
        State.DONE: duration(row.seconds),
        State.CACHED: "another driver made it",
        State.SKIPPED: "an input failed",
        State.PAUSED: f"at {row.status.done} of {row.status.total}",
    }.get(row.state)
    label = "waiting" if row.state is State.ELSEWHERE else row.state
    return f"{label:<8} {row.node.name}" + (f" ({detail})" if detail else "")


def _progress(row: Row) -> list[str]:
    status, left = row.status, row.seconds_left
    return [
        printable(status.phase),
        f"{status.done}/{status.total}" if status.total else "",
        "" if status.loss is None else f"loss {status.loss:.4g}",
        "" if left is None else f"{duration(left)} left",
    ]


def _failure(row: Row) -> str:
    log = f"\nLog: {short_path(row.log)}" if row.log else ""
    return printable(f"\n{row.node.name} failed:\n{row.error}{log}\n")


class PlainDisplay:
    def __init__(self) -> None:
        self._active: dict[str, tuple[Row, float]] = {}

    def changed(self, row: Row) -> None:
        self._active.pop(row.node.hash, None)
        if row.state in _ACTIVE:
            self._active[row.node.hash] = row, time.monotonic()
        if row.state is not State.PLANNED:
            self.say(_line(row))
        if row.state is State.FAILED:
            print(_failure(row), file=sys.stderr, flush=True)

    def tick(self) -> None:
        for hash, (row, shown) in self._active.items():
            if time.monotonic() - shown > _SECONDS_BETWEEN_PROGRESS_LINES and any(parts := _progress(row)):
                self._active[hash] = row, time.monotonic()
                self.say(f"{'':<8} {row.node.name}: {', '.join(filter(None, parts))}")

    def say(self, message: str) -> None:
        print(message, flush=True)

    def close(self) -> None:
        pass


class LiveDisplay:
    """Finished steps scroll away as lines, above a table of those that are running."""

    _STYLES = {State.DONE: "green", State.FAILED: "bold red", State.SKIPPED: "yellow"}  # noqa: RUF012

    def __init__(self, rows: list[Row]) -> None:
        from rich.live import Live

        self._rows = rows
        self._active: dict[str, Row] = {}
        self._drawn = 0.0
        self._live = Live(auto_refresh=False, transient=True)
        self._live.start()

    def changed(self, row: Row) -> None:
        self._active.pop(row.node.hash, None)
        if row.state in _ACTIVE:
            self._active[row.node.hash] = row
        elif row.state is not State.PLANNED:
            self.say(_line(row), self._STYLES.get(row.state))
        if row.state is State.FAILED:
            self.say(_failure(row))

    def tick(self) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if time.monotonic() - self._drawn < 0.1:
            return
        self._drawn = time.monotonic()
        table = Table.grid(padding=(0, 2))
        for row in list(self._active.values())[: max(3, self._live.console.height - 4)]:
            phase, *figures = map(Text, _progress(row))
            state = Text("running" if row.state is State.RUNNING else "waiting", "cyan")
            bar = ProgressBar(row.status.total, row.status.done, width=16) if row.status.total else ""
            region = Text("" if row.region in (None, LOCAL) else str(row.region), "dim")
            elapsed = Text(duration(self._drawn - row.started), "dim")
            table.add_row(state, Text(row.node.name), region, phase, bar, *figures, elapsed)
        counts = Counter(row.state for row in self._rows)
        tally = Text(", ".join(f"{counts[state]} {state}" for state in State if counts[state]), "dim")
        self._live.update(Group(table, tally), refresh=True)

    def say(self, message: str, style: str | None = None) -> None:
        self._live.console.print(
            message, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def close(self) -> None:
        self._live.stop()
