"""A program's link to its worker: rows go out through `$STEPWELL_METRICS`, and requests come back in a file.

A command may train several times, in one process or in many. Each time is a `Stage`, whose steps are counted
on from those before it. After a resume the earlier stages run again, unreported, to rebuild what the
program had in memory.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from stepwell_hooks import (
    CONTROL_FILE,
    FOLDER_VARIABLE,
    NO_CHECKPOINTS_FILE,
    RESUMED_FILE,
    SELF_REPORTING_FILE,
    snapshots,
)
from stepwell_hooks.signals import DeferredSigterm

_PROGRESS_SECONDS = 0.2
_REPLY_SECONDS = 10  # Past this, the worker is busy with an upload, and training must not wait for it.


def is_connected() -> bool:
    """Whether this program was started by a `command`."""
    return FOLDER_VARIABLE in os.environ


def is_self_reporting() -> bool:
    return private(SELF_REPORTING_FILE).exists()


def private(name: str) -> Path:
    return Path(os.environ[FOLDER_VARIABLE], name)


def warn(text: str) -> None:
    print(f"Stepwell: {text}", file=sys.stderr)


def hint(text: str) -> None:
    """Give advice that the launch shows, since few people read the log of a step that succeeds."""
    append_row(_hint=text)


def numbers(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the values that are single numbers, in nested mappings too."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found[str(name)] = numbers(value)
        elif isinstance(value, (int, float)):
            found[str(name)] = value
        elif hasattr(value, "item"):
            with contextlib.suppress(Exception):  # Each array library has its own error for "not one number".
                found.update(numbers({name: value.item()}))
    return found


def append_row(**row: Any) -> int:
    """Send a row. Returns the offset of its end."""
    with open(os.environ["STEPWELL_METRICS"], "ab", buffering=0) as file:
        file.write(f"{json.dumps(row)}\n".encode())
        return file.tell()


def log(metrics: dict[str, Any], step: int) -> None:
    """Send metrics. Once a trainer has started, its step counts in place of `step`."""
    if Stage.current:
        Stage.current.log(metrics)
    elif not _is_replaying():
        append_row(step=_steps_before() + step, metrics=metrics)


def _finished_stages() -> list[tuple[int, str]]:
    """Return the number of steps and the label of each stage that has finished in this attempt."""
    file = private("stages")
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def _steps_before() -> int:
    return sum(steps for steps, _ in _finished_stages())


def _label(settings: Sequence[object]) -> str:
    """Digest what tells a stage from the program's others, and is the same in every attempt."""
    text = repr(settings)
    for root in snapshots.roots():
        text = text.replace(os.path.realpath(root), "").replace(root, "")
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_replaying() -> bool:
    """Whether the program has yet to reach the checkpoint that it resumes from. Its history has all this."""
    return snapshots.last() is not None and not private(RESUMED_FILE).exists()


def _control() -> dict[str, Any]:
    return json.loads(private(CONTROL_FILE).read_text())


def _is_sigterm_ours() -> bool:
    """Whether SIGTERM would only end the program. Lightning's handler does that too, a little later."""
    handler = signal.getsignal(signal.SIGTERM)
    return handler == signal.SIG_DFL or "lightning" in type(handler).__module__


class Stage:
    """One call of a trainer's `train` or `fit`. Every rank has one, and only the leader's sends anything."""

    current: Stage | None = None

    def __init__(self, *settings: object) -> None:
        self.labels = [*(label for _, label in _finished_stages()), _label(settings)]  # Its own is last.
        self.index, self._offset = len(self.labels) - 1, _steps_before()
        last = snapshots.last()
        expected = last.stages[self.index :] if last else []
        if self.labels[-1] in expected and self.labels[-1] != expected[0]:
            raise RuntimeError(
                "The program has skipped a call of train or fit that it made before its checkpoint, so the "
                "wrong call would resume. Make each call that it may skip a step of its own, or use --force."
            )
        self.resumes_from = last if len(expected) == 1 else None
        self.step = self._total = self._polled_step = 0
        self._sends, self._reported = False, 0.0
        self._logged: dict[str, Any] = {}
        self._awaited = self._stored = 0  # Offsets of the last rows that the worker had to answer.
        self._lock: IO[str] | None = None
        self._sigterm: DeferredSigterm | None = None

    def start(self, step: int, total: int, is_leader: bool) -> None:
        Stage.current, self.step, self._total, self._polled_step = self, step, total, step
        if threading.current_thread() is threading.main_thread() and _is_sigterm_ours():
            self._sigterm = DeferredSigterm(lambda: _control()["due"] and _control()["stopping"])
        if is_leader and self.resumes_from:
            private(RESUMED_FILE).touch()
        self._sends = is_leader and not _is_replaying()
        if self._sends:
            self._watch_for_other_trainers()
            self._send(_trainer="training")

    def advance(self, step: int) -> None:
        """Report progress, or with the same step as before, that the trainer is alive."""
        if step != self.step:
            self.step, self._logged = step, {}
        if self._sends and time.monotonic() - self._reported > _PROGRESS_SECONDS:
            self._send()

    def log(self, metrics: dict[str, Any]) -> None:
        """Send metrics once, though the trainer also hands them to W&B and TensorBoard."""
        new = {name: value for name, value in metrics.items() if repr(self._logged.get(name)) != repr(value)}
        self._logged.update(new)
        if not (self._sends and new):
            return
        end, control = self._send(metrics=new), _control()
        if control["watched"] in new and control["read"] >= self._awaited:
            self._awaited = end  # This may be a rung, and fast steps would run far past it.
            self._wait_until_read(end, _REPLY_SECONDS)

    def report_result(self, result: dict[str, Any]) -> None:
        if self._sends:
            append_row(result=result)

    def is_new_step(self) -> bool:
        """Whether there was a step since the last call, and so something to save."""
        is_new, self._polled_step = self.step > self._polled_step, self.step
        return is_new

    def wants_checkpoint(self, trainer_saved: bool) -> bool:
        """Whether to save now. Only the leader knows, and must tell the other ranks."""
        if not self._sends or private(NO_CHECKPOINTS_FILE).exists():
            return False
        control = _control()
        return trainer_saved or (control["due"] and control["read"] >= self._stored)

    def report_checkpoint(self, folder: Path) -> None:
        """Hand over a snapshot. If the attempt is to stop, this process is ended before the call returns."""
        self._stored = self._send(_snapshot=str(folder.relative_to(private(""))))
        if _control()["stopping"]:
            self._wait_until_read(self._stored, float("inf"))

    def finish(self, is_local_leader: bool) -> None:
        """End the stage. A host's other ranks must wait for its first before they begin another."""
        self._total = self._total or self.step  # An early stop must not move a rung at a fraction of it.
        if self._sends:
            self._send(_trainer="finished")
        if is_local_leader:
            with private("stages").open("a") as file:
                file.write(f"{json.dumps([self.step, self.labels[-1]])}\n")
        self._release()

    def abandon(self) -> None:
        """End a stage that raised an error, which the program may catch."""
        if self._lock and not self._lock.closed:
            self._send(_trainer="")
        self._release()

    def _release(self) -> None:
        if self._lock:
            self._lock.close()
        if self._sigterm:
            self._sigterm.close()

    def _send(self, **row: Any) -> int:
        self._reported = time.monotonic()
        total = self._total and self._offset + self._total
        return append_row(step=self._offset + self.step, total=total, **row)

    def _wait_until_read(self, offset: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while _control()["read"] < offset and time.monotonic() < deadline:
            time.sleep(0.005)

    def _watch_for_other_trainers(self) -> None:
        if self._lock:
            return
        self._lock = private("training").open("w")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            private(NO_CHECKPOINTS_FILE).touch()
            warn("two trainers run at once, so neither is checkpointed. Make each a command of its own.")
        except OSError:  # Some network file systems have no locks.
            pass
