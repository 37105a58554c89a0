"""The `command` step: start the program, forward its metrics, and stop it on a notice or a pause."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, cast

from executor.declare.context import Context
from executor.declare.steps import step
from executor.errors import UsageError
from executor.external.code import Code
from executor.external.leftovers import keep_leftovers
from executor.external.metrics_file import MetricsReader
from executor.external.overlay import Overlay
from executor.external.process import ProcessTree
from executor.reads.observer.files import child_variables
from executor.reads.tracer import Program, Tracer
from executor.store.artifacts import Artifact
from executor.store.records import Outcome
from executor.worker import write_guard
from executor.worker.context import AttemptContext, StopAttempt
from executor.worker.failures import oom_kills, output_shows_oom

type Segment = str | int | Artifact  # An int is an index into `Code.named`.

_PLACEHOLDER = re.compile(r"\{(out|checkpoints|resume|metrics|config|python)\}")
_TICK_SECONDS = 0.05
_CHECKPOINT_START_SECONDS = 2
_PAUSE_TIMEOUT_SECONDS = 600
_CLOSED_PORT = "http://127.0.0.1:9"


@step(version="1")
def command(
    ctx: Context,
    argv: list[list[Segment]],
    code: Code,
    env: dict[str, list[Segment]],
    config: dict[str, Any] | None,
) -> dict[str, Any]:
    """Run the program. The result is each metric's last value, plus any result that it reports."""
    with (
        tempfile.TemporaryDirectory(prefix="stepwell-", ignore_cleanup_errors=True) as temporary,
        _staging_folder(cast(AttemptContext, ctx), Path(temporary)) as staging,
    ):
        checkpoints = str(staging / "checkpoints")
        scratch, last = Path(temporary).resolve(), ctx.last_checkpoint
        overlay = Overlay(scratch / "code", code.dependencies.files, code.folder)
        paths = {
            "out": str(ctx.out),
            "checkpoints": checkpoints,
            "resume": str(last.path) if last else "",
            "metrics": str(scratch / "metrics.jsonl"),
            "config": str(scratch / "config.json"),
        }
        Path(paths["config"]).write_text(json.dumps(config or {}))

        def expand(part: Segment) -> str:
            if isinstance(part, str):
                return _PLACEHOLDER.sub(lambda match: paths.get(match[1], sys.executable), part)
            return str(overlay.path(code.named[part]) if isinstance(part, int) else part.path)

        variables = dict(os.environ) | {name: "".join(map(expand, word)) for name, word in env.items()}
        variables |= {f"STEPWELL_{name.upper()}": path for name, path in paths.items()}
        variables["STEPWELL_RESUME_STEP"] = str(last.step) if last else ""
        variables["STEPWELL_OOM_RETRIES"], kills_before = str(ctx.oom_retries), oom_kills()
        if ctx.hosts > 1:  # For a program that is one process on each host. torchrun sets its own.
            variables |= {"RANK": str(ctx.rank), "WORLD_SIZE": str(ctx.hosts)}
        variables |= _observe([*argv, *env.values()], env, code, overlay)
        _set_up_python(variables, code, overlay, scratch)
        _set_up_wandb(variables, config, scratch, staging)
        metrics = MetricsReader(cast(AttemptContext, ctx), Path(paths["metrics"]), Path(checkpoints))
        folder = code.folder if code.is_local else str(overlay.path(code.folder))
        words = ["".join(map(expand, word)) for word in argv]
        variables |= write_guard.child_variables()  # Now that every input has been given its path.
        try:
            with ProcessTree(words, folder, variables) as process:
                _monitor(cast(AttemptContext, ctx), process, metrics, Path(checkpoints))
        finally:
            overlay.move_outputs(_own_folder(ctx))
        if rc := process.returncode:
            how = f"exited with status {rc}" if rc > 0 else f"was ended by: {signal.strsignal(-rc)}"
            tail = process.output_tail().replace(str(scratch / "code"), "")
            was_killed = rc in (-signal.SIGKILL, 128 + signal.SIGKILL) and oom_kills() > kills_before
            cause = MemoryError() if was_killed or output_shows_oom(tail) else None
            raise UsageError(f"{tail}\n{code.location} {how}.".lstrip()) from cause
    return metrics.progress.result


@contextlib.contextmanager
def _staging_folder(ctx: AttemptContext, scratch: Path) -> Iterator[Path]:
    """A folder beside the output, so that saving a checkpoint is a rename. What is left in it is kept."""
    (work := ctx.out.with_name(f"{ctx.out.name}.work")).mkdir(exist_ok=True)
    staging, has_succeeded = Path(tempfile.mkdtemp(dir=work)), False
    (staging / "checkpoints").mkdir()
    try:
        yield staging
        has_succeeded = True
    finally:
        kept = keep_leftovers(ctx.out, staging / "checkpoints", scratch / "wandb", staging, _own_folder(ctx))
        if kept and not has_succeeded:
            ctx.save_partial_output()
        shutil.rmtree(staging, ignore_errors=True)


def _own_folder(ctx: Context) -> Path:
    """Where to keep what a program left outside `out`. Hosts would overwrite each other's."""
    return ctx.out / f"rank-{ctx.rank}" if ctx.rank else ctx.out


def _monitor(ctx: AttemptContext, process: ProcessTree, metrics: MetricsReader, checkpoints: Path) -> None:
    """Forward metrics until the program exits by itself. Raises StopAttempt if it had to be stopped.

    All hosts act on rank 0's rows, and on what any of them has seen, so that they stay in step.
    """
    paused: tuple[float, int] | None = None
    while True:
        has_ended = process.has_ended()  # Check before reading, so that its last rows are not missed.
        for row in ctx.gather([] if ctx.rank else list(metrics.new_rows(to_the_end=has_ended)))[0]:
            metrics.apply(row)
            paused = paused or ((time.monotonic(), metrics.progress.step) if ctx.stopping else None)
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
        if has_notice or was_terminated or is_idle or (paused and metrics.progress.step > paused[1]):
            process.terminate()
        time.sleep(_TICK_SECONDS)


def _observe(
    words: list[list[Segment]], env: Collection[str], code: Code, overlay: Overlay
) -> dict[str, str]:
    """Have the files that the command names or reads recorded. Returns the variables that this takes."""
    texts = ["".join(part if isinstance(part, str) else "\n" for part in word) for word in words]
    for path, file in code.dependencies.files.items():
        if path.endswith((".sh", ".bash")):  # A shell script is more command lines.
            texts += ["-c", file.content.decode(errors="replace")]
    hashed = {overlay.original(str(overlay.path(path))) for path in code.dependencies.files}
    assert Tracer.current
    return Tracer.current.expect(Program(texts, hashed, env, overlay.original))


def _set_up_python(variables: dict[str, str], code: Code, overlay: Overlay, scratch: Path) -> None:
    (hooks := scratch / "hooks").mkdir()
    shutil.copy(Path(__file__).with_name("wandb_hook.py"), hooks / "sitecustomize.py")
    search = [*map(overlay.path, code.dependencies.import_roots), variables.get("PYTHONPATH", "")]
    observed = child_variables(os.pathsep.join(map(str, search)))["PYTHONPATH"]
    variables["PYTHONPATH"] = f"{hooks}{os.pathsep}{observed}"
    # So that torchrun is found in an environment that was never activated.
    variables["PATH"] = os.pathsep.join([variables.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    variables.setdefault("PYTHONUNBUFFERED", "1")
    if code.modules and not any(path.endswith(".py") for path in code.named):
        variables["PYTHONSAFEPATH"] = "1"  # Or -m would prefer the working directory to the overlay.


def _set_up_wandb(
    variables: dict[str, str], config: dict[str, Any] | None, scratch: Path, staging: Path
) -> None:
    """Keep the program's W&B client offline and silent, unless the user set WANDB_MODE=online."""
    variables.setdefault("WANDB_ERROR_REPORTING", "false")
    variables.setdefault("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", _CLOSED_PORT)
    if variables.get("WANDB_MODE", "disabled") == "disabled":
        variables |= {
            "WANDB_MODE": "offline",
            "WANDB_DIR": str(scratch),
            "WANDB_DATA_DIR": str(staging / "data"),
        }
        variables["_STEPWELL_WANDB_ARTIFACTS"] = str(staging / "wandb" / "artifacts")
    if variables["WANDB_MODE"] == "offline":
        variables.setdefault("WANDB_BASE_URL", _CLOSED_PORT)
        variables.setdefault("WANDB_SILENT", "true")
    if config is not None:
        import yaml

        file = scratch / "wandb-config.yaml"
        file.write_text(yaml.safe_dump({key: {"value": value} for key, value in config.items()}))
        variables["WANDB_SWEEP_PARAM_PATH"] = str(file)
