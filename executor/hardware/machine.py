"""Detects this machine's CPUs, memory and GPUs, within cgroup and rlimit limits, without JAX or PyTorch."""

import contextlib
import math
import os
import re
import resource
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from executor.hardware.chips import CHIPS
from executor.hardware.devices import available_cpus

_GPU_QUERY = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]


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
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    try:
        lines = subprocess.check_output(_GPU_QUERY, text=True, stderr=subprocess.DEVNULL, timeout=20)
        name, _, mebibytes = lines.splitlines()[0].rpartition(",")
        memory = int(mebibytes) * 2**20
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return None
    words = [word for word in re.findall(r"[A-Z0-9]+", name.upper()) if word not in ("NVIDIA", "GEFORCE")]
    kind = next((word for word in words if word in CHIPS), "-".join(words))
    count = min(len(lines.splitlines()), len(visible.split(",")) if visible else math.inf)
    return Devices(f"{kind}:{count}", memory)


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
