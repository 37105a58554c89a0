"""Reads the `.wandb` file that the W&B client keeps beside every run, through the client's own decoder.

Only the run's own fields, config, history, summary and system samples are taken. The file also holds
its author's e-mail address, machine and console output, which are left out.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from analysis.errors import AnalysisError, require
from analysis.importers.imported_run import ImportedRun
from analysis.runs.run import flatten, parse_non_finite

FIELDS = {"group": "run_group", "created_at": "start_time", "tags": "tags", "job_type": "job_type"}


def read_wandb_log(path: Path) -> list[ImportedRun]:
    # Without an exit record, the run was killed or is still going.
    run = ImportedRun("", "", [], state="crashed", is_segment=True)
    for record in _records(path):
        body = record.get(record.get("type", ""), {})
        match record.get("type"):
            case "run":
                run.id = body.get("run_id", run.id)
                run.name = body.get("display_name") or run.name or run.id
                run.metadata |= {ours: body[theirs] for ours, theirs in FIELDS.items() if theirs in body}
                run.config |= body.get("config", {}).get("update", {})
            case "config":
                run.config |= body.get("update", {})
            case "history":
                step = {"_step": int(body["step"].get("num", 0))} if "step" in body else {}
                run.rows.append(step | parse_non_finite(body.get("item", {})))
            case "summary":
                run.summary |= parse_non_finite(flatten(body.get("update", {})))
            case "stats" if "timestamp" in body and "created_at" in run.metadata:
                start, now = map(datetime.fromisoformat, (run.metadata["created_at"], body["timestamp"]))
                sample = {f"system.{key}": value for key, value in body.get("item", {}).items()}
                run.system.append({"_runtime": (now - start).total_seconds()} | sample)
            case "exit":
                run.state = "failed" if body.get("exit_code") else "finished"
    if not run.id:
        raise AnalysisError(f"{path} is not a W&B run's log, or it was cut off before the run began.")
    run.config = {key: value for key, value in run.config.items() if not key.startswith("_wandb")}
    run.summary = {key: value for key, value in run.summary.items() if not key.startswith("_")}
    return [run]


def _records(path: Path) -> Iterator[dict[str, Any]]:
    require("wandb")
    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_DIR": scratch, "WANDB_CACHE_DIR": scratch}
        command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", str(path)]
        with subprocess.Popen(
            command,
            env=os.environ | quiet,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as decoder:
            yield from map(json.loads, decoder.stdout or ())
