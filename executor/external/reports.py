"""What a program tells us: JSON objects, one a line, that it appends to the file `$STEPWELL_METRICS`.

{"step": 3, "total": 12, "loss": 0.5}       metrics, and progress
{"step": 3, "checkpoint": "step-3"}         that folder under `$STEPWELL_CHECKPOINTS` is whole
{"result": {"accuracy": 0.9}}               part of the step's result
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from executor.declare.context import Context
from executor.errors import UsageError

# Where this is set, progress is the number of times that the metric it names has been logged.
ITERATIONS_VARIABLE = "STEPWELL_ITERATIONS_OF"
_SAVED = ".stepwell-reports.json"


@dataclass
class _SoFar:
    """Kept with each checkpoint, so that a resumed program has the same result."""

    step: int = 0
    total: int = 0
    iterations: int = 0
    result: dict[str, Any] = field(default_factory=dict)


class Reports:
    def __init__(self, ctx: Context, file: Path, checkpoints: Path) -> None:
        self._ctx, self._file, self._checkpoints, self._offset = ctx, file, checkpoints, 0
        last = ctx.last_checkpoint
        self.so_far = _SoFar(**json.loads((last.path / _SAVED).read_text())) if last else _SoFar()
        file.touch()

    def unread(self, to_the_end: bool) -> Iterator[dict[str, Any]]:
        with open(self._file, "rb") as lines:
            lines.seek(self._offset)
            for line in lines:
                if not (line.endswith(b"\n") or to_the_end):
                    return
                self._offset += len(line)
                if report := _parsed(line):
                    yield report

    def apply(self, report: dict[str, Any]) -> None:
        so_far, ctx = self.so_far, self._ctx
        step, checkpoint = report.pop("step", None), report.pop("checkpoint", None)
        so_far.total = int(report.pop("total", so_far.total))
        result = report.pop("result", {})
        metrics = dict(_flat(report.pop("metrics", {}) | report))
        so_far.step = so_far.step + bool(metrics) if step is None else int(step)
        so_far.result |= metrics | result
        if metrics:
            ctx.log(metrics, step=so_far.step)
        if counted := os.environ.get(ITERATIONS_VARIABLE):
            so_far.iterations += counted in metrics
            ctx.progress(max(0, so_far.iterations - 1), 0)  # The first may come before any training.
        else:
            ctx.progress(so_far.step, so_far.total)
        if checkpoint is not None:
            self._take(self._checkpoints / str(checkpoint))

    def _take(self, saved: Path) -> None:
        """Moved and not copied, so that the program cannot delete or overwrite it half way."""
        if not (saved.exists() and self._checkpoints.resolve() in saved.resolve().parents):
            raise UsageError(
                f"The program reported the checkpoint {saved.name!r}, which is not in $STEPWELL_CHECKPOINTS. "
                "Write each one there under a new name, and report it once, when it is whole."
            )
        with self._ctx.checkpoint(self.so_far.step) as folder:
            for entry in list(saved.iterdir()) if saved.is_dir() else [saved]:
                shutil.move(entry, folder)
            shutil.rmtree(saved, ignore_errors=True)
            (folder / _SAVED).write_text(json.dumps(asdict(self.so_far)))


def _parsed(line: bytes) -> dict[str, Any] | None:
    kinds = {"step": int | float, "total": int | float, "result": dict, "metrics": dict}
    try:
        report = json.loads(line)
        if isinstance(report, dict) and all(
            isinstance(report[k], kinds[k]) for k in kinds.keys() & report.keys()
        ):
            return report
    except ValueError:
        pass
    if line.strip():  # No reason to end days of training.
        example = '{"step": 1, "loss": 0.5}'
        print(f"Ignored {line[:200]!r} in $STEPWELL_METRICS. Write lines like {example}.", file=sys.stderr)
    return None


def _flat(metrics: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif not (isinstance(value, list) or name.startswith("_")):
            yield prefix + name, value
