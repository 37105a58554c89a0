"""Following a running program: forward what it reports, and stop it on a notice or at a rung."""

import time
from pathlib import Path

from executor.external.hooks import Hooks
from executor.external.metrics_file import MetricsReader
from executor.external.process import ProcessTree
from executor.store.records import Outcome
from executor.worker.context import AttemptContext, StopAttempt

_TICK_SECONDS = 0.05
_CHECKPOINT_START_SECONDS = 2
_PAUSE_TIMEOUT_SECONDS = 600
_ALIVE_SECONDS = 1


def monitor(
    ctx: AttemptContext, process: ProcessTree, metrics: MetricsReader, hooks: Hooks, checkpoints: Path
) -> None:
    """Forward metrics until the program exits by itself. Raises StopAttempt if it had to be stopped.

    A trainer that the hooks follow is asked for a checkpoint, and saving that ends the attempt. Any other
    program gets SIGTERM. All hosts act on rank 0's rows, and on what any of them has seen, to stay in step.
    """
    paused: tuple[float, int] | None = None
    vouched = 0.0
    while True:
        has_ended = process.has_ended()  # Check before reading, so that its last rows are not missed.
        for row in ctx.gather([] if ctx.rank else list(metrics.new_rows(to_the_end=has_ended)))[0]:
            metrics.apply(row)
            paused = paused or ((time.monotonic(), metrics.progress.step) if ctx.stopping else None)
        is_asked = metrics.trainer == "training" and all(ctx.gather(hooks.can_checkpoint))
        if metrics.trainer:
            hooks.publish(metrics.offset, is_asked and ctx.checkpoint_due, ctx.stopping)
        if is_asked or metrics.trainer == "finished":
            paused = None
        if metrics.trainer == "finished" and time.monotonic() - vouched > _ALIVE_SECONDS:
            vouched = time.monotonic()  # What a script does after training reports nothing, and is no stall.
            ctx.progress(ctx.status.done, ctx.status.total)
        waited = time.monotonic() - paused[0] if paused else 0
        has_notice = ctx.stopping and ctx.notice.is_set()
        is_saving = bool(paused) and any(checkpoints.iterdir())
        hosts = ctx.gather((not has_ended, has_notice, process.was_terminated, is_saving, waited))
        is_running, has_notice, was_terminated, is_saving, waited = map(max, zip(*hosts, strict=True))
        # Status 0 after a SIGTERM may only mean a clean shutdown, so it does not count as finished.
        if (not is_running and (has_notice or was_terminated)) or waited > _PAUSE_TIMEOUT_SECONDS:
            raise StopAttempt(Outcome.STOPPED if has_notice else Outcome.PAUSED)
        if not is_running or (has_ended and process.returncode and not (has_notice or was_terminated)):
            return
        # At a pause, give the program time to start the checkpoint of the current step.
        is_idle = waited > _CHECKPOINT_START_SECONDS and not is_saving
        is_past = paused and metrics.progress.step > paused[1]
        if (has_notice and not is_asked) or was_terminated or is_idle or is_past:
            process.terminate()
        time.sleep(_TICK_SECONDS)
