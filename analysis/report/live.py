"""Keeps a report current, so that a page that is open can follow it with no server.

A page on file:// may not fetch, but it may load scripts. It polls the small `X_live.js`, which names the
latest revision, and loads `X_update.js` when that is new.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from analysis.archive.files import write_bytes
from analysis.errors import AnalysisError

MIN_SECONDS = 2
_REST_FACTOR = 9  # Updates take at most a tenth of a core from the runs that they show.
_WAITING = """<!doctype html>
<meta charset="utf-8"><meta http-equiv="refresh" content="1"><meta name="color-scheme" content="light dark">
<title>Starting</title><p style="font: 14px system-ui; margin: 28px">The sweep is starting…</p>
"""


def stamp_file(page: Path) -> Path:
    return page.with_name(f"{page.stem}_live.js")


def update_file(page: Path) -> Path:
    return page.with_name(f"{page.stem}_update.js")


def write_waiting_page(page: Path) -> None:
    """Write a page that reloads itself until the report takes its place, unless there is one already."""
    if not page.exists():
        write_bytes(page, _WAITING.encode())


def announce(page: Path, **stamp: object) -> None:
    write_bytes(stamp_file(page), f"onStamp({json.dumps(stamp)});\n".encode())


def end_updates(page: Path, revision: str | None) -> None:
    """Tell the pages that follow this report, if there can be any, that this revision is the last."""
    if stamp_file(page).exists():
        announce(page, revision=revision, ended=True)
        update_file(page).unlink(missing_ok=True)


@dataclass
class Watcher:
    """Calls `update` again and again. It rewrites the report, and returns the revision."""

    page: Path
    update: Callable[[], str]
    on_problem: Callable[[str], object] = lambda problem: None
    revision: str | None = field(default=None, init=False)
    problem: str | None = field(default=None, init=False)

    def run(self, wait: Callable[[float], object] = time.sleep, min_seconds: float = MIN_SECONDS) -> None:
        """Update until `wait` returns true or raises."""
        seconds = self._tick(min_seconds, is_first=True)
        while not wait(seconds):
            seconds = self._tick(min_seconds)

    def _tick(self, min_seconds: float, is_first: bool = False) -> float:
        started, problem = time.process_time(), None
        try:
            self.revision = self.update()
        except (AnalysisError, OSError) as error:  # A file may be half written, or a bucket out of reach.
            problem = str(error).replace(f"{os.getcwd()}/", "")
            if problem != self.problem:
                self.on_problem(problem)
        self.problem = problem
        # The first update also pays for imports, and for the runs that have finished.
        seconds = max(min_seconds, 0 if is_first else _REST_FACTOR * (time.process_time() - started))
        announce(self.page, revision=self.revision, time=time.time(), seconds=seconds, problem=problem)
        return seconds
