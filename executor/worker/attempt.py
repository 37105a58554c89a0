"""One attempt: claim, run, commit."""

import contextlib
import dataclasses
import errno
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from executor import provenance, secrets
from executor.errors import StoreError, UsageError
from executor.jobs import Ended, Event, Job, Taken, Update
from executor.shipping import Bundle, Importer, unpack_call
from executor.store import checkpoints
from executor.store.files import open_files
from executor.store.leases import this_holder
from executor.store.ledger import Ledger
from executor.store.outputs import Output
from executor.store.records import Claim, Ending, Outcome
from executor.worker.context import AttemptOver, Context
from executor.worker.devices import device_names
from executor.worker.heartbeat import Heartbeat
from executor.worker.workspace import Workspace

MAX_RESULT_BYTES = 16 * 2**20
_LONGEST_ERROR = 20_000
# Flushing to disk takes longer than redoing a step this short, and a power cut's damage is noticed.
_WORTH_FLUSHING_SECONDS = 1.0
_EXECUTOR = f"{Path(__file__).parents[1]}/"


class Worker:
    """Makes attempts, one after another, for one snapshot of the project.

    Set `notice` to ask the running step to checkpoint and stop. `abandon` must end the process: it is
    called when the lease is lost, and there is no other sure way to stop a step.
    """

    def __init__(self, bundle: Bundle, emit: Callable[[Event], None], abandon: Callable[[], None]) -> None:
        self.notice = threading.Event()
        self._bundle, self._emit, self._abandon = bundle, emit, abandon
        self._importer = Importer(bundle)
        self._ledger = functools.cache(lambda url: Ledger(open_files(url)))
        self._libraries = functools.cache(lambda ledger: ledger.remember("libraries", provenance.libraries()))

    def attempt(self, job: Job) -> Ended | Taken:
        ledger = self._ledger(job.settings.store)
        if not _inputs_are_current(ledger, job):
            return Ended(job.claim.hash, job.claim.ending(Outcome.SUPERSEDED))
        claim = self._completed(job, ledger)
        if not ledger.acquire(claim):
            return Taken(claim.hash)

        def lost() -> None:
            self._emit(Taken(claim.hash, midway=True))
            self._abandon()

        workspace = Workspace(ledger.files, claim)
        workspace.fresh_folder(claim.work)
        ctx = Context(
            job, claim, ledger, workspace, self.notice, lambda now: self._emit(Update(claim.hash, now))
        )
        heartbeat = Heartbeat(ledger, claim, lambda: ctx.status, also=workspace.sync, lost=lost)
        try:
            with workspace.capturing_output(secrets.declared_values(job.how.secrets)):
                ending = self._run(job, claim, ledger, workspace, ctx)
            workspace.sync()
        finally:
            heartbeat.stop()
        progress = [ctx.status.done, ctx.status.total] if ctx.status.total else None
        ending = dataclasses.replace(ending, progress=progress, devices=device_names())
        winner = ledger.end(ending, _is_worth_flushing(claim))
        workspace.close(committed=winner.outcome is Outcome.DONE)
        return Ended(claim.hash, winner) if winner.nonce == ending.nonce else Taken(claim.hash)

    def _completed(self, job: Job, ledger: Ledger) -> Claim:
        claim = job.claim
        inherited = (
            checkpoints.to_inherit(ledger, claim.hash, claim.attempt - 1, claim.inputs) if job.resume else []
        )
        return dataclasses.replace(
            claim,
            holder=this_holder(),
            started=time.time(),
            checkpoints=inherited,
            provenance=claim.provenance | {"libraries": self._libraries(ledger)},
        )

    def _run(self, job: Job, claim: Claim, ledger: Ledger, workspace: Workspace, ctx: Context) -> Ending:
        declared = secrets.declared_values(job.how.secrets)
        try:
            os.chdir(self._bundle.folder)
            _check_sources(job)
            function, arguments = unpack_call(
                job.call, lambda hash, name: Output(ledger, hash, job.inputs[hash], name)
            )
            self._importer.match_constants()
            result = secrets.mask(_as_json(function.execute(ctx, arguments)), declared)
            ctx.gather_kept_checkpoints()
            _check_sources(job)
            files = workspace.publish(claim.folder, _is_worth_flushing(claim))
            if not _inputs_are_current(ledger, job):
                return claim.ending(Outcome.SUPERSEDED)
            return claim.ending(Outcome.DONE, files=files, result=result)
        except AttemptOver as over:
            return claim.ending(over.outcome)
        except BaseException as error:
            text = secrets.mask(_explain(error), declared + secrets.apparent_values())
            with contextlib.suppress(OSError, ValueError):
                print(text, file=sys.stderr)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                workspace.fresh_folder(claim.folder)  # Makes room for the record of this failure.
            outcome = Outcome.OUT_OF_MEMORY if _is_out_of_memory(error) else Outcome.FAILED
            return claim.ending(outcome, error=text[-_LONGEST_ERROR:])


def _inputs_are_current(ledger: Ledger, job: Job) -> bool:
    return all(ledger.files.each(lambda item: ledger.is_current(*item), job.inputs.items()))


def _check_sources(job: Job) -> None:
    for source in job.sources:
        source.check_unchanged()


def _is_worth_flushing(claim: Claim) -> bool:
    return time.time() - claim.started > _WORTH_FLUSHING_SECONDS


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


def _explain(error: BaseException) -> str:
    """The error as its user should see it: their own traceback, or only the message if we wrote that."""
    if isinstance(error, UsageError | StoreError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_EXECUTOR):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError") and (
        "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    )
