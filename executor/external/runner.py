"""The `command` step: start the program, forward its metrics, and stop it on a notice or a pause."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, cast

from executor.declare.context import Context
from executor.declare.steps import step
from executor.errors import UsageError
from executor.external.code import Code
from executor.external.hooks import Hooks
from executor.external.leftovers import keep_leftovers
from executor.external.metrics_file import MetricsReader
from executor.external.monitor import monitor
from executor.external.overlay import Overlay
from executor.external.process import ProcessTree
from executor.reads.observer.files import child_variables
from executor.reads.tracer import Program, Tracer
from executor.store.artifacts import Artifact
from executor.worker import write_guard
from executor.worker.context import AttemptContext
from executor.worker.failures import oom_kills, output_shows_oom

type Segment = str | int | Artifact  # An int is an index into `Code.named`.

_PLACEHOLDER = re.compile(r"\{(out|checkpoints|resume|metrics|config|python)\}")
_RESUME_OPTION = re.compile(r"[-+]*[\w.-]+=\{resume\}(/\S*)?")
_CLOSED_PORT = "http://127.0.0.1:9"
_NOTHING_KEPT = (
    "It left no file in its output and logged no metric. Have it write under {out}, as with "
    "--output_dir={out}, and log to W&B, TensorBoard or $STEPWELL_METRICS."
)


@step(version="1")
def command(
    ctx: Context,
    argv: list[list[Segment]],
    code: Code,
    env: dict[str, list[Segment]],
    config: dict[str, Any] | None,
) -> dict[str, Any]:
    """Run the program. The result is each metric's last value, plus any result that it reports."""
    attempt = cast(AttemptContext, ctx)
    with (
        tempfile.TemporaryDirectory(prefix="stepwell-", ignore_cleanup_errors=True) as temporary,
        _staging_folder(attempt, Path(temporary)) as staging,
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
        hooks = Hooks(attempt, staging / "hooks")
        variables |= hooks.prepare(code, [*argv, *env.values()])
        _set_up_python(variables, code, overlay, hooks.copy_to(scratch))
        _set_up_wandb(variables, config, scratch, staging)
        metrics = MetricsReader(attempt, Path(paths["metrics"]), Path(checkpoints), hooks.folder)
        folder = code.folder if code.is_local else str(overlay.path(code.folder))
        words = ["".join(map(expand, word)) for word in argv if last or not _is_resume_option(word)]
        variables |= write_guard.child_variables()  # Now that every input has been given its path.
        try:
            with ProcessTree(words, folder, variables) as process:
                monitor(attempt, process, metrics, hooks, Path(checkpoints))
        finally:
            overlay.move_outputs(_own_folder(ctx))
        if rc := process.returncode:
            how = f"exited with status {rc}" if rc > 0 else f"was ended by: {signal.strsignal(-rc)}"
            tail = process.output_tail().replace(str(scratch / "code"), "")
            was_killed = rc in (-signal.SIGKILL, 128 + signal.SIGKILL) and oom_kills() > kills_before
            cause = MemoryError() if was_killed or output_shows_oom(tail) else None
            raise UsageError(f"{tail}\n{code.location} {how}.".lstrip()) from cause
        hooks.check_resumed()
    if not (metrics.progress.result or any(ctx.out.iterdir())):
        attempt.hint(_NOTHING_KEPT)
    return metrics.progress.result


def _is_resume_option(word: list[Segment]) -> bool:
    """Whether a word is such as `--resume={resume}`, which most programs would refuse with no value."""
    return bool(_RESUME_OPTION.fullmatch("".join(part if isinstance(part, str) else " " for part in word)))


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


def _set_up_python(variables: dict[str, str], code: Code, overlay: Overlay, hooks: Path) -> None:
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
