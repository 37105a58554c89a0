"""Detects this machine's CPUs, memory and GPUs, within cgroup and rlimit limits, without JAX or PyTorch."""

import contextlib
import glob
import itertools
import os
import re
import resource
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from executor.declare.resources import Resources
from executor.hardware.accelerators import CPU, demand, is_tpu_slice
from executor.hardware.chips import CHIPS
from executor.hardware.devices import available_cpus

_GPU_QUERY = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
_GPU_ID = re.compile(r"\d+|(GPU|MIG)-\S+")
_OTHER_DEVICES = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*", "/dev/kfd")  # TPUs, and AMD's GPUs.


@dataclass(frozen=True)
class Devices:
    accelerator: str  # Such as "H100:4".
    memory: int


def total_memory(root: Path = Path("/")) -> int:
    """The memory available to all steps together."""
    limits = _cgroup_values(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def process_memory_limit() -> int:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([total_memory(), *(limit for limit in limits if limit != resource.RLIM_INFINITY)])


def cores(root: Path = Path("/")) -> float:
    quotas = _cgroup_values(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([available_cpus(), *(quota / period for quota, period in quotas)])


def gpus() -> Devices | None:
    """Detect the visible NVIDIA GPUs, which are assumed to be identical."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or _visible_gpus() == () or not (found := _nvidia_smi()):
        return None
    name, mebibytes = found[0]
    return Devices(f"{gpu_kind(name)}:{len(_visible_gpus() or found)}", mebibytes * 2**20)


def gpu_kind(name: str) -> str:
    """The accelerator that a driver's or a scheduler's name for a GPU stands for."""
    words = [word for word in re.findall(r"[A-Z0-9]+", name.upper()) if word not in ("NVIDIA", "GEFORCE")]
    return next((word for word in words if word in CHIPS), "-".join(words))


def gpu_ids(named: str | None) -> tuple[str, ...] | None:
    """The GPUs that this process was given. `named` is the setting that says what the machine has.

    Returns none if there is only another kind of accelerator, and None if there is no accelerator at all.
    """
    if named and is_tpu_slice(named):
        return ()
    if (visible := _visible_gpus()) is not None:
        return visible or None
    count = demand(Resources(), named).chips if named and named.lower() != CPU else len(_nvidia_smi())
    if count or any(glob.glob(pattern) for pattern in _OTHER_DEVICES):
        return tuple(map(str, range(count)))
    return None


def _visible_gpus() -> tuple[str, ...] | None:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    ids = map(str.strip, listed.split(","))
    return tuple(itertools.takewhile(_GPU_ID.fullmatch, ids))  # CUDA stops at the first that is not one.


def _nvidia_smi() -> list[tuple[str, int]]:
    """Each GPU's name and mebibytes of memory."""
    try:
        output = subprocess.check_output(_GPU_QUERY, text=True, stderr=subprocess.DEVNULL, timeout=20)
        return [(line.rpartition(",")[0], int(line.rpartition(",")[2])) for line in output.splitlines()]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def _cgroup_values(root: Path, controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """Read the numbers in these files from each of this process's cgroups that sets a limit."""
    groups: list[str] = []
    with contextlib.suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in groups):
        if controllers and controller not in controllers.split(","):
            continue
        mount, own = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError):
                files = (mount / group / name for name in (v1 if controllers else v2))
                words = [word for file in files for word in file.read_text().split()]
                if words and all(map(str.isdigit, words)):  # No limit is "max" or -1.
                    yield list(map(int, words))
