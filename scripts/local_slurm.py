"""A real Slurm on loopback, with fake GPUs, for `scripts/local_cluster.py DIR --slurm`."""

import contextlib
import ctypes
import fcntl
import getpass
import ipaddress
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

PACKAGES = "slurmctld slurmd slurm-client munge"
CPUS_PER_NODE = 16
_PATH = f"{os.environ['PATH']}:/usr/sbin"
_START_SECONDS = 120
_CONFIG = """\
ClusterName=stepwell
SlurmctldHost={host}({address})
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
ReturnToService=2
MessageTimeout=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@contextlib.contextmanager
def running_slurm(folder: Path, gpus: list[str], nodes: int, free_port: Callable[[], int]) -> Iterator[None]:
    """Write `folder`/slurm.conf and start the daemons. On exit, end them and all their jobs."""
    if not all(shutil.which(name, path=_PATH) for name in ("slurmctld", "slurmd", "sbatch", "munged")):
        sys.exit(f"Slurm is not installed. On Debian or Ubuntu: apt-get install {PACKAGES}")
    address, logs = _loopback_address(), folder / ".cluster" / "slurm"
    logs.mkdir(parents=True, exist_ok=True)
    set_child_subreaper = 36  # Slurm's step daemons detach, and must stay our descendants to be ended.
    ctypes.CDLL(None).prctl(set_child_subreaper, 1)
    # Short, since it will hold sockets, and private, since whoever reaches munge's can submit jobs.
    home = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))
    names = [f"node{number}" for number in range(nodes)]
    gres = _write_gres(folder, home, gpus)
    size = f"CPUs={CPUS_PER_NODE} RealMemory=64000 {gres}"
    lines = [f"NodeName={name} NodeAddr={address} Port={free_port()} {size}" for name in names]
    values = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "port": free_port()}
    text = _CONFIG.format(address=address, home=home, nodes="\n".join(lines), **values)
    (folder / "slurm.conf").write_text(text)
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": _PATH}
    daemons: list[subprocess.Popen[bytes]] = []

    def start(name: str, *argv: str) -> None:
        with open(logs / f"{name}.log", "w") as log:
            daemons.append(subprocess.Popen(argv, env=env, stdout=log, stderr=log, process_group=0))

    def wait_until(is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            if time.monotonic() > deadline or any(each.poll() is not None for each in daemons):
                sys.exit(f"Slurm did not start. See {logs}/*.log.")
            time.sleep(0.2)

    def states() -> list[str]:
        return subprocess.run(["sinfo", "-ho%T"], env=env, capture_output=True, text=True).stdout.split()

    try:
        (home / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists)
        start("slurmctld", "slurmctld", "-D")
        for name in names:
            start(name, "slurmd", "-D", "-N", name)
        wait_until(lambda: states() == ["idle"])
        yield
    finally:
        _end_descendants()
        shutil.rmtree(home, ignore_errors=True)


def _write_gres(folder: Path, home: Path, gpus: list[str]) -> str:
    """Write gres.conf, with a stand-in for each GPU. Returns a node's Gres= setting."""
    counts = {name.partition(":")[0].lower(): int(name.partition(":")[2] or 1) for name in gpus}
    kinds = [kind for kind, count in counts.items() for _ in range(count)]
    for index in range(len(kinds)):
        (home / f"gpu{index}").symlink_to(os.devnull)  # Slurm hands out only what is a device.
    lines = [f"Name=gpu Type={kind} File={home}/gpu{index}\n" for index, kind in enumerate(kinds)]
    (folder / "gres.conf").write_text("".join(lines))
    return "Gres=" + ",".join(f"gpu:{kind}:{count}" for kind, count in counts.items()) if counts else ""


def _loopback_address() -> str:
    """Slurm can bind only to every address or to that of the host's name, so make the latter loopback."""
    with contextlib.suppress(OSError):
        os.unshare(os.CLONE_NEWUTS)  # The new name is for this process and its children only.
        socket.sethostname("localhost")
    address = socket.gethostbyname(socket.gethostname())
    if not ipaddress.ip_address(address).is_loopback:
        sys.exit(f"Slurm would listen on {address}, which is not loopback. Run this as root.")
    addresses = [each for nic in psutil.net_if_addrs().values() for each in nic]
    if {each.address for each in addresses if each.family == socket.AF_INET} == {"127.0.0.1"}:
        # In a network namespace with no other address, Slurm's look-ups (AI_ADDRCONFIG) find nothing.
        set_address = 0x8916
        request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        with contextlib.suppress(OSError), socket.socket() as control:
            fcntl.ioctl(control, set_address, request)
    return address


def _end_descendants() -> None:
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=1)
