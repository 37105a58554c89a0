"""Copies what a program logs to W&B.

The client's offline file is buffered and has no public reader, so it comes too late for a canary or a pause.
"""

from __future__ import annotations

import fnmatch
import functools
import math
import os
import shutil
from collections.abc import Mapping
from typing import Any

from stepwell_hooks import channel


class _Steps:
    """The training step of each row: the value of a declared step metric, or else W&B's own step."""

    def __init__(self) -> None:
        self.declared: dict[str, str] = {}  # The step metric of each name or glob.
        self._last_declared: int | None = None
        self._own = int(os.environ.get("STEPWELL_RESUME_STEP") or -1) + 1

    def of_row(self, row: dict[str, Any], step: int | None, commit: bool | None) -> int | None:
        """None if W&B drops the row, because it is for an earlier step."""
        if step is not None and step < self._own and not (self.declared or channel.Stage.current):
            return None
        own = self._own if step is None else int(step)
        self._own = own + bool(commit or (commit is None and step is None))
        for pattern, metric in self.declared.items():
            value = row.get(metric)
            if isinstance(value, (int, float)) and math.isfinite(value) and _applies(pattern, metric, row):
                self._last_declared = int(value)
        return own if self._last_declared is None else self._last_declared


def _applies(pattern: str, metric: str, row: dict[str, Any]) -> bool:
    return len(row) == 1 or any(name != metric and fnmatch.fnmatchcase(name, pattern) for name in row)


def _copy_artifact(artifact: Any, run_id: str) -> None:
    """Copy an artifact's files to `NAME/v0`, `NAME/v1` and so on. Offline, the client only lists them."""
    name = artifact.name.partition(":")[0].replace(f"run-{run_id}-", "").replace(f"-{run_id}", "")
    versions = os.path.join(os.environ["_STEPWELL_WANDB_ARTIFACTS"], name)
    os.makedirs(versions, exist_ok=True)
    folder = os.path.join(versions, f"v{len(os.listdir(versions))}")
    for path, entry in artifact.manifest.entries.items():
        if entry.local_path:
            os.makedirs(os.path.dirname(os.path.join(folder, path)), exist_ok=True)
            shutil.copyfile(entry.local_path, os.path.join(folder, path))


def patch(wandb: Any) -> None:
    if not hasattr(wandb, "sdk"):  # A project's own module of that name.
        return
    run, summary, steps = wandb.sdk.wandb_run.Run, wandb.sdk.wandb_summary.Summary, _Steps()
    original_log, original_define, original_update = run.log, run.define_metric, summary.update

    @functools.wraps(original_log)
    def log(self: Any, data: Any, step: int | None = None, commit: bool | None = None, **rest: Any) -> None:
        row = channel.numbers(data) if isinstance(data, Mapping) else {}  # The client rewrites its argument.
        original_log(self, data, step, commit, **rest)
        if (at := steps.of_row(row, step, commit)) is not None:
            channel.log(row, at)

    @functools.wraps(original_define)
    def define_metric(self: Any, name: str, step_metric: Any = None, *rest: Any, **options: Any) -> Any:
        if step_metric is not None:
            steps.declared[name] = getattr(step_metric, "name", step_metric)
        return original_define(self, name, step_metric, *rest, **options)

    @functools.wraps(original_update)
    def update(self: Any, values: Any) -> None:
        channel.append_row(result=channel.numbers(values))
        original_update(self, values)

    def log_artifact(self: Any, *arguments: Any, **options: Any) -> Any:
        artifact = original_log_artifact(self, *arguments, **options)
        _copy_artifact(artifact, self.id)
        return artifact

    run.log, run.define_metric, summary.update = log, define_metric, update
    if "_STEPWELL_WANDB_ARTIFACTS" in os.environ:
        original_log_artifact, run._log_artifact = run._log_artifact, log_artifact
