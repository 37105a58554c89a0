"""Reading the JSON Lines that a program appends to `$STEPWELL_METRICS`.

{"step": 3, "total": 12, "loss": 0.5}       metrics, and progress
{"step": 3, "checkpoint": "step-3"}         that folder under `$STEPWELL_CHECKPOINTS` is complete
{"result": {"accuracy": 0.9}}               part of the step's result

`stepwell_hooks` adds three keys: `_trainer`, the state of a trainer that it follows, `_snapshot`, the name
of a checkpoint in its own folder, and `_hint`, advice for the user.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from executor.errors import UsageError
from executor.store.withheld import WITHHELD
from executor.worker.context import AttemptContext
from stepwell_common import secrets

# Where this is set, progress is the number of times that the metric it names has been logged.
ITERATIONS_VARIABLE = "STEPWELL_ITERATIONS_OF"
_SAVED_FILE = ".stepwell-reports.json"


@dataclass
class _Progress:
    """Saved with each checkpoint, so that a resumed program has the same result. Field names are stored."""

    step: int = 0
    total: int = 0
    iterations: int = 0
    result: dict[str, Any] = field(default_factory=dict)


class MetricsReader:
    def __init__(self, ctx: AttemptContext, file: Path, checkpoints: Path, snapshots: Path) -> None:
        self._ctx, self._file, self._checkpoints, self._snapshots = ctx, file, checkpoints, snapshots
        self.offset = 0  # How much of the file has been read.
        self.trainer = ""  # Or "training", or "finished".
        last = ctx.last_checkpoint
        self.progress = _Progress(**(json.loads((last.path / _SAVED_FILE).read_text()) if last else {}))
        file.touch()

    def new_rows(self, to_the_end: bool) -> Iterator[dict[str, Any]]:
        with open(self._file, "rb") as lines:
            lines.seek(self.offset)
            for line in lines:
                if not (line.endswith(b"\n") or to_the_end):
                    return
                self.offset += len(line)
                if row := _parse(line):
                    yield row

    def apply(self, row: dict[str, Any]) -> None:
        progress, ctx = self.progress, self._ctx
        step, checkpoint = row.pop("step", None), row.pop("checkpoint", None)
        self.trainer, snapshot = row.pop("_trainer", self.trainer), row.pop("_snapshot", None)
        progress.total = int(row.pop("total", progress.total))
        if hint := row.pop("_hint", None):
            ctx.hint(str(hint))
        result = row.pop("result", {})
        metrics = dict(_flatten(row.pop("metrics", {}) | row))
        progress.step = progress.step + bool(metrics) if step is None else int(step)
        progress.result |= metrics | result
        if metrics:
            ctx.log(metrics, step=progress.step)
        if iteration_metric := os.environ.get(ITERATIONS_VARIABLE):
            progress.iterations += iteration_metric in metrics
            ctx.progress(max(0, progress.iterations - 1), 0)  # The first may come before any training.
        else:
            ctx.progress(progress.step, progress.total)
        if checkpoint is not None:
            self._save_checkpoint(self._reported(str(checkpoint)))
        elif snapshot is not None:
            self._save_checkpoint(self._snapshots / snapshot)

    def _reported(self, name: str) -> Path | None:
        """Return a checkpoint that the program reported, if this host has any of it."""
        saved = self._checkpoints / name
        is_ours = saved.exists() and self._checkpoints.resolve() in saved.resolve().parents
        if not any(self._ctx.gather(is_ours)):
            raise UsageError(
                f"The program reported the checkpoint {saved.name!r}, which is not in $STEPWELL_CHECKPOINTS. "
                "Write each one there under a new name, and report it once, when it is complete."
            )
        return saved if is_ours else None

    def _save_checkpoint(self, saved: Path | None) -> None:
        """Move a checkpoint into the store. During a copy, the program could delete or overwrite it."""
        with self._ctx.checkpoint(self.progress.step) as folder:
            if saved and saved.exists():
                _move_into(folder, list(saved.iterdir()) if saved.is_dir() else [saved])
                shutil.rmtree(saved, ignore_errors=True)
            (folder / _SAVED_FILE).write_text(json.dumps(secrets.mask_data(asdict(self.progress), WITHHELD)))


def _move_into(folder: Path, entries: list[Path]) -> None:
    """Other hosts may be moving folders of the same names there, so those are merged."""
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink():
            (folder / entry.name).mkdir(exist_ok=True)
            _move_into(folder / entry.name, list(entry.iterdir()))
        else:
            shutil.move(entry, folder / entry.name)


def _parse(line: bytes) -> dict[str, Any] | None:
    kinds = {"step": int | float, "total": int | float, "result": dict, "metrics": dict}
    try:
        row = json.loads(line)
        if isinstance(row, dict) and all(isinstance(row[k], kinds[k]) for k in kinds if k in row):
            return row
    except ValueError:
        pass
    if line.strip():  # A bad line is no reason to end days of training.
        example = '{"step": 1, "loss": 0.5}'
        print(f"Ignored {line[:200]!r} in $STEPWELL_METRICS. Write lines like {example}.", file=sys.stderr)
    return None


def _flatten(metrics: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif not (isinstance(value, list) or name.startswith("_")):
            yield prefix + name, value
