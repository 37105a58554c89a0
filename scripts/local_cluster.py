#!/usr/bin/env python
"""Two real Ray clusters on loopback, as us-central1 and us-east5, with fake accelerators.

    scripts/local_cluster.py DIR                    start them, write DIR/stepwell.toml, and wait for SIGTERM
    scripts/local_cluster.py DIR --kill REGION      take a region's compute away
    scripts/local_cluster.py DIR --revive REGION    replace whatever it has lost, its head at the same address
    scripts/local_cluster.py DIR --preempt REGION [--node v5p-8] [--notice SECONDS]
    scripts/local_cluster.py DIR --freeze REGION [--node head], and --thaw
    scripts/local_cluster.py DIR --slurm [--nodes N]  start a real Slurm instead, and write DIR/slurm.conf too

Each Ray region is one child process, which owns its nodes and takes requests as files in a folder.
"""

import argparse
import contextlib
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
from local_slurm import running_slurm

from executor.declare.resources import Resources
from executor.hardware.accelerators import Demand, demand, is_tpu_slice

REGIONS = ("us-central1", "us-east5")
ACTIONS = ("kill", "revive", "preempt", "freeze", "thaw")
CPUS_PER_NODE = 2
NODE_VARIABLE = "STEPWELL_FAKE_NODE"  # Inherited by all of a node's processes, so orphans can be found too.
SLURM_SETTINGS = """\
store = "stores/records"

[regions.slurm]
slurm = { partition = "main" }
slurm_conf = "slurm.conf"
store = "stores/slurm"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--accelerators", nargs="*", default=["v5p-8", "H100:4"], help="what each region has")
    for action in ACTIONS:
        parser.add_argument(f"--{action}", choices=REGIONS, metavar="REGION")
    parser.add_argument("--node", help="head, or an accelerator with an optional rank, as in v5p-16/1")
    parser.add_argument("--notice", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--slurm", action="store_true", help="start Slurm in place of Ray")
    parser.add_argument("--nodes", type=int, default=1, help="how many nodes Slurm has")
    parser.add_argument("--serve", choices=REGIONS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    folder = args.folder.absolute()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if args.serve:
        Region(folder / ".cluster" / args.serve, args.accelerators).serve()
    elif action := next((action for action in ACTIONS if getattr(args, action)), None):
        request = {"action": action, "node": args.node, "notice": args.notice}
        send_request(folder / ".cluster" / getattr(args, action), request)
    else:
        with contextlib.suppress(KeyboardInterrupt):
            if args.slurm:
                start_slurm(
                    folder, [name for name in args.accelerators if not is_tpu_slice(name)], args.nodes
                )
            else:
                start(folder, args.accelerators)


def start(folder: Path, accelerators: list[str]) -> None:
    homes = {name: folder / ".cluster" / name for name in REGIONS}
    if any(is_running(home) for home in homes.values()):
        sys.exit(f"A cluster is already running in {folder}.")
    (folder / "stepwell.toml").unlink(missing_ok=True)
    children = []
    try:
        for name, home in homes.items():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir(parents=True, mode=0o700)
            (home / "token").write_text(secrets.token_hex(32))
            # Ray looks for a cloud's metadata service unless this file names a provider.
            (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            argv = [sys.executable, __file__, str(folder), "--serve", name, "--accelerators", *accelerators]
            with open(home / "log", "w") as log:
                child = subprocess.Popen(argv, env=environment(home), stdout=log, stderr=log, process_group=0)
            children.append(child)
        while not all((home / "address").exists() for home in homes.values()):
            if any(child.poll() is not None for child in children):
                sys.exit(f"A region did not start. See {folder}/.cluster/*/log.")
            time.sleep(0.2)
        write_settings(folder, homes)
        print(f"Ready: run experiments from {folder}. Stop the clusters with Ctrl-C or SIGTERM.", flush=True)
        while True:
            time.sleep(60)
    finally:
        for child in children:
            child.terminate()
        for child in children:
            child.wait()


def start_slurm(folder: Path, gpus: list[str], nodes: int) -> None:
    (folder / ".cluster").mkdir(parents=True, exist_ok=True)
    with open(folder / ".cluster" / "slurm.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"A cluster is already running in {folder}.")
        (folder / "stepwell.toml").unlink(missing_ok=True)
        with running_slurm(folder, gpus, nodes, free_port):
            write_atomically(folder / "stepwell.toml", SLURM_SETTINGS)
            print(f"Ready: run experiments from {folder}. Stop Slurm with Ctrl-C or SIGTERM.", flush=True)
            print(f"For Slurm's own commands, set SLURM_CONF={folder}/slurm.conf.", flush=True)
            while True:
                time.sleep(0.5)
                with contextlib.suppress(ChildProcessError):  # Step daemons that have ended are left to us.
                    while os.waitpid(-1, os.WNOHANG)[0]:
                        pass


def environment(home: Path) -> dict[str, str]:
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return os.environ | {
        "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME") or f"{cache}/huggingface",
        "XDG_CACHE_HOME": str(home / "cache"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, and asks nobody for our address.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_worker_niceness": "0",
        "PYTHONDONTWRITEBYTECODE": "",  # Or each worker would compile the unpacked code anew.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
    }


def write_settings(folder: Path, homes: dict[str, Path]) -> None:
    lines = ['store = "stores/records"']
    for name, home in homes.items():
        lines += [f"\n[regions.{name}]", f'ray = "{(home / "address").read_text()}"']
        lines += [f'store = "stores/{name}"', f'token_file = ".cluster/{name}/token"']
    write_atomically(folder / "stepwell.toml", "\n".join(lines) + "\n")


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.draft")
    temporary.write_text(text)
    temporary.rename(path)


def is_running(home: Path) -> bool:
    with contextlib.suppress(OSError, psutil.Error):
        return "--serve" in psutil.Process(int((home / "pid").read_text())).cmdline()
    return False


def send_request(home: Path, request: dict[str, Any]) -> None:
    path = home / f"{time.time_ns()}.request"
    if is_running(home):
        write_atomically(path, json.dumps(request))
    while not (reply := path.with_suffix(".reply")).exists():
        if not is_running(home):
            sys.exit(f"No cluster is running in {home.parents[1]}. Start one first.")
        time.sleep(0.05)
    sys.exit(reply.read_text() or 0)


class Region:
    def __init__(self, home: Path, accelerators: list[str]) -> None:
        self.home, self.demands = home, [demand(Resources(), name) for name in accelerators]
        self.mark = secrets.token_hex(8)
        self.temporary = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # Short, since it will hold sockets.
        self.port = free_port()
        self.nodes: dict[str, Any] = {}
        self.draining: dict[str, float] = {}  # When each draining node will be killed.
        self.cluster: Any = None

    def serve(self) -> None:
        parent = os.getppid()
        write_atomically(self.home / "pid", str(os.getpid()))
        try:
            self.start_nodes()
            write_atomically(self.home / "address", f"http://127.0.0.1:{self.port}")
            while os.getppid() == parent:
                for path in sorted(self.home.glob("*.request")):
                    problem = self.handle(**json.loads(path.read_text()))
                    path.unlink()
                    write_atomically(path.with_suffix(".reply"), problem or "")
                for name in [name for name, deadline in self.draining.items() if time.monotonic() > deadline]:
                    self.kill(name)
                time.sleep(0.1)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self.kill()
            shutil.rmtree(self.temporary, ignore_errors=True)

    def handle(self, action: str, node: str | None, notice: float) -> str | None:
        if action == "kill":
            return self.kill()
        if action == "revive":
            return self.start_nodes()
        wanted = node or self.busiest()
        matches = (key for key in self.nodes if wanted.lower() in (key.lower(), key.lower().split("/")[0]))
        name = next(matches, None)
        if name is None:
            return f"There is no node {wanted}. There are: {', '.join(self.nodes) or 'none'}."
        if action != "preempt":
            self.signal(name, signal.SIGSTOP if action == "freeze" else signal.SIGCONT)
        elif notice:
            self.drain(name, notice)
        else:
            self.kill(name)
        return None

    def start_nodes(self) -> None:
        os.environ["RAY_TMPDIR"] = self.temporary
        from ray.cluster_utils import Cluster

        # A node that was frozen for long has been declared dead, and has exited.
        for name in [
            name for name, node in self.nodes.items() if name in self.draining or node.dead_processes()
        ]:
            self.kill(name)
        if "head" not in self.nodes:
            self.kill()
            self.cluster = Cluster(shutdown_at_exit=False)
            ports = {"dashboard_port": self.port, "dashboard_agent_listen_port": free_port()}
            self.add("head", {}, include_dashboard=True, dashboard_host="127.0.0.1", **ports)
        counts: Counter[str] = Counter()
        for number, wanted in enumerate(self.demands):
            for rank in range(wanted.hosts):
                name, counts[wanted.kind] = f"{wanted.kind}/{counts[wanted.kind]}", counts[wanted.kind] + 1
                if name not in self.nodes:
                    self.add_accelerator(name, wanted, f"{self.home.name}-slice-{number}", rank)

    def add_accelerator(self, name: str, wanted: Demand, slice_name: str, rank: int) -> None:
        if not wanted.is_tpu:
            self.add(name, {}, num_gpus=wanted.chips, resources={f"accelerator_type:{wanted.kind}": 1})
            return
        topology = f"2x2x{wanted.hosts}"
        # With these set, Ray does not ask the cloud's metadata service what the node is.
        variables = {
            "TPU_ACCELERATOR_TYPE": wanted.kind,
            "TPU_NAME": slice_name,
            "TPU_WORKER_ID": str(rank),
            "TPU_TOPOLOGY": topology,
        }
        labels = {"ray.io/tpu-pod-type": wanted.kind, "ray.io/tpu-slice-name": slice_name}
        resources = {"TPU": wanted.chips} | ({} if rank else {f"TPU-{wanted.kind}-head": 1})
        self.add(name, variables, resources=resources, labels=labels)

    def add(self, name: str, variables: dict[str, str], **options: Any) -> None:
        variables = variables | {NODE_VARIABLE: f"{self.mark} {name}"}
        os.environ.update(variables)
        # Nodes that shared this folder would unpack a job's code over each other.
        options |= {"runtime_env_dir_name": f"runtime_resources_{secrets.token_hex(4)}"}
        self.nodes[name] = self.cluster.add_node(num_cpus=CPUS_PER_NODE, memory=8 * 2**30, **options)
        for key in variables:
            del os.environ[key]

    def drain(self, name: str, seconds: float) -> None:
        from ray._raylet import GcsClient
        from ray.core.generated import autoscaler_pb2

        deadline = int((time.time() + seconds) * 1000)
        reason = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
        GcsClient(address=self.cluster.address).drain_node(
            self.nodes[name].node_id, reason, "preempted", deadline
        )
        self.draining[name] = time.monotonic() + seconds

    def busiest(self) -> str:
        """Return the accelerator node with the most workers."""

        def workers(name: str) -> int:
            return sum("local.serve" in " ".join(each.info["cmdline"] or ()) for each in self.processes(name))

        return max([name for name in self.nodes if name != "head"] or ["head"], key=workers)

    def processes(self, name: str | None) -> list[psutil.Process]:
        """The processes that this region started for one node, or for all."""
        prefix = f"{self.mark} {name}" if name else self.mark
        found = {}
        for process in psutil.process_iter(["environ", "cmdline"]):
            mark = (process.info["environ"] or {}).get(NODE_VARIABLE, "")
            if mark == prefix or (not name and mark.startswith(prefix)):
                found[process.pid] = process
        # Ray's workers overwrite their environment when they set their titles.
        for process in list(found.values()):
            with contextlib.suppress(psutil.Error):
                for child in process.children(recursive=True):
                    child.info = getattr(child, "info", {"cmdline": None})
                    found.setdefault(child.pid, child)
        return list(found.values())

    def signal(self, name: str | None, number: int) -> list[psutil.Process]:
        processes = self.processes(name)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return processes

    def kill(self, name: str | None = None) -> None:
        while processes := self.signal(name, signal.SIGKILL):
            psutil.wait_procs(processes, timeout=0.3)
        for gone in [name] if name else list(self.nodes):
            self.draining.pop(gone, None)
            del self.nodes[gone]


def free_port() -> int:
    """Return a free port above Ray's worker ports and below the ephemeral range, so it stays free."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


if __name__ == "__main__":
    main()
