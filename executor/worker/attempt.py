"""One attempt: claim, run, commit."""

import contextlib
import dataclasses
import functools
import json
import math
import shutil
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from executor.errors import UsageError
from executor.hardware.devices import device_names
from executor.store import checkpoints, space
from executor.store.files import damage, open_files
from executor.store.heartbeat import Heartbeat, HeartbeatThread
from executor.store.leases import this_holder
from executor.store.ledger import Ledger
from executor.store.outputs import Output
from executor.store.records import Claim, Ending, Outcome
from executor.worker import provenance
from executor.worker.bundle import Bundle
from executor.worker.context import AttemptContext, AttemptOver
from executor.worker.failures import explain, is_out_of_memory
from executor.worker.gang import Gang
from executor.worker.jobs import ClaimLost, Died, Ended, Event, Job, Update
from executor.worker.logs import capturing_output
from executor.worker.pickling import unpack_call
from executor.worker.project import Project
from executor.worker.workspace import Workspace
from stepwell_common import secrets
from stepwell_common.text import duration

MAX_RESULT_BYTES = 16 * 2**20
_LONGEST_ERROR = 20_000
# Flushing to disk takes longer than redoing a step this short, and a power cut's damage is noticed.
_WORTH_FLUSHING_SECONDS = 1.0


class Worker:
    """Makes attempts, one after another, for one snapshot of the project.

    Set `notice` to ask the running step to checkpoint and stop. `abandon` must end the process: it is
    called when the lease is lost, and there is no other sure way to stop a step.
    """

    def __init__(self, bundle: Bundle, emit: Callable[[Event], None], abandon: Callable[[], None]) -> None:
        self.notice = threading.Event()
        self.project, self.emit, self.abandon = Project(bundle), emit, abandon
        self.heartbeat_thread = HeartbeatThread()
        self.last_made: Ending | None = None  # The next step here is usually built on it.
        self.functions_run: set[str] = set()
        self._libraries = functools.cache(
            lambda url: _ledger(url).write_shared("libraries", provenance.libraries())
        )

    def attempt(self, job: Job) -> Ended | ClaimLost | Died:
        gang = Gang(job.rank_info)
        try:
            claim = gang.from_leader(lambda: self._acquire(job))
            return _Attempt(self, job, claim, gang).make() if isinstance(claim, Claim) else claim
        except OSError as error:
            if not space.is_full(error):
                raise
            return Died(job.claim.hash, space.full_message(error.filename))

    def _acquire(self, job: Job) -> Claim | Ended | ClaimLost:
        ledger, claim = _ledger(job.settings.store), job.claim
        if not _inputs_are_current(ledger, job):
            return Ended(claim.hash, claim.ending(Outcome.SUPERSEDED))
        if problem := _damaged_input(
            ledger, job, self.last_made
        ):  # The next plan finds it too, and rebuilds it.
            return Ended(claim.hash, claim.ending(Outcome.SUPERSEDED, error=problem))
        before = checkpoints.resumable(ledger, claim.hash, claim.attempt - 1, claim.inputs)
        claim = dataclasses.replace(
            claim,
            holder=this_holder(),
            started=time.time(),
            origin=before.origin if before else claim.id,
            checkpoints=checkpoints.intact(ledger, before) if before else [],
            provenance=claim.provenance | {"libraries": self._libraries(job.settings.store)},
        )
        return claim if ledger.acquire(claim) else ClaimLost(claim.hash)


class _Attempt:
    def __init__(self, worker: Worker, job: Job, claim: Claim, gang: Gang) -> None:
        self._worker, self._job, self._claim, self._gang = worker, job, claim, gang
        self._ledger = _ledger(job.settings.store)
        self._secrets = secrets.declared_values(job.how.secrets)
        self._workspace = Workspace(self._ledger, claim, gang)
        self._ctx = AttemptContext(
            job,
            claim,
            self._ledger,
            self._workspace,
            gang,
            worker.notice,
            lambda now: worker.emit(Update(claim.hash, now)),
        )
        self._cancelled: float | None = None
        self._is_warm = claim.function in worker.functions_run
        worker.functions_run.add(claim.function)
        # A driver that is there acts on the timeout first, and calls it a failure.
        self._deadline = time.monotonic() + (job.how.timeout or math.inf) + claim.lease_seconds

    def make(self) -> Ended | ClaimLost | Died:
        hash, workspace = self._claim.hash, self._workspace
        heartbeat = (
            Heartbeat(self._ledger, self._claim, self._each_beat, self._lost, self._worker.heartbeat_thread)
            if self._gang.leads
            else None
        )
        self._worker.emit(Update(hash, self._ctx.status))
        try:
            with capturing_output(workspace.log, self._secrets):
                ending = self._run()
            workspace.sync()
        finally:
            if heartbeat:
                heartbeat.stop()
        if ending.outcome is Outcome.LOST and self._gang.leads:
            # A checkpoint found the attempt ended. Its driver is about to kill us, maybe in mid-write.
            workspace.close(committed=False)
            return ClaimLost(hash, discard_worker=True)
        if self._gang.hosts > 1 and ending.error:
            # This may be only the echo of another host's death, which whoever runs the gang can tell.
            workspace.close(committed=False)
            return Died(hash, ending.error, ending.outcome)
        winner = self._ledger.end(ending, self._is_worth_flushing()) if self._gang.leads else ending
        workspace.close(committed=winner.outcome is Outcome.DONE)
        if winner.nonce != ending.nonce:
            return ClaimLost(hash, discard_worker=True)
        self._worker.last_made = winner
        # After a failure nothing is known about the state of the process.
        return Ended(hash, winner, discard_worker=bool(winner.error) or self._worker.project.is_dirty())

    def _run(self) -> Ending:
        try:
            with self._worker.project.running():
                return self._call()
        except AttemptOver as over:
            return self._ending(over.outcome)
        except BaseException as error:
            text = secrets.mask(explain(error), self._secrets + secrets.apparent_values())
            with contextlib.suppress(OSError, ValueError):
                print(text, file=sys.stderr)
            if space.is_full(error) or not space.has_room(self._ctx.out):
                text += f"\n{space.full_message(getattr(error, 'filename', None) or self._ctx.out)}"
                shutil.rmtree(self._ctx.out, ignore_errors=True)  # Makes room for the record of this failure.
            outcome = Outcome.OUT_OF_MEMORY if is_out_of_memory(error) else Outcome.FAILED
            return self._ending(outcome, error=text[-_LONGEST_ERROR:])

    def _call(self) -> Ending:
        job, copier = self._job, self._workspace.copier
        self._gang.set_up_frameworks()
        sources = [source.copied_by(copier) if copier else source for source in job.sources]
        self._ctx.begin(sources)
        inputs: list[Output] = []

        def output(hash: str, name: str) -> Output:
            inputs.append(Output(self._ledger, hash, job.inputs[hash], name, copier))
            return inputs[-1]

        function, arguments = unpack_call(job.call, sources, output)
        self._worker.project.set_up()
        result = secrets.mask(_as_json(function.execute(self._ctx, arguments)), self._secrets)
        self._ctx.finish()
        files = self._workspace.publish(self._claim.folder, self._is_worth_flushing())
        if not _inputs_are_current(self._ledger, job):
            return self._ending(Outcome.SUPERSEDED)
        self._ledger.files.each(Output.check_nothing_lost, inputs)
        return self._ending(Outcome.DONE, files=files, result=result)

    def _ending(self, outcome: Outcome, **details: Any) -> Ending:
        status, copier = self._ctx.status, self._workspace.copier
        return self._claim.ending(
            outcome,
            progress=[status.done, status.total] if status.total else None,
            devices=device_names(),
            moved_bytes=self._job.moved_bytes + (copier.moved if copier else 0),
            usage=self._ctx.stopwatch.usage(status.total, outcome is Outcome.DONE, self._is_warm),
            **details,
        )

    def _each_beat(self) -> dict[str, Any]:
        """The holder looks after itself, since there may be no driver."""
        status, settings, now = self._ctx.status, self._job.settings, time.monotonic()
        self._workspace.sync()
        if self._cancelled is None and (
            now > self._deadline or self._ledger.files.exists(self._claim.cancel)
        ):
            self._cancelled = now
            self._worker.notice.set()
        if self._cancelled is not None and now - self._cancelled > status.grace(settings.grace_seconds):
            self._ledger.end(self._ending(Outcome.STOPPED))
        elif self._ctx.is_stalled():
            error = f"It made no progress for over {duration(settings.stall_seconds)} (stall_seconds)."
            self._ledger.end(self._ending(Outcome.LOST, error=error))
        return vars(status)

    def _lost(self) -> None:
        self._worker.emit(ClaimLost(self._claim.hash, discard_worker=True))
        self._worker.abandon()

    def _is_worth_flushing(self) -> bool:
        return time.time() - self._claim.started > _WORTH_FLUSHING_SECONDS


@functools.cache
def _ledger(url: str) -> Ledger:
    return Ledger(open_files(url))


def _inputs_are_current(ledger: Ledger, job: Job) -> bool:
    return all(ledger.files.each(lambda item: ledger.is_current(*item), job.inputs.items()))


def _damaged_input(ledger: Ledger, job: Job, at_hand: Ending | None) -> str | None:
    def check(hash: str) -> str | None:
        commit = job.inputs[hash]
        made = (
            at_hand
            if at_hand and (at_hand.hash, at_hand.id) == (hash, commit.id)
            else ledger.ending(hash, commit.attempt)
        )
        problem = made and damage(ledger.home(made.store), made.folder, made.files, may_grow=True)
        return (
            f"Its input {made.folder.partition('/')[0]} is damaged: {problem}." if made and problem else None
        )

    return next(filter(None, ledger.files.each(check, job.inputs)), None)


def _as_json(result: Any) -> Any:
    def number_or_array(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        text = json.dumps(result, default=number_or_array)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"A step must return a JSON value, but {error}. Write the rest to ctx.out."
        ) from None
    if len(text) > MAX_RESULT_BYTES:
        raise UsageError(
            f"The result is over the limit of {MAX_RESULT_BYTES // 2**20} MiB. Write it to ctx.out."
        )
    return json.loads(text)
