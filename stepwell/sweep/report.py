"""Keeps a sweep's HTML report current while it runs, and writes it a last time at the end.

A process of its own makes the updates, so that they cannot slow the driver down or make it fail.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from analysis import errors
from analysis.archive.locations import locate
from analysis.errors import AnalysisError
from analysis.ranking import Rule
from analysis.report.live import Watcher, end_updates, selection_path, write_waiting_page
from executor.api import Derived, digest, local_path, refresh_runs
from stepwell_common.text import printable, short_path

if TYPE_CHECKING:
    from analysis.report.downsampling import CurveCache
    from analysis.report.write import Report
    from analysis.study.significance import Verdict
    from executor.api.session import Session
    from stepwell.sweep.driver import SweepDriver

_FOLLOW = "import sys; sys.path.insert(0, sys.argv[1]); from stepwell.sweep.report import follow; follow()"


@dataclass(frozen=True)
class _Request:
    """What to report on. The sweep sends a new one, as a line of JSON, whenever its members change."""

    store: str
    page: str
    title: str
    ids: list[str]
    pruned: list[str]
    keys: list[str]
    mean_over: list[str]
    rule: dict[str, str] | None


class SweepReport:
    """The report in the store's `reports/`, or in the working directory's for a bucket. Never raises."""

    def __init__(self, driver: "SweepDriver", store: str, name: str) -> None:
        self._driver, self._name = driver, name
        self._store = os.path.abspath(path) if (path := local_path(store)) else store
        self.page = Path(self._store if path else Path.cwd(), "reports", f"{name}.html")
        self.verdict: Verdict | None = None
        self._follower: subprocess.Popen[bytes] | None = None

    @property
    def was_live(self) -> bool:
        return self._follower is not None

    def print_path(self) -> None:
        print(printable(f"Report: {short_path(str(self.page))}"), flush=True)

    def keep_current(self) -> None:
        """Start the updates, or tell them of new and pruned members."""
        with contextlib.suppress(OSError, AnalysisError):  # `finish` says what is wrong.
            if self._follower is None:
                write_waiting_page(self.page)
                self._follower = subprocess.Popen(
                    [sys.executable, "-P", "-c", _FOLLOW, str(Path(__file__).parents[2])],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            assert self._follower.stdin
            self._follower.stdin.write(json.dumps(vars(self._request())).encode() + b"\n")
            self._follower.stdin.flush()

    def stop_updates(self) -> None:
        if self._follower and self._follower.returncode is None:
            self._follower.terminate()
            try:
                self._follower.communicate(timeout=5)
            except subprocess.TimeoutExpired:
                self._follower.kill()
                self._follower.wait()

    def finish(self, session: "Session") -> Path | None:
        """Write the final page, and print its verdict and its path."""
        try:
            verdict = self._write_unless_current(session)
        except Exception as error:  # Days of training have succeeded, and the exit status must say so.
            cause = error if isinstance(error, AnalysisError | OSError) else repr(error)
            print(printable(f"No report was written. {cause}"), file=sys.stderr)
            with contextlib.suppress(OSError, AnalysisError):
                end_updates(self.page, None)
            return None
        if self._driver.ranking:
            self.verdict = verdict
            print(printable(f"\n{self.verdict}\n"))
        self.print_path()
        return self.page

    def _write_unless_current(self, session: "Session") -> "Verdict":
        """Write the page, unless this machine last wrote it from the same attempts and it is untouched."""
        from analysis.study.significance import Verdict
        from executor.api.session import heads_of

        request, members = self._request(), self._driver.members.unique
        # Attempts only ever count up, so if they are as before, nothing else has happened in between.
        heads = heads_of(session, members)
        attempts = [(it.attempt, it.retired_up_to, it.commit and it.commit.id) for it in heads]
        sources = digest([vars(request), [member.name for member in members], attempts])
        written = Derived("reports", self._store, [Path(errors.__file__).parent, Path(__file__).parent])
        match written.read().get(request.page):
            case (before, files, verdict) if (before, files) == (sources, self._stamps()):
                if _has_runs(request):
                    return Verdict(**verdict)
        report = _write(request)
        if report.is_final and all(head.ended or not head.attempt for head in heads):
            written.update({request.page: (sources, self._stamps(), report.verdict.as_dict())})
        return report.verdict

    def _stamps(self) -> list[int]:
        files = self.page, selection_path(self.page)
        return [file.stat().st_ctime_ns for file in files if file.exists()]

    def _request(self) -> _Request:
        driver, members, selection = self._driver, self._driver.members, self._driver.sweep.selection
        return _Request(
            self._store,
            str(self.page),
            self._name,
            ids=[member.id for member in members.unique],
            pruned=[member.id for group in driver.pruned for member in group.members],
            keys=list(members.groups[0].key),
            mean_over=list(members.mean_over),
            rule=selection.rule.as_dict() if selection and not driver.selection_error else None,
        )


def _has_runs(request: _Request) -> bool:
    """Whether the members' runs are still published. Writing the page brings back any that were deleted."""
    fs, store = locate(request.store)
    return fs.is_folder(runs := f"{store}/runs") and fs.entries(runs).keys() >= set(request.ids)


def _write(request: _Request, live: "CurveCache | None" = None) -> "Report":
    from analysis.archive.reader import read_folders
    from analysis.report.write import write_study
    from analysis.runs.config import VERSIONS
    from analysis.study.groups import Study, make_study
    from analysis.study.question import Question
    from stepwell.sweep.progress import with_progress

    refresh_runs(request.store, ids := set(request.ids))
    runs, progress = with_progress(
        read_folders(request.store, ids), [request.store], ids, set(request.pruned)
    )
    by = tuple(key for key in request.keys if any(run.get(key) is not None for run in runs))
    rule = Rule.of(**request.rule) if request.rule else None
    # The groups must be the sweep's own, even where it averages over files or over code.
    question = Question(by, rule, ignore=(*request.mean_over, *VERSIONS), title=request.title)
    study = make_study(runs, question) if runs else Study(question)
    return write_study(study, request.page, progress=progress, live=live)


def follow() -> None:
    """Update the report of the latest request on standard input, until the sweep closes that or dies."""
    pipe = os.fdopen(os.dup(0))  # A thread that is blocked on sys.stdin would abort Python's exit.
    requests, closed = [pipe.readline()], threading.Event()

    def listen() -> None:
        for line in pipe:
            requests[0] = line
        closed.set()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=listen, daemon=True).start()
    first = _Request(**json.loads(requests[0]))
    cache: CurveCache = {}
    watcher = Watcher(
        Path(first.page), lambda: _write(_Request(**json.loads(requests[0])), cache).revision, [first.store]
    )
    if not closed.wait(1):  # A sweep that is over at once needs no updates.
        watcher.run(closed.wait)
