"""A clock for budgets that only steps can advance, so that a busy machine spends nothing.

`stop_the_clock` is called in the driver's process, and `spend` in steps, with the same working directory.
"""

import functools
from pathlib import Path

from executor.driver.budget.spend import SpendTracker
from tests.project import ROOT, until

_REQUEST = Path("seconds-to-spend")


def spend(seconds):
    """Bill the running step for `seconds`, and return once the driver has counted them."""
    draft = _REQUEST.with_suffix(".draft")
    draft.write_text(str(seconds))
    draft.rename(_REQUEST)
    until(lambda: not _REQUEST.exists())


def stop_the_clock(patch=setattr):
    spent, listen = [], SpendTracker.poll

    def listen_then_count(tracker, timeout):
        # A step's start is reported before it can ask, so this call hears of the start, if none has yet.
        asked = _REQUEST.exists()
        events = listen(tracker, timeout)
        if asked:
            spent.append(float(_REQUEST.read_text()))
            _REQUEST.unlink()
        return events

    patch(SpendTracker, "__init__", functools.partialmethod(SpendTracker.__init__, clock=lambda: sum(spent)))
    patch(SpendTracker, "poll", listen_then_count)


def stop_the_clock_in(project):
    """Make the project's experiment stop the clock, and give its steps `spend` and `until`."""
    project.env["PYTHONPATH"] = str(ROOT)
    start = "from tests.billing import spend, stop_the_clock, until\nstop_the_clock()\n"
    project.write("experiment.py", start + (project.folder / "experiment.py").read_text())
