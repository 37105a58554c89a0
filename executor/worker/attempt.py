"""One attempt: claim, run, commit."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from executor.errors import StoreError, UsageError
from executor.hardware.devices import device_names
from executor.hardware.places import LOCAL
from executor.reads.records import changed_since, mark_passed_files, record
from executor.reads.tracer import Call, Tracer
from executor.store import cache, checkpoints, space
from executor.store.bucket import import_filesystem, open_files
from executor.store.files import local_path
from executor.store.heartbeat import Heartbeat, HeartbeatThread
from executor.store.leases import this_holder
from executor.store.ledger import Ledger
from executor.store.outputs import damage_to
from executor.store.records import Claim, Ending, Outcome
from executor.store.withheld import WITHHELD
from executor.worker import provenance, write_guard
from executor.worker.bundle import Bundle
from executor.worker.context import AttemptContext, StopAttempt
from executor.worker.failures import format_error, is_out_of_memory
from executor.worker.gang import Gang
from executor.worker.inputs import Input
from executor.worker.jobs import ClaimLost, Died, Ended, Event, Job, Update
from executor.worker.limits import Allowance
from executor.worker.logs import LogWriter
from executor.worker.pickling import unpack_call
from executor.worker.project import Project
from executor.worker.workspace import Workspace
from stepwell_common import secrets
from stepwell_common.text import duration

MAX_RESULT_BYTES = 16 * 2**20
_MAX_ERROR_CHARS = 20_000
# An fsync takes longer than redoing a step this short, and damage from a power cut is detected on reading.
_FSYNC_AFTER_SECONDS = 1.0


class Worker:
    """Runs attempts one after another, with one snapshot of the project.

    Set `notice` to ask the running step to checkpoint and stop. `die` must kill the process. It is called
    when the lease is lost, since nothing else is sure to stop a step.
    """

    def __init__(self, bundle: Bundle, emit: Callable[[Event], None], die: Callable[[], None]) -> None:
        self.logs = LogWriter()  # It forks, so it comes before any thread.
        self.notice = threading.Event()
        self.project, self.emit, self.die = Project(bundle), emit, die
        self.last_ending: Ending | None = None  # Saves a read, since the next step usually depends on it.
        self.functions_run: set[str] = set()

    @functools.cached_property
    def heartbeat_thread(self) -> HeartbeatThread:
        return HeartbeatThread()

    def prepare(self, sample: Job) -> bool:
        """Do once what every fork would otherwise do. If that fails, the attempt will try it and say why."""
        try:
            self.project.set_up(sample.imports)
            this_holder()
            if local_path(store := sample.settings.store):
                _record_libraries(store)
            else:
                import_filesystem(store)  # Opening it would start a thread.
            Tracer.prepare(sample.settings)
        except BaseException:
            return False
        return True

    def attempt(self, job: Job) -> Ended | ClaimLost | Died:
        gang = Gang(job.rank_info)
        try:
            claim = gang.from_leader(lambda: self._acquire(job))
            return _Attempt(self, job, claim, gang).run() if isinstance(claim, Claim) else claim
        except OSError as error:
            if not space.is_full(error):
                raise
            return Died(job.claim.hash, space.full_message(error.filename))
        finally:
            cache.release_all()

    def _acquire(self, job: Job) -> Claim | Ended | ClaimLost:
        ledger, claim = _ledger(job.settings.store), job.claim
        if not _inputs_are_current(ledger, job):
            return Ended(claim.hash, claim.ending(Outcome.SUPERSEDED))
        if problem := _damaged_input(ledger, job, self.last_ending):  # The next plan rebuilds that input.
            return Ended(claim.hash, claim.ending(Outcome.SUPERSEDED, error=problem))

        @functools.cache
        def is_unchanged(reads: str | None) -> bool:
            if reads is None:
                return True
            os.chdir(self.project.bundle.folder)
            return not changed_since(ledger, reads, job.how.variables, job.sources, job.settings.untracked)

        previous = checkpoints.resumable(ledger, claim.hash, claim.attempt - 1, claim.inputs, is_unchanged)
        claim = dataclasses.replace(
            claim,
            holder=this_holder(),
            started=time.time(),
            origin=previous.origin if previous else claim.id,
            checkpoints=checkpoints.intact(ledger, previous, is_unchanged) if previous else [],
            provenance=claim.provenance | {"libraries": _record_libraries(job.settings.store)},
        )
        if not ledger.acquire(claim):
            return ClaimLost(claim.hash)
        if job.index_key:
            ledger.files.write(job.index_key, claim.hash.encode())
        return claim


class _Attempt:
    def __init__(self, worker: Worker, job: Job, claim: Claim, gang: Gang) -> None:
        self._worker, self._job, self._claim, self._gang = worker, job, claim, gang
        self._ledger = _ledger(job.settings.store)
        secrets.remember_values(job.masked)
        self._workspace = Workspace(self._ledger, claim, gang)
        self._ctx = AttemptContext(
            job, claim, self._ledger, self._workspace, gang, worker.notice, worker.emit, self._record_reads
        )
        self._tracer: Tracer | None = None
        self._reads = claim.checkpoints[-1].reads if claim.checkpoints else None
        self._cancelled_at: float | None = None
        self._is_warm = claim.function in worker.functions_run
        worker.functions_run.add(claim.function)
        # A live driver enforces the timeout first, as a failure. This later deadline is for when none is.
        self._deadline = time.monotonic() + (job.how.timeout or math.inf) + claim.lease_seconds
        self._allowance = job.allowance and Allowance(self._ledger.files, job.allowance, claim.lease_seconds)

    def run(self) -> Ended | ClaimLost | Died:
        hash, workspace = self._claim.hash, self._workspace
        heartbeat, thread = None, self._worker.heartbeat_thread
        if self._gang.is_leader:
            heartbeat = Heartbeat(self._ledger, self._claim, self._on_heartbeat, self._on_lease_lost, thread)
        self._worker.emit(Update(hash, self._ctx.status))
        try:
            with self._worker.logs.capture(workspace.log, self._job.masked):
                ending = self._call_and_catch()
            workspace.upload_logs()
        finally:
            if heartbeat:
                heartbeat.stop()
        if ending.outcome is Outcome.LOST and self._gang.is_leader:
            # Saving a checkpoint found the claim ended. Write nothing more: the driver is about to kill us.
            workspace.close(committed=False)
            return ClaimLost(hash, discard_worker=True)
        if self._gang.hosts > 1 and ending.error:
            # Another host's death may have caused this error. The backend sees all ranks, so it decides.
            workspace.close(committed=False)
            return Died(hash, ending.error, ending.outcome)
        winner = self._ledger.end(ending, self._should_fsync()) if self._gang.is_leader else ending
        workspace.close(committed=winner.outcome is Outcome.DONE)
        if winner.nonce != ending.nonce:
            return ClaimLost(hash, discard_worker=True)
        self._worker.last_ending = winner
        # After a failure nothing is known about the state of the process.
        return Ended(hash, winner, discard_worker=bool(winner.error))

    def _call_and_catch(self) -> Ending:
        try:
            sources = [source.url for source in self._job.sources if not source.is_program]
            guard = write_guard.guarding(self._ctx.out, self._workspace.journal, sources)
            with self._worker.project.running(), guard:
                return self._call()
        except StopAttempt as stop:
            self._record_reads_at_an_early_end()
            return self._ending(stop.outcome)
        except BaseException as error:
            text = format_error(error)
            self._ctx.save_pending_checkpoint()
            self._record_reads_at_an_early_end()
            with contextlib.suppress(OSError, ValueError):
                print(text, file=sys.stderr)
            if space.is_full(error) or not space.has_room(self._ctx.out):
                text += f"\n{space.full_message(getattr(error, 'filename', None) or self._ctx.out)}"
                shutil.rmtree(self._ctx.out, ignore_errors=True)  # Makes room for the record of this failure.
            outcome = Outcome.OUT_OF_MEMORY if is_out_of_memory(error) else Outcome.FAILED
            if self._worker.notice.is_set() and self._claim.region != LOCAL and outcome is Outcome.FAILED:
                outcome = Outcome.STOPPED  # A scheduler signals every process, the step's own children too.
            return self._ending(outcome, error=text[-_MAX_ERROR_CHARS:])

    def _call(self) -> Ending:
        job, copier = self._job, self._workspace.copier
        wanted = job.place.demand
        self._gang.init_distributed(gpus=wanted.chips if wanted and not wanted.is_tpu else 0)
        sources = [source.copied_by(copier) if copier else source for source in job.sources]
        self._ctx.begin(sources)

        def output(hash: str, name: str) -> Input:
            self._ctx.inputs.append(Input(self._ledger, hash, job.inputs[hash], name, copier))
            return self._ctx.inputs[-1]

        self._worker.project.begin_attempt()
        function, arguments = unpack_call(job.call, sources, output)
        bundle = self._worker.project.bundle
        call = Call(function, self._claim.identity, job.sources, job.how, bundle.sources, bundle.forwarded)
        with Tracer(call, job.settings, f"{self._workspace.log}.reads") as self._tracer:
            returned = function.execute(self._ctx, arguments)
        self._record_reads()
        result = as_json(returned)
        self._ctx.finish()
        manifest = self._workspace.publish_output(self._should_fsync())
        if not _inputs_are_current(self._ledger, job):
            return self._ending(Outcome.SUPERSEDED)
        return self._ending(Outcome.DONE, result=result, **vars(manifest))

    def _record_reads(self) -> str | None:
        """Store what every rank has read so far without declaring it. Returns the record's id."""
        ours, folder = self._tracer.reads() if self._tracer else {}, self._worker.project.bundle.folder
        ranks = self._gang.gather(mark_passed_files(self._ledger, ours, self._job.inputs, folder))
        reads, remote = {k: v for each in ranks for k, v in each.items()}, self._claim.region != LOCAL
        resumed = self._claim.checkpoints[-1].reads if self._claim.checkpoints else None
        self._reads = self._gang.from_leader(lambda: record(self._ledger, reads, remote, resumed))
        return self._reads

    def _record_reads_at_an_early_end(self) -> None:
        if self._gang.hosts == 1:  # The other ranks may be gone, and the last checkpoint has their reads.
            with contextlib.suppress(OSError, StoreError):
                self._record_reads()

    def _ending(self, outcome: Outcome, **details: Any) -> Ending:
        status, copier = self._ctx.status, self._workspace.copier
        usage = self._ctx.usage_tracker.usage(status.total, outcome is Outcome.DONE, self._is_warm)
        return self._claim.ending(
            outcome,
            progress=[status.done, status.total] if status.total else None,
            devices=device_names(),
            charges=status.charges,
            reads=self._reads,
            moved_bytes=self._job.moved_bytes + (copier.moved if copier else 0),
            usage=None if self._job.earlier else usage,  # A head start says nothing of the step's speed.
            **details,
        )

    def _on_heartbeat(self) -> dict[str, Any]:
        """Sync logs, and enforce cancels, timeouts, budgets and stalls, since no driver may be running."""
        status, settings, now = self._ctx.status, self._job.settings, time.monotonic()
        self._workspace.sync()
        is_over = now > self._deadline or (self._allowance and self._allowance.is_spent())
        if self._cancelled_at is None and (is_over or self._ledger.files.exists(self._claim.cancel)):
            self._cancelled_at = now
            self._worker.notice.set()
        if self._cancelled_at is not None and now - self._cancelled_at > status.grace(settings.grace_seconds):
            self._ledger.end(self._ending(Outcome.STOPPED))
        elif self._ctx.is_stalled():
            error = f"It made no progress for over {duration(settings.stall_seconds)} (stall_seconds)."
            self._ledger.end(self._ending(Outcome.LOST, error=error))
        return vars(status) | {"seconds_left": self._ctx.usage_tracker.seconds_left(status.total)}

    def _on_lease_lost(self) -> None:
        self._worker.emit(ClaimLost(self._claim.hash, discard_worker=True))
        self._worker.die()

    def _should_fsync(self) -> bool:
        return time.time() - self._claim.started > _FSYNC_AFTER_SECONDS


@functools.cache
def _ledger(url: str) -> Ledger:
    return Ledger(open_files(url))


@functools.cache
def _record_libraries(url: str) -> str:
    return _ledger(url).write_shared("libraries", provenance.libraries())


def _inputs_are_current(ledger: Ledger, job: Job) -> bool:
    return all(ledger.files.each(lambda item: ledger.is_current(*item), job.inputs.items()))


def _damaged_input(ledger: Ledger, job: Job, known: Ending | None) -> str | None:
    def check(hash: str) -> str | None:
        commit = job.inputs[hash]
        is_known = known and (known.hash, known.id) == (hash, commit.id)
        ending = known if is_known else ledger.ending(hash, commit.attempt)
        if not ending:
            return None
        problem = damage_to(ledger, ending)
        return f"Its input {ending.folder.partition('/')[0]} is damaged: {problem}." if problem else None

    return next(filter(None, ledger.files.each(check, job.inputs)), None)


def as_json(result: Any) -> Any:
    def to_list(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        text = json.dumps(result, default=to_list)
    except (TypeError, ValueError) as error:
        fix = "Write the rest to ctx.out."
        raise UsageError(f"A step must return a JSON value, but {error}. {fix}") from None
    if len(text) > MAX_RESULT_BYTES:
        limit = MAX_RESULT_BYTES // 2**20
        raise UsageError(f"The result is over the limit of {limit} MiB. Write it to ctx.out.")
    if '"' not in text:
        return json.loads(text)
    secrets.remember_environment()  # The step may have loaded more.
    return secrets.mask_data(json.loads(text), WITHHELD)
