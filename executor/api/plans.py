"""Get an experiment's plan without running it, by starting its own launch with a plan request."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from executor.driver.display.graph import GraphStep, draw_steps
from executor.driver.reruns.last_launch import LastLaunch
from executor.driver.reruns.plan_request import VARIABLE, Inspector, PlanRequest
from executor.driver.reruns.prompt import by_reason
from executor.errors import StoreError, UsageError
from stepwell_common import secrets
from stepwell_common.text import printable

type Steps = list[dict[str, Any]]


def request_plan(
    argv: list[str],
    store: str | None,
    named: list[str],
    keep: bool,
    dry_run: bool,
    inspector: Inspector | None = None,
) -> Steps:
    """Start `python ARGV`, and return what it says of each step. With `keep`, it keeps results over edits."""
    with tempfile.TemporaryDirectory(prefix="stepwell-") as folder:
        report = Path(folder, "report.jsonl")
        env = os.environ | {
            VARIABLE: json.dumps(vars(PlanRequest(str(report), keep, dry_run, named, inspector)))
        }
        env |= {"STEPWELL_STORE": store} if store else {}
        command = command_text(argv)
        if status := subprocess.call([sys.executable, *argv], env=env, stdout=subprocess.DEVNULL):
            raise (UsageError if status == 2 else StoreError)(f"{command} could not make its plan.")
        if not report.exists():
            raise UsageError(f"{command} launched no steps. Name a script that calls main() or run().")
        steps: dict[str, dict[str, Any]] = {}
        for step in map(json.loads, report.read_text().splitlines()):
            if "kept" not in steps.get(step["hash"], ()):  # A script's later run() finds it cached.
                steps[step["hash"]] = step
        return list(steps.values())


def draw_plan(steps: Steps, style: str) -> str:
    return draw_steps([GraphStep._make(map(step.get, GraphStep._fields)) for step in steps], style)


def command_text(argv: list[str]) -> str:
    """A launch's command as the user would type it, with secrets masked."""
    words = ["stepwell", *argv[argv.index("sweep") :]] if "sweep" in argv else ["python", *argv]
    return printable(shlex.join(secrets.scrub(words)))
