"""Runs as `sitecustomize` in a program's own Python, and copies its W&B logs to `$STEPWELL_METRICS`.

The client's offline file is buffered and has no public reader, so it comes too late for a canary or a pause.
That Python may be old and need not have Stepwell, so this uses the standard library alone.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any


def _numbers(values: Mapping[Any, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found[str(name)] = _numbers(value)
        elif isinstance(value, (int, float)):
            found[str(name)] = value
        elif hasattr(value, "item"):
            with contextlib.suppress(Exception):  # Each array library has its own error for "not one number".
                found.update(_numbers({name: value.item()}))
    return found


def _append_row(**row: Any) -> None:
    with open(os.environ["STEPWELL_METRICS"], "a") as file:
        file.write(json.dumps(row) + "\n")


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


def _patch(wandb: Any) -> None:
    run, summary = wandb.sdk.wandb_run.Run, wandb.sdk.wandb_summary.Summary
    original_log, original_update = run.log, summary.update
    current = int(os.environ.get("STEPWELL_RESUME_STEP") or -1) + 1

    @functools.wraps(original_log)
    def log(self: Any, data: Any, step: int | None = None, commit: bool | None = None, **rest: Any) -> None:
        nonlocal current
        numbers = _numbers(data) if isinstance(data, Mapping) else {}  # The client rewrites what it is given.
        original_log(self, data, step, commit, **rest)
        if step is None or step >= current:  # W&B drops rows for earlier steps.
            current = current if step is None else int(step)
            _append_row(step=current, metrics=numbers)
            current += bool(commit or (commit is None and step is None))

    @functools.wraps(original_update)
    def update(self: Any, values: Any) -> None:
        _append_row(result=_numbers(values))
        original_update(self, values)

    def log_artifact(self: Any, *arguments: Any, **options: Any) -> Any:
        artifact = original_log_artifact(self, *arguments, **options)
        _copy_artifact(artifact, self.id)
        return artifact

    run.log, summary.update = log, update
    if "_STEPWELL_WANDB_ARTIFACTS" in os.environ:
        original_log_artifact, run._log_artifact = run._log_artifact, log_artifact


class _ImportHook:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "wandb" else None
        if spec is None or spec.origin is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            if hasattr(module, "sdk"):
                _patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def _guard_inputs(file: str, *folders: Any) -> None:
    spec: Any = importlib.util.spec_from_file_location("_stepwell_write_guard", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.guard_this_process(*folders)


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if "STEPWELL_METRICS" in os.environ:
        sys.meta_path.insert(0, _ImportHook())
    if "_STEPWELL_WRITE_GUARD" in os.environ and hasattr(sys, "addaudithook"):
        with contextlib.suppress(OSError):  # In a container, the file may be out of reach.
            _guard_inputs(*json.loads(os.environ["_STEPWELL_WRITE_GUARD"]))
    _run_shadowed_sitecustomize()
