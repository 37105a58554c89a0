"""Writes the HTML report at the end of a sweep."""

import sys
from pathlib import Path

from executor.api import local_path, refresh_runs
from stepwell.sweep.driver import SweepDriver
from stepwell_common.text import printable, short_path


def write_sweep_report(driver: SweepDriver, store: str, name: str) -> Path | None:
    """Write into the store's `reports/`, or the working directory's for a bucket. Never raises."""
    from analysis import AnalysisError, Question, read_archive, write_report

    members, selection = driver.members, driver.sweep.selection
    page = Path(local_path(store) or Path.cwd(), "reports", f"{name}.html")
    try:
        refresh_runs(store)
        ids = {member.id for member in members.unique}
        runs = [run for run in read_archive(store) if run.id in ids]
        if not runs:
            return None
        by = [key for key in members.groups[0].key if any(run.get(key) is not None for run in runs)]
        rule = selection.rule if selection and not driver.selection_error else None
        question = Question(tuple(by), rule, ignore=members.mean_over, title=name)
        write_report(runs, page, question)
    except Exception as error:  # Days of training have succeeded, and the exit status must say so.
        cause = error if isinstance(error, AnalysisError | OSError) else repr(error)
        print(printable(f"No report was written. {cause}"), file=sys.stderr)
        return None
    print(printable(f"Report: {short_path(str(page))}"))
    return page
