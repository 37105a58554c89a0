"""`ctx`: everything that a running step can ask of the executor."""

import contextlib
import dataclasses
import json
import math
import operator
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executor.errors import UsageError
from executor.jobs import Job, Status
from executor.store import checkpoints
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome, SavedCheckpoint
from executor.worker.devices import memory_metrics
from executor.worker.workspace import Workspace

_REPORT_SECONDS = 0.2
_SYSTEM_METRICS_SECONDS = 1.0


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path


class AttemptOver(BaseException):
    """Ends an attempt early. It is no Exception, so that a step's own `except Exception` lets it through."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Context:
    """The first argument of every step."""

    def __init__(
        self,
        job: Job,
        claim: Claim,
        ledger: Ledger,
        workspace: Workspace,
        notice: threading.Event,
        report: Callable[[Status], None],
    ) -> None:
        self.out = workspace.fresh_folder(claim.folder)
        self.rank, self.hosts = 0, 1
        self.oom_retries = job.oom_retries
        self.status = Status()
        self._job, self._claim, self._ledger, self._workspace = job, claim, ledger, workspace
        self._notice, self._report = notice, report
        self._saved = list(claim.checkpoints)
        self._saves = 0
        self._started = self._last_saved = time.monotonic()
        self._reported = -math.inf
        self._measured: tuple[float, int] | None = None
        self._last_row: dict[str, Any] = {}
        self._judged_step: float = -math.inf  # The latest step at which the sweep's metric was logged.
        self._earlier_runtime = 0.0
        self._logging = threading.Lock()
        if self._saved:
            self._restore_history(self._saved[-1])

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to resume from, whichever attempt made it."""
        return Checkpoint(self._saved[-1].step, self._local(self._saved[-1])) if self._saved else None

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add a row to the history. Without `step`, it follows the row before."""
        row = {name: _number(name, value) for name, value in metrics.items()}
        with self._logging:
            step = self._last_row.get("_step", -1) + 1 if step is None else operator.index(step)
            runtime = self._earlier_runtime + time.monotonic() - self._started
            row = {"_step": step, "_runtime": runtime, "_timestamp": time.time()} | self._measure(step) | row
            with open(self._workspace.path(self._claim.history), "a") as history:
                history.write(json.dumps(row) + "\n")
            self._note(row)
        loss = row.get("train/loss", row.get("loss"))
        if isinstance(loss, int | float):
            self._update(loss=loss)

    def progress(self, done: int, total: int) -> None:
        """Report real work finished, in the units of `log`'s steps. A total of 0 means unknown."""
        before_now = self._claim.checkpoints[-1].step if self._claim.checkpoints else 0
        self._update(done=int(done), total=int(total), advanced=self.status.advanced or done > before_now)

    def phase(self, name: str) -> None:
        """Say what the step is busy with, for the display."""
        self._update(phase=str(name))

    @property
    def checkpoint_due(self) -> bool:
        """Whether the timer has run out, a stop notice has come, or the sweep wants a pause here."""
        return self.stopping or time.monotonic() - self._last_saved >= self._job.settings.checkpoint_seconds

    @property
    def stopping(self) -> bool:
        """Whether the next checkpoint will end this attempt."""
        if not self.status.heeds_notice:
            self._update(heeds_notice=True)
        return self._notice.is_set() or self._at_pause()

    @contextlib.contextmanager
    def checkpoint(self, step: int, keep: str | None = None) -> Iterator[Path]:
        """An empty folder, which becomes a checkpoint if the block ends cleanly.

        The newest two are kept, and so is the newest with each label `keep`. Those with a label end up in
        the output, under checkpoints/<label>. After a notice or at a pause, the attempt ends with the block.
        """
        step = operator.index(step)
        if keep is not None and not re.fullmatch(r"\w[\w.-]*", keep):
            raise UsageError(f"{keep!r} cannot label a checkpoint: use letters, digits, '.', '-' and '_'.")
        self._update(heeds_notice=True)
        self._saves += 1
        key = f"{self._claim.work}/checkpoints/{self._saves:06}-step-{step}"
        folder = self._workspace.fresh_folder(key)
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._save(step, key, keep)
        if self.stopping:
            raise AttemptOver(Outcome.STOPPED if self._notice.is_set() else Outcome.PAUSED)

    def gather_kept_checkpoints(self) -> None:
        for checkpoint in {each.keep: each for each in self._saved if each.keep}.values():
            shutil.copytree(self._local(checkpoint), self.out / "checkpoints" / str(checkpoint.keep))

    def _save(self, step: int, key: str, keep: str | None) -> None:
        for (
            source
        ) in self._job.sources:  # Or a later run on the restored source would resume from tainted work.
            source.check_unchanged()
        files = self._workspace.publish(key)
        history = self._workspace.path(self._claim.history)
        logged = history.stat().st_size if history.exists() else 0
        self._workspace.sync()
        if self._ledger.has_ended(self._claim):
            raise AttemptOver(Outcome.LOST)
        saved = SavedCheckpoint(step, key, files, self._claim.history, logged, keep)
        self._ledger.files.create(f"{key}.json", saved.to_bytes(), durable=True)
        earlier, self._saved = self._saved, checkpoints.worth_keeping([*self._saved, saved])
        # A successor may have pinned the older ones, unless the lease outlasted the making of this one.
        if self._ledger.has_ended(self._claim):
            raise AttemptOver(Outcome.LOST)
        for spent in (each for each in earlier if each not in self._saved):
            checkpoints.discard(self._ledger, spent)
            shutil.rmtree(self._workspace.path(spent.folder), ignore_errors=True)
        self._last_saved = time.monotonic()
        self._update(advanced=True)

    def _local(self, checkpoint: SavedCheckpoint) -> Path:
        folder = self._workspace.path(checkpoint.folder)
        if not folder.exists():
            folder.mkdir(parents=True)
            self._ledger.files.fetch(checkpoint.folder, checkpoint.files, folder)
        return folder

    def _restore_history(self, checkpoint: SavedCheckpoint) -> None:
        """Start from the rows that were logged before the checkpoint, so that replayed steps appear once."""
        rows = (self._ledger.files.read(checkpoint.history) or b"")[: checkpoint.history_bytes]
        rows = rows[: rows.rfind(b"\n") + 1]
        self._workspace.path(self._claim.history).write_bytes(rows)
        for line in rows.splitlines():
            self._note(json.loads(line))
        self._earlier_runtime = self._last_row.get("_runtime", 0.0)

    def _note(self, row: dict[str, Any]) -> None:
        self._last_row = row
        if self._job.pause and self._job.pause.metric in row:
            self._judged_step = row["_step"]

    def _at_pause(self) -> bool:
        pause, status = self._job.pause, self.status
        if pause is None or not status.done or 0 < status.total <= status.done:
            return False
        return min(status.done, self._judged_step) >= pause.target(status.total)

    def _measure(self, step: int) -> dict[str, float]:
        now = time.monotonic()
        then, step_then = self._measured or (-math.inf, step)
        if now - then < _SYSTEM_METRICS_SECONDS or (self._measured and step <= step_then):
            return {}
        self._measured = now, step
        rate = {"throughput/steps_per_second": (step - step_then) / (now - then)} if step > step_then else {}
        return memory_metrics() | rate

    def _update(self, **changes: Any) -> None:
        before, self.status = self.status, dataclasses.replace(self.status, **changes)
        routine = dataclasses.replace(before, done=self.status.done, loss=self.status.loss) == self.status
        if not routine or time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            self._report(self.status)


def _number(name: str, value: Any) -> Any:
    if not isinstance(name, str):
        raise UsageError(f"A metric's name must be text, not {name!r}.")
    if value is None or isinstance(value, bool | int | str):
        return value
    try:
        number = value.item() if hasattr(value, "item") else value
        return number if isinstance(number, int) else float(number)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The metric {name!r} is a {type(value).__name__}. Log one number a name.") from None
