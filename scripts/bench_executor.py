"""Measures what the executor itself costs, beside Snakemake, Luigi and Marin's executor.

    uv venv --python 3.12 PEERS
    V=0.2.227.dev40316220070
    uv pip install --python PEERS --compile-bytecode snakemake luigi marin-fray==$V marin-iris==$V jax
    uv pip install --python PEERS --compile-bytecode --no-deps marin-core==$V
    scripts/run python scripts/bench_executor.py --peers PEERS [--members 1000] [--only PART...]

The graph has two shared steps and, for each member, three more in a row. Each writes one small file. Every
tool runs it from nothing (cold) and then again (cached; the best of several), as a program of its own. CPU is
that of the whole process tree, and memory is the tree's largest total, with shared pages counted once (PSS).
All of it runs in a network namespace that has only loopback, so it needs Linux. Marin's own requirements
include a model server, which its executor never imports; hence --no-deps.
"""

import argparse
import contextlib
import ctypes
import fcntl
import logging
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from stepwell_common.text import table

PROGRAMS = Path(__file__).with_name("executor_workloads")
STEPWELL = [sys.executable, "with_stepwell.py"]
WARM = "Stepwell, warm=True"
CACHED_RUNS = 5
HEADINGS = ["cold CPU s", "kernel s", "wall s", "MB", "cached CPU s", "kernel s", "wall s", "MB"]
SWITCHES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}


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
    """Run a command to its end, or for `limit` seconds, and wait for all that it started."""
    log = folder / "output.txt"
    with open(log, "wb") as output:
        variables = os.environ | {name: str(value) for name, value in env.items()}
        process = subprocess.Popen(
            command, cwd=folder, env=variables, stdout=output, stderr=output, process_group=0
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
        sys.exit(f"{command} failed:\n{log.read_text()[-2000:]}")
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    after = os.times()
    user, kernel = after.children_user - before.children_user, after.children_system - before.children_system
    return Cost(user + kernel, kernel, wall, peak / 1e6, finished)


def best(command: list[str], folder: Path, runs: int = CACHED_RUNS, **env: object) -> Cost:
    first = measure(command, folder, **env)
    return min([first, *(measure(command, folder, **env) for _ in range(runs - 1) if first.wall < 3)])


@contextlib.contextmanager
def new_project() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(shutil.copytree(PROGRAMS, f"{scratch}/project"))


def beside_peers(args: argparse.Namespace) -> None:
    python = f"{args.peers}/bin/python"
    # Left to itself, Snakemake starts another Snakemake for each job, and solves a linear program each round.
    snakemake = "-m snakemake --cores all --force-use-threads --scheduler greedy --quiet all"
    tools = {
        "Stepwell": ("stepwell", sys.executable, "with_stepwell.py"),
        WARM: ("stepwell", sys.executable, "with_stepwell.py"),
        "Luigi": ("luigi", python, "with_luigi.py"),
        "Marin": ("marin-core", python, "with_marin.py"),
        "Snakemake": ("snakemake", python, *snakemake.split()),
    }
    rows, colds, cacheds = [], {}, {}
    for name, (package, *command) in tools.items():
        ask = f"import importlib.metadata as m; print(m.version({package!r}))"
        version = subprocess.check_output([command[0], "-c", ask], text=True).strip()
        with new_project() as folder:
            env = {"MEMBERS": args.members, "MARIN_PREFIX": folder / "outputs"}
            env |= {"WARM": 1} if name == WARM else {}
            cold = colds[name] = measure(command, folder, args.limit, **env)
            if cold.finished:
                made = sum(1 for _ in folder.glob("outputs/**/export.txt"))
                assert made == args.members, f"{name} finished {made} members"
                cacheds[name] = best(command, folder, **env)
        rows.append([name, version, *cold.cells(), *(cacheds[name].cells() if cold.finished else ["-"] * 4)])
    print(f"{args.members:,} members, {3 * args.members + 2:,} steps")
    print(table([["tool", "version", *HEADINGS], *rows]))
    for kind, costs in (("Cold", colds), ("Cached", cacheds)):
        ours, warm = costs.pop("Stepwell"), costs.pop(WARM)
        peer = min(costs, key=costs.__getitem__)
        ratio = f"{'' if costs[peer].finished else 'over '}{costs[peer].cpu / ours.cpu:.2f}"
        print(f"{kind}: the best peer, {peer}, takes {ratio} times Stepwell's CPU.")
        print(f"With warm=True, {costs[peer].cpu / warm.cpu:.2f} times.")


def growth(args: argparse.Namespace) -> None:
    rows = []
    for shape in ("MEMBERS", "DEPTH"):
        for size in (args.members, 10 * args.members):
            steps = 3 * size + 2 if shape == "MEMBERS" else size
            with new_project() as folder:
                cold = measure(STEPWELL, folder, **{shape: size})
                cached = best(STEPWELL, folder, 2, **{shape: size})
            name = f"{size:,} members" if shape == "MEMBERS" else f"a chain of {size:,}"
            each = [f"{1000 * cost.cpu / steps:.2f}" for cost in (cold, cached)]
            rows.append([name, *cold.cells(), *cached.cells(), *each])
    print(table([["graph", *HEADINGS, "cold ms a step", "cached ms a step"], *rows]))


def start_up(args: argparse.Namespace) -> None:
    commands = {
        "python": ["-c", "pass"],
        "import executor": ["-c", "import executor"],
        "from executor import *": ["-c", "from executor import *"],
        "stepwell --help": ["-m", "stepwell", "--help"],
    }
    with new_project() as folder:
        rows = [[name, *best([sys.executable, *argv], folder).cells()] for name, argv in commands.items()]
    print(table([["command", "CPU s", "kernel s", "wall s", "MB"], *rows]))


def crowded_store(args: argparse.Namespace) -> None:
    """Five steps of our own, alone and then among others' records and launches."""
    from executor.store.launches import Launch

    commands = {
        "cached run": STEPWELL,
        "stepwell path": [sys.executable, "-m", "stepwell", "path", "tokenize"],
        "stepwell show": [sys.executable, "-m", "stepwell", "show", "tokenize"],
    }
    others, launches = 100 * args.members, 10 * args.members
    with new_project() as folder:
        measure(STEPWELL, folder, MEMBERS=1)
        alone = [best(command, folder, MEMBERS=1) for command in commands.values()]
        alone.append(measure(STEPWELL, folder, MEMBERS=1, FIRST_SEED=1))
        for shard in range(256):
            (records := folder / f"outputs/records/{shard:02x}").mkdir(exist_ok=True)
            (blank := records / ".blank").touch()  # Only their names are ever read.
            for hash in (records.name + os.urandom(31).hex() for _ in range(-(-others // 256))):
                for kind in ("claim", "end", f"made.{hash[:16]}.{hash[-16:]}"):
                    os.link(blank, f"{records}/{hash}.1.{kind}")
        for number in range(launches):
            launch = Launch("other", {os.urandom(32).hex(): ["other", "other"] for _ in range(10)}, [])
            (folder / f"outputs/launches/{10**18 + number}-{number:016}.json").write_bytes(launch.to_bytes())
        crowded = [best(command, folder, MEMBERS=1) for command in commands.values()]
        crowded.append(measure(STEPWELL, folder, MEMBERS=1, FIRST_SEED=2))
    headings = ["5 steps, CPU s", "alone", f"among {others:,} steps of {launches:,} launches"]
    rows = [
        [name, f"{a.cpu:.2f}", f"{b.cpu:.2f}"]
        for name, a, b in zip([*commands, "run with a new seed"], alone, crowded, strict=True)
    ]
    print(table([headings, *rows]))


def bucket(args: argparse.Namespace) -> None:
    """A finished store is copied into moto, which notes each request of a launch that finds it all cached."""
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    requests: list[logging.LogRecord] = []
    logging.getLogger("werkzeug").addFilter(requests.append)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    s3 = s3_backends["123456789012"]["aws"]
    s3.create_bucket("bench", "us-east-1")
    env = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "bench",
        "AWS_SECRET_ACCESS_KEY": "bench",
        "MEMBERS": args.members,
    }
    with new_project() as folder:
        measure(STEPWELL, folder, MEMBERS=args.members)
        store = folder / "outputs"
        for path in [*store.glob("*.json"), *store.glob("records/*/*"), *store.glob("launches/*")]:
            s3.put_object("bench", str(path.relative_to(store)), path.read_bytes())
        requests.clear()
        measure([*STEPWELL, "--store", "s3://bench"], folder, **env)
        steps = 3 * args.members + 2
        assert f"{steps:,} cached" in (folder / "output.txt").read_text()
    server.stop()
    print(f"All cached on S3 (moto): {len(requests)} requests for {steps:,} steps, listings' pages included.")


PARTS = {"peers": beside_peers, "growth": growth, "start": start_up, "crowd": crowded_store, "bucket": bucket}


def leave_the_network() -> None:
    if not os.environ.get("BENCH_IS_OFFLINE"):
        command = ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | SWITCHES | {"BENCH_IS_OFFLINE": "1"})
    set_flags, up = 0x8914, 0x1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", type=os.path.abspath, help="the environment that holds the peers")
    parser.add_argument("--members", type=int, default=1000)
    parser.add_argument("--limit", type=float, default=120, help="seconds that a peer's cold run may take")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if "peers" in args.only and not args.peers:
        parser.error("name the peers' environment with --peers, or leave them out with --only")
    leave_the_network()
    set_child_subreaper = 36  # So that a process which outlives its parent is still counted.
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    for part in args.only:
        PARTS[part](args)
        print(flush=True)


if __name__ == "__main__":
    main()
