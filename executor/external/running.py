"""The step itself: hand the program its paths, follow its reports, and stop it when it has to stop."""

import importlib.util
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, cast

from executor.declare.context import Context
from executor.declare.steps import step
from executor.errors import UsageError
from executor.external.code import Code
from executor.external.mirror import Mirror
from executor.external.process import Process
from executor.external.reports import Reports
from executor.store.artifacts import Artifact
from executor.store.records import Outcome
from executor.worker.context import AttemptContext, AttemptOver
from executor.worker.failures import died_for_memory, oom_kills

type Part = str | int | Artifact  # A number is a place in `Code.named`.

_PLACEHOLDER = re.compile(r"\{(out|checkpoints|resume|metrics|config|python)\}")
_TICK_SECONDS = 0.05
_SECONDS_TO_BEGIN_A_CHECKPOINT = 2
_SECONDS_TO_HEED_A_PAUSE = 600
_NOWHERE = "http://127.0.0.1:9"


@step(version="1")
def command(
    ctx: Context,
    argv: list[list[Part]],
    code: Code,
    env: dict[str, list[Part]],
    config: dict[str, Any] | None,
) -> dict[str, Any]:
    """Its result is the last value of each metric, and what the program reported as a result."""
    with (
        tempfile.TemporaryDirectory(prefix="stepwell-", ignore_cleanup_errors=True) as temporary,
        # On the file system of the output, so that taking over a checkpoint is a rename.
        tempfile.TemporaryDirectory(dir=_work_folder(ctx), ignore_cleanup_errors=True) as checkpoints,
    ):
        scratch, last = Path(temporary).resolve(), ctx.last_checkpoint
        mirror = Mirror(scratch / "code", code.found.files, code.folder)
        paths = {
            "out": str(ctx.out),
            "checkpoints": checkpoints,
            "resume": str(last.path) if last else "",
            "metrics": str(scratch / "metrics.jsonl"),
            "config": str(scratch / "config.json"),
        }
        Path(paths["config"]).write_text(json.dumps(config or {}))

        def text(part: Part) -> str:
            if isinstance(part, str):
                return _PLACEHOLDER.sub(lambda match: paths.get(match[1], sys.executable), part)
            return str(mirror.path(code.named[part]) if isinstance(part, int) else part.path)

        variables = dict(os.environ) | {name: "".join(map(text, word)) for name, word in env.items()}
        variables |= {f"STEPWELL_{name.upper()}": path for name, path in paths.items()}
        variables["STEPWELL_RESUME_STEP"] = str(last.step) if last else ""
        variables["STEPWELL_OOM_RETRIES"], kills_before = str(ctx.oom_retries), oom_kills()
        _set_up_python(variables, code, mirror, scratch)
        _set_up_wandb(variables, config, scratch)
        reports = Reports(ctx, Path(paths["metrics"]), Path(checkpoints))
        folder = code.folder if code.is_at_home else str(mirror.path(code.folder))
        try:
            with Process(["".join(map(text, word)) for word in argv], folder, variables) as process:
                _follow(cast(AttemptContext, ctx), process, reports, Path(checkpoints))
        finally:
            mirror.rescue(ctx.out)
        if status := process.status:
            how = (
                f"exited with status {status}" if status > 0 else f"was ended by: {signal.strsignal(-status)}"
            )
            said = process.last_words().replace(str(scratch / "code"), "")
            was_killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL) and oom_kills() > kills_before
            cause = MemoryError() if was_killed or died_for_memory(said) else None
            raise UsageError(f"{said}\n{code.location} {how}.".lstrip()) from cause
    return reports.so_far.result


def _work_folder(ctx: Context) -> Path:
    folder = ctx.out.with_name(f"{ctx.out.name}.work")
    folder.mkdir(exist_ok=True)
    return folder


def _follow(ctx: AttemptContext, process: Process, reports: Reports, checkpoints: Path) -> None:
    """Returns if the program has ended of its own accord."""
    paused: tuple[float, int] | None = None
    while True:
        ended = process.has_ended()  # Asked first, so that nothing which it wrote can be missed.
        for report in reports.unread(to_the_end=ended):
            reports.apply(report)
            paused = paused or ((time.monotonic(), reports.so_far.step) if ctx.stopping else None)
        noticed = ctx.stopping and ctx.notice.is_set()
        waited = time.monotonic() - paused[0] if paused else 0
        # Status 0 after a SIGTERM may only mean that the program stopped politely, so it finishes nothing.
        if (ended and (noticed or process.was_asked_to_stop)) or waited > _SECONDS_TO_HEED_A_PAUSE:
            raise AttemptOver(Outcome.STOPPED if noticed else Outcome.PAUSED)
        if ended:
            return
        # At a pause, the checkpoint of this very step may be on its way.
        is_idle = waited > _SECONDS_TO_BEGIN_A_CHECKPOINT and not any(checkpoints.iterdir())
        if noticed or process.was_asked_to_stop or is_idle or (paused and reports.so_far.step > paused[1]):
            process.ask_to_stop()
        time.sleep(_TICK_SECONDS)


def _set_up_python(variables: dict[str, str], code: Code, mirror: Mirror, scratch: Path) -> None:
    (hooks := scratch / "hooks").mkdir()
    shutil.copy(Path(__file__).with_name("wandb_hook.py"), hooks / "sitecustomize.py")
    search = [hooks, *map(mirror.path, code.found.import_roots), variables.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, search)))
    # So that torchrun is found in an environment that was never activated.
    variables["PATH"] = os.pathsep.join([variables.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    variables.setdefault("PYTHONUNBUFFERED", "1")
    if code.modules and not any(path.endswith(".py") for path in code.named):
        variables["PYTHONSAFEPATH"] = "1"  # Or -m would prefer the working directory to the mirror.
    for path in (Path(path) for path in code.found.in_place if path.endswith(".py") and code.is_at_home):
        # A .pyc survives an edit of the same size within a second.
        bytecode = Path(importlib.util.cache_from_source(str(path)))
        if bytecode.exists() and path.stat().st_ctime_ns >= bytecode.stat().st_mtime_ns:
            bytecode.unlink(missing_ok=True)


def _set_up_wandb(variables: dict[str, str], config: dict[str, Any] | None, scratch: Path) -> None:
    """Offline and silent, unless the user has asked for WANDB_MODE=online."""
    variables.setdefault("WANDB_ERROR_REPORTING", "false")
    variables.setdefault("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", _NOWHERE)
    if variables.get("WANDB_MODE", "disabled") == "disabled":
        variables |= {"WANDB_MODE": "offline", "WANDB_DIR": str(scratch)}
    if variables["WANDB_MODE"] == "offline":
        variables.setdefault("WANDB_BASE_URL", _NOWHERE)
        variables.setdefault("WANDB_SILENT", "true")
    if config is not None:
        import yaml

        file = scratch / "wandb-config.yaml"
        file.write_text(yaml.safe_dump({key: {"value": value} for key, value in config.items()}))
        variables["WANDB_SWEEP_PARAM_PATH"] = str(file)
