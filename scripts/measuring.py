"""Measures a command's whole process tree, in a network namespace that has only loopback. Linux only.

Memory is the tree's largest total, with shared pages counted once (PSS).
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

SWITCHES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}


class CommandFailed(SystemExit):
    pass


@dataclass(frozen=True, order=True)
class Cost:
    cpu: float
    kernel: float  # Its share of `cpu`.
    wall: float
    megabytes: float
    finished: bool = True

    def cells(self) -> list[str]:
        over = "" if self.finished else "over "
        return [
            f"{over}{self.cpu:.2f}",
            f"{self.kernel:.2f}",
            f"{over}{self.wall:.2f}",
            f"{self.megabytes:.0f}",
        ]


def measure(command: list[str], folder: Path, limit: float = 600, **env: object) -> Cost:
    """Run a command to its end, or for `limit` seconds, and wait for all that it started.

    It reads `input.txt` in the folder, and writes `output.txt`.
    """
    log = folder / "output.txt"
    (folder / "input.txt").touch()
    with open(log, "wb") as output, open(folder / "input.txt") as input:
        variables = os.environ | {name: str(value) for name, value in env.items()}
        process = subprocess.Popen(
            command, cwd=folder, env=variables, stdin=input, stdout=output, stderr=output, process_group=0
        )
    before, started, peak = os.times(), time.monotonic(), 0
    while process.returncode is None and time.monotonic() - started < limit:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in psutil.Process().children(True)))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.05 if time.monotonic() - started < 2 else 0.5)
    finished, wall = process.returncode is not None, time.monotonic() - started
    if not finished:
        os.killpg(process.pid, signal.SIGKILL)
    elif process.returncode:
        raise CommandFailed(f"{command} failed:\n{log.read_text()[-2000:]}")
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    after = os.times()
    user, kernel = after.children_user - before.children_user, after.children_system - before.children_system
    return Cost(user + kernel, kernel, wall, peak / 1e6, finished)


def best(command: list[str], folder: Path, runs: int = 5, limit: float = 600, **env: object) -> Cost:
    """The least of several runs, or the only one if that is long."""
    first = measure(command, folder, limit, **env)
    return min([first, *(measure(command, folder, **env) for _ in range(runs - 1) if first.cpu < 3)])


def isolate() -> None:
    """Start this program again without a network, and have it adopt the orphans of what it starts."""
    if not os.environ.get("BENCH_IS_OFFLINE"):
        command = ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | SWITCHES | {"BENCH_IS_OFFLINE": "1"})
    set_flags, up = 0x8914, 0x1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))
    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
