"""Keeps a report current, so that a page that is open can follow it with no server.

A page on file:// may not fetch, but it may load scripts. It polls the small `X_live.js`, which names the
latest revision, and loads `X_update.js` when that is new.
"""

import itertools
import json
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from analysis.archive.files import write_bytes
from analysis.errors import AnalysisError

_MIN_SECONDS, _MAX_SECONDS = 2, 30
# Updates take at most a tenth of a core from the runs that they show, and slow ones down to a fiftieth.
_REST_FACTOR, _MAX_REST_FACTOR = 9, 49
_WAITING = """<!doctype html>
<meta charset="utf-8"><meta http-equiv="refresh" content="1"><meta name="color-scheme" content="light dark">
<title>Starting</title><p style="font: 14px system-ui; margin: 28px">The sweep is starting…</p>
"""


def selection_path(page: Path) -> Path:
    return page.with_name(f"{page.stem}_selection.json")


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
    if revision is None and page.is_file() and page.read_bytes() == _WAITING.encode():
        page.unlink()
    if stamp_file(page).exists():
        announce(page, revision=revision, ended=True)
        update_file(page).unlink(missing_ok=True)


@dataclass
class Watcher:
    """Calls `update` again and again. It rewrites the report, and returns the revision."""

    page: Path
    update: Callable[[], str]
    sources: Collection[str]  # The archives and stores that it reads.
    on_problem: Callable[[str], object] = lambda problem: None
    revision: str | None = field(default=None, init=False)
    problem: str | None = field(default=None, init=False)

    def run(self, wait: Callable[[float], object] = time.sleep) -> None:
        """Update until `wait` returns true or raises."""
        started = time.monotonic()
        for turn in itertools.count():
            before = time.process_time()
            self._try_update()
            # The first update also pays for imports, and for the runs that have finished.
            spent = time.process_time() - before if turn else 0
            rest = spent * min(_REST_FACTOR * max(spent, 1), _MAX_REST_FACTOR)
            seconds = max(rest, self._interval(time.monotonic() - started))
            announce(
                self.page, revision=self.revision, time=time.time(), seconds=seconds, problem=self.problem
            )
            if wait(seconds):
                return

    def _interval(self, age: float) -> float:
        """Slow down with age, since each update writes megabytes, and at once where requests are billed."""
        is_remote = any("://" in source.removeprefix("file://") for source in self.sources)
        return _MAX_SECONDS if is_remote else min(max(age / 60, _MIN_SECONDS), _MAX_SECONDS)

    def _try_update(self) -> None:
        try:
            self.revision, self.problem = self.update(), None
        except (AnalysisError, OSError) as error:  # A file may be half written, or a bucket out of reach.
            if str(error) != self.problem:
                self.on_problem(str(error))
            self.problem = str(error)
