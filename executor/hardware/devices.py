"""Reports a running step's devices and memory use, from JAX or PyTorch if the step has started them."""

import contextlib
import os
import sys
from typing import Any

import psutil


def device_names() -> list[str]:
    names = [device.device_kind for device in _jax_devices()]
    if cuda := _torch_cuda():
        names += [cuda.get_device_name(index) for index in range(cuda.device_count())]
    return names or [f"cpu x {available_cpus()}"]


def available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_metrics() -> dict[str, float]:
    metrics = {"system/host_memory_gb": psutil.Process().memory_info().rss / 1e9}
    if peak := device_memory_peak():
        metrics["system/device_memory_gb"] = peak / 1e9
    return metrics


def device_memory_peak() -> int:
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use") for device in _jax_devices()]
    if cuda := _torch_cuda():
        peaks.append(cuda.max_memory_allocated())
    return max(filter(None, peaks), default=0)


def _jax_devices() -> list[Any]:
    if bridge := sys.modules.get("jax._src.xla_bridge"):
        with contextlib.suppress(KeyError, AttributeError):
            return sys.modules["jax"].local_devices() if bridge.backends_are_initialized() else []
    return []


def _torch_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None
