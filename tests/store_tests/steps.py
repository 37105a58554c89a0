"""Steps that meet damage and full disks. Workers import this, so it stays light."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from executor import step


def fill(folder):
    with contextlib.suppress(OSError), open(Path(folder, "filler"), "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@step
def shards(ctx):
    for name in "abc":
        (ctx.out / name).write_text(name * 2)


@step
def join(ctx, parts, meanwhile=None):
    folder = parts.path
    if meanwhile and os.path.exists(meanwhile):
        os.remove(meanwhile)
        subprocess.run(["rm", folder / "b"], check=True)
    return "".join(path.read_text() for path in sorted(folder.iterdir()))


@step
def train(ctx, data, disk: str):
    """Fills `disk` just before the write that $FULL_AT names."""

    def reach(moment):
        if os.environ.get("FULL_AT") == moment:
            fill(disk)

    resumed = ctx.last_checkpoint
    if not resumed:
        with ctx.checkpoint(1) as folder:
            (folder / "state").write_text("first")
    reach("log")
    print("." * 9000)
    reach("history")
    ctx.log({"text": "." * 9000})
    reach("checkpoint")
    with ctx.checkpoint(2) as folder:
        (folder / "state").write_text("second")
    reach("output")
    (ctx.out / "weights").write_text("." * 9000)
    reach("unclosed file")
    open(ctx.out / "small", "w").write("Python drops this error")  # noqa: SIM115
    reach("heartbeat")
    time.sleep(30 * (os.environ.get("FULL_AT") == "heartbeat"))
    return resumed and (resumed.path / "state").read_text()


@step
def fill_the_last_block(ctx, data, disk: str):
    """Leaves room for the executor's last look, and none for an ending that holds this result."""
    if os.environ.get("FULL_AT"):
        fill(disk)
        os.truncate(Path(disk, "filler"), Path(disk, "filler").stat().st_size - 20_000)
    return "." * 50_000


@step
def python_in(ctx, data, statements):
    """Returns each statement's error."""

    def error_of(statement):
        try:
            exec(f"import os, shutil; {statement}", {"d": data.path, "out": ctx.out})
        except PermissionError as error:
            return str(error)

    return list(map(error_of, statements))


@step
def shell_in(ctx, data, script):
    subprocess.run(f"OUT={ctx.out}; {script}", shell=True, cwd=data.path, check=True)
