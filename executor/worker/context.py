"""The `ctx` of a running attempt."""

import contextlib
import dataclasses
import functools
import json
import math
import operator
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from executor.declare.context import Checkpoint, EarlierWork
from executor.declare.estimates import Hardware
from executor.declare.resources import to_bytes
from executor.declare.sources import Source
from executor.errors import UsageError
from executor.hardware.places import LOCAL
from executor.store import checkpoints
from executor.store.appended import read_rows
from executor.store.digests import digest
from executor.store.files import sizes_in
from executor.store.heartbeat import Status
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome, SavedCheckpoint, new_id
from executor.worker.earlier import open_earlier
from executor.worker.gang import Gang
from executor.worker.history import History
from executor.worker.inputs import Input
from executor.worker.jobs import Job, Update
from executor.worker.limits import CpuWatch
from executor.worker.usage import UsageTracker
from executor.worker.workspace import Workspace
from stepwell_common import secrets
from stepwell_common.numbers import to_float

if TYPE_CHECKING:
    from concurrent.futures import Future

_UPDATE_SECONDS = 0.2
_ROUTINE = {"done", "loss", "charged"}  # Changes of status that the driver need not hear of at once.
_SLOWEST_UPLOAD = 10**6  # Bytes per second.


class StopAttempt(BaseException):
    """Ends an attempt early. Not an Exception, so a step's own `except Exception` cannot catch it."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _StoredCheckpoint(Checkpoint):
    """A checkpoint of which nothing is fetched until it is asked for."""

    def __init__(self, saved: SavedCheckpoint, workspace: Workspace) -> None:
        self._saved, self._workspace = saved, workspace
        vars(self).update(step=saved.step)

    @property
    def path(self) -> Path:
        return self._workspace.fetch_checkpoint(self._saved)

    @property
    def names(self) -> list[str]:
        return sorted(self._saved.files)

    def open(self, names: Collection[str]) -> contextlib.AbstractContextManager[Path]:
        return self._workspace.borrow(self._saved, names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.step, self.path)


class AttemptContext:
    """Implements `Context`, which documents it, and adds what the worker calls around the step."""

    def __init__(
        self,
        job: Job,
        claim: Claim,
        ledger: Ledger,
        workspace: Workspace,
        gang: Gang,
        notice: threading.Event,
        emit: Callable[[Update], None],
        record_reads: Callable[[], str | None],
    ) -> None:
        self.out = workspace.path(claim.folder)
        self.rank, self.hosts = gang.rank, gang.hosts
        self.oom_retries = job.oom_retries
        self.status = Status()
        self.inputs: list[Input] = []
        self._last_active = self._last_saved = time.monotonic()
        self._job, self._claim, self._ledger, self._workspace = job, claim, ledger, workspace
        self._gang, self.notice, self._emit = gang, notice, emit
        self._history = History(workspace.history if gang.is_leader else None)
        self._sources: Sequence[Source] = ()
        self._saved = list(claim.checkpoints)
        self._saves, self._record_reads = 0, record_reads
        self._pending: SavedCheckpoint | None = None  # Its background files are still on their way.
        self._open_keys = [claim.folder]  # The folders that the step may write to.
        self._longest_gap, self._is_finishing, self._cpu = 0.0, False, CpuWatch()
        self._last_emitted = -math.inf
        self.usage_tracker = UsageTracker(self._resumed_at)

    @functools.cached_property
    def hardware(self) -> Hardware | None:
        from executor.cost.offers import Offers  # Few steps ask, and every worker would pay for it.

        return Offers(self._job.settings).at(self._job.place, self._job.how.resources).hardware

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        return _StoredCheckpoint(self._saved[-1], self._workspace) if self._saved else None

    @property
    def watched(self) -> str | None:
        """The metric on whose curve a sweep will pause this attempt."""
        return self._job.pause.metric if self._job.pause else None

    @functools.cached_property
    def earlier(self) -> EarlierWork | None:
        old = self._job.earlier
        if old is None or self._claim.checkpoints:
            return None
        work = open_earlier(self._ledger, self._workspace, old, self.watched)
        if work and isinstance(work.output, Input):
            self.inputs.append(work.output)  # So that the attempt fails if it is removed meanwhile.
        return work

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = self._history.append(metrics, step)
        loss = row.get("train/loss", row.get("loss"))
        self._update(loss=to_float(loss) if isinstance(loss, int | float) else self.status.loss)

    def progress(self, done: int, total: int) -> None:
        self.usage_tracker.progress(int(done))
        advanced = self.status.advanced or done > self._resumed_at
        self._update(done=int(done), total=int(total), advanced=advanced)

    def phase(self, name: str) -> None:
        self._update(phase=secrets.mask(str(name)))

    def hint(self, text: str) -> None:
        """Give advice, in the log and under the line that says that the step is done."""
        print(text)
        self._update(hint=text)

    def charge(self, usd: float | None) -> None:
        if usd is not None:
            if not 0 <= usd < math.inf:
                raise UsageError(f"A charge must be a number of dollars, 0 or more, not {usd!r}.")
            self._update(charged=self.status.charged + float(usd))
        elif self._job.settings.budget is None:
            self._update(has_unpriced_charge=True)
        else:
            raise UsageError(
                "A budget needs prices, and this step uses a service whose cost is unknown. For an Endpoint, "
                "set input_price and output_price; 0 will do for a server of your own."
            )

    def memoize[T](self, key: str, compute: Callable[[], T]) -> T:
        name = digest(key)
        file, files = f"memos/{name[:2]}/{name}.json", self._ledger.files
        if (memo := self._ledger.read_json(file)) is None:
            data = json.dumps({"value": compute(), "nonce": new_id()}).encode()
            # If two steps race, both use the first's value. A file that a power cut left empty is replaced.
            if not files.create(file, data) and (memo := self._ledger.read_json(file)) is None:
                files.write(file, data)
            memo = memo or json.loads(data)
        return memo["value"]

    @property
    def checkpoint_due(self) -> bool:
        overdue = time.monotonic() - self._last_saved >= self._job.settings.checkpoint_seconds
        self._record_pending(wait=False)
        return any(self._gang.gather((overdue and not self._pending) or bool(self._stop_reason())))

    @property
    def stopping(self) -> bool:
        return any(self._gang.gather(self._stop_reason()))

    @contextlib.contextmanager
    def checkpoint(self, step: int, keep: str | None = None) -> Iterator[Path]:
        step = operator.index(step)
        if keep is not None and not re.fullmatch(r"\w[\w.-]*", keep):
            raise UsageError(f"{keep!r} cannot label a checkpoint: use letters, digits, '.', '-' and '_'.")
        self._update(heeds_notice=True)
        self._record_pending(wait=True)
        self._saves += 1
        key = f"{self._claim.work}/checkpoints/{self._saves:06}-step-{step}"
        folder = self._workspace.fresh_folder(key)
        self._open_keys.append(key)
        try:
            yield folder
        except BaseException:
            self._workspace.discard(key)
            raise
        finally:
            self._open_keys.remove(key)
        self._check_inputs()  # Or a later run could resume from work done on an edited input.
        manifest, claim = self._workspace.publish(key), self._claim
        history, reads = (claim.history, self._history.close()), self._record_reads()
        self._pending = SavedCheckpoint(
            step, key, manifest.files, *history, keep, claim.store, reads, manifest.digests
        )
        self._record_pending(wait=False)
        self._last_saved = time.monotonic()
        if reason := next(filter(None, self._gang.gather(self._stop_reason())), None):
            self._record_pending(wait=True)
            raise StopAttempt(reason)

    def write_in_background(self, path: Path, write: Callable[[Path], object]) -> "Future[Any]":
        for key in self._open_keys:
            if (path := Path(os.path.abspath(path))).is_relative_to(folder := self._workspace.path(key)):
                return self._workspace.background(key).add(str(path.relative_to(folder)), write)
        raise UsageError(f"{path} is neither in ctx.out nor in a checkpoint that is being made.")

    def gather[T](self, value: T) -> list[T]:
        """Wait for every rank, and return their values with rank 0's first."""
        return self._gang.gather(value)

    def begin(self, sources: Sequence[Source]) -> None:
        """Check the inputs, clear the output and restore the history. Call it before the step."""
        self._sources = sources
        for source in sources:
            source.watch()
        self._check_inputs()
        self._workspace.fresh_folder(self._claim.folder)
        self._workspace.reserve(to_bytes(self._job.how.resources.disk), self._claim.estimate or {})
        for last in self._saved[-1:]:
            self._history.restore(read_rows(self._ledger.files, last.history, last.history_bytes))

    def finish(self) -> None:
        """Check the inputs and copy kept checkpoints to the output. Call it after the step."""
        self._is_finishing, self._last_active = True, time.monotonic()
        self._history.close()
        self._record_pending(wait=True)
        self._check_inputs()
        for kept in checkpoints.labelled(self._saved) if self._gang.is_leader else ():
            self._workspace.copy_to_output(kept, f"checkpoints/{kept.keep}")

    def save_pending_checkpoint(self) -> None:
        """After an error, finish the checkpoint that was on its way. In a gang, other ranks may be gone."""
        with contextlib.suppress(Exception, StopAttempt):
            if self.hosts == 1:
                self._record_pending(wait=True)

    def save_partial_output(self) -> None:
        """Upload what an attempt that will not commit has in `out`, if that is only on this machine."""
        self._is_finishing, self._last_active = True, time.monotonic()
        self._history.close()
        self._workspace.upload_partial_output()

    def is_stalled(self) -> bool:
        """Whether the attempt hangs. One that has shown long gaps, or has much to upload, is given longer."""
        limit = max(self._job.settings.stall_seconds, 3 * self._longest_gap)
        silence = time.monotonic() - max(self._last_active, self._workspace.last_upload)
        if self._is_finishing:
            return silence > limit and silence > limit + self._bytes_to_upload() / _SLOWEST_UPLOAD
        if self.status.done > 0:
            return silence > limit
        # A step need not report at all. But where accelerators are billed, it must at least be working.
        place = self._job.place
        if place.region == LOCAL or not (place.demand and place.demand.chips):
            return False
        return (silence if self.status.total else min(silence, self._cpu.idle_seconds())) > limit

    def _bytes_to_upload(self) -> int:
        kept = sum(sum(each.files.values()) for each in checkpoints.labelled(self._saved))
        return self.hosts * sum(sizes_in(self.out).values()) + kept

    def _record_pending(self, wait: bool) -> None:
        """Record the newest checkpoint once every rank's files are in the store. All ranks call this."""
        if (saved := self._pending) is None:
            return
        if not (wait or all(self._gang.gather(self._workspace.is_uploaded(saved.folder)))):
            return
        self._pending, claim = None, self._claim
        rest = self._workspace.await_background(saved.folder)
        saved = dataclasses.replace(
            saved, files=saved.files | rest.files, digests=saved.digests | rest.digests
        )
        self._workspace.sync()
        earlier, self._saved = self._saved, checkpoints.retained([*self._saved, saved])
        obsolete = [each for each in earlier if each not in self._saved]
        if not self._gang.from_leader(lambda: checkpoints.record(self._ledger, claim, saved, obsolete)):
            raise StopAttempt(Outcome.LOST)
        for checkpoint in [*earlier, saved]:
            self._workspace.remove_local_copy(checkpoint, only_if_large=checkpoint not in obsolete)
        self._update(advanced=True, checkpointed=self.status.checkpointed or saved.step > self._resumed_at)

    @property
    def _resumed_at(self) -> int:
        return self._claim.checkpoints[-1].step if self._claim.checkpoints else 0

    def _check_inputs(self) -> None:
        for source in self._sources:
            source.check_unchanged()
        self._ledger.files.each(Input.check_unchanged, self.inputs)

    def _stop_reason(self) -> Outcome | None:
        if not self.status.heeds_notice:
            self._update(heeds_notice=True)
        if self.notice.is_set():
            return Outcome.STOPPED
        pause, status = self._job.pause, self.status
        if pause is None or not status.done or 0 < status.total <= status.done:
            return None
        logged_at = self._history.last_steps.get(pause.metric, -math.inf)
        return Outcome.PAUSED if min(status.done, logged_at) >= pause.target(status.total) else None

    def _update(self, **changes: Any) -> None:
        before, now = vars(self.status), time.monotonic()
        self.status = self.status.changed(changes)
        self._longest_gap, self._last_active = max(self._longest_gap, now - self._last_active), now
        is_news = (rare := changes.keys() - _ROUTINE) and any(changes[name] != before[name] for name in rare)
        if is_news or now - self._last_emitted > _UPDATE_SECONDS:
            self._last_emitted = self._last_active
            self._emit(Update(self._claim.hash, self.status))
