"""Selects an attempt's execution plan: the fastest that fits, by the cost model and then by the compiler."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from executor import Context, Hardware, UsageError
from posttrain.nn.devices import trim_heap
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import ExecutionPlan, Workload, candidate_plans, halved, with_overhead
from posttrain.train import checkpointing

_TRIES_PER_HARDWARE = 4  # The executor then moves the step to larger hardware, and the count restarts.


def select_plan(
    ctx: Context,
    costs: CostModel,
    workload: Workload,
    micro_batch: int | None,
    precompile: Callable[[ExecutionPlan], int] = lambda plan: 0,
) -> ExecutionPlan:
    """Select a plan, or reuse the checkpoint's. `precompile` returns a plan's bytes per micro-batch."""
    hardware = _actual_hardware(ctx.hardware)
    saved = None
    if ctx.last_checkpoint:
        with checkpointing.metadata(ctx.last_checkpoint) as folder:
            saved = ExecutionPlan.load(folder)
    candidates = candidate_plans(costs, workload, hardware, micro_batch)
    fastest = next(candidates)
    is_alike = saved and (saved.devices, saved.attention) == (fastest.devices, fastest.attention)
    if saved and is_alike and saved.memory(costs, hardware) <= hardware.memory:
        fastest, candidates = saved, iter(())

    for plan in chain([fastest], candidates):
        for retries in range(plan.oom_retries, ctx.oom_retries % _TRIES_PER_HARDWARE):
            plan = replace(halved(plan, costs, workload, hardware), oom_retries=retries + 1)
        arrays = costs.state_bytes(hardware, plan.lanes) + plan.lanes * precompile(plan)
        if with_overhead(arrays, hardware) <= hardware.memory:
            break
    trim_heap()
    print(plan.describe())
    return plan


def _actual_hardware(promised: Hardware | None) -> Hardware:
    """Describe the devices that JAX sees. All hosts must choose alike, so each takes the least memory."""
    device, chips, hosts = jax.local_devices()[0], jax.device_count(), jax.process_count()
    if promised and promised.device != device.platform == "cpu" and jax.config.jax_platforms != "cpu":
        extra = "tpu" if promised.device == "tpu" else "cuda12"
        raise UsageError(
            f"This step was given {promised.kind}, but JAX sees only the CPU. Where the step runs, install "
            f'"jax[{extra}]=={jax.__version__}"; or set JAX_PLATFORMS=cpu to use the CPU on purpose.'
        )
    host_memory = promised.memory if promised else 2**50
    memory = (device.memory_stats() or {}).get("bytes_limit") or host_memory // jax.local_device_count()
    if hosts > 1:
        memory = int(process_allgather(np.int32(memory >> 20)).min()) << 20
    cores = promised.cores if promised else 1
    return Hardware(device.device_kind, device.platform, chips, hosts, memory, 0, 0, cores)
