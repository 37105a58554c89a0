"""Estimates the time and memory of training and scoring, from a model's dimensions and the data's lengths.

Each estimate chooses the execution plan that the step would, and packs the run's own batches. Set-up times
were measured on a CPU and are guesses elsewhere; finished runs correct them.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from executor import Estimate, Hardware
from posttrain.data.token_cache import TRAIN, TokenDataset
from posttrain.hf.architecture import Architecture
from posttrain.planning.bin_packing import Shape, assign_rows, measure
from posttrain.planning.cost_model import CostModel
from posttrain.planning.dataset_estimates import DataEstimate
from posttrain.planning.execution_plan import (
    SCORING_BATCH,
    ExecutionPlan,
    Workload,
    candidate_plans,
    with_overhead,
)
from posttrain.planning.sampling_plan import plan_sampling
from posttrain.planning.schedule import Schedule
from posttrain.settings import Compute, Sampling, Training

_PACKED_EXAMPLES = 1024  # A longer run is estimated from its start, and assumed to use its largest shape.
_IMPORT_SECONDS = 3
_DISK_RATE = 4e8  # bytes per second, reading or writing
_HOST_COPY_RATE = 2e9  # bytes per second, from one host's accelerators: a guess
_CHECKPOINT_SECONDS = 600
_PIECES_BYTES = 2**31  # of a checkpoint, on disk at once
_UPDATE_FLOPS = 400  # The time of one weight's optimizer update, expressed in FLOPs.
_IDLE_LANE_SLOWDOWN = 1.25  # How much slower a CPU is while a lane stands idle.


def training(
    model: Architecture,
    sets: dict[str, DataEstimate],
    settings: Training,
    compute: Compute,
    hardware: Hardware,
) -> Estimate:
    costs = CostModel(model, compute.precision, True, settings.adapter)
    validation = tuple(each for name, each in sets.items() if name != TRAIN)
    # Blank the settings that cannot affect the estimate, so that a sweep's members share one.
    settings = replace(settings, lr=0, seed=0, warmup=0, weight_decay=0, max_grad_norm=None, optimizer=None)
    return _training(costs, sets[TRAIN], validation, settings, hardware, compute.micro_batch)


@functools.lru_cache(maxsize=64)
def scoring(
    model: Architecture, sets: tuple[DataEstimate, ...], compute: Compute, hardware: Hardware
) -> Estimate:
    costs = CostModel(model, compute.precision)
    workload = Workload(tuple(each.examples for each in sets))
    plan = next(candidate_plans(costs, workload, hardware, compute.micro_batch))
    return Estimate(
        seconds=sum(_scoring_seconds(costs, each, plan, hardware) for each in sets),
        setup_seconds=start_seconds(costs, hardware) + compile_seconds(hardware),
        warm_setup_seconds=compile_seconds(hardware),
        memory=plan.memory(costs, hardware),
        output_bytes=sum(8 * each.size for each in sets),
    )


def generating(
    model: Architecture,
    lengths: list[int],
    count: int,
    sampling: Sampling,
    compute: Compute,
    hardware: Hardware,
) -> Estimate:
    """Estimate two models' answers to `count` prompts like these, if none stops early."""
    costs, tokens = CostModel(model, compute.precision), sampling.max_tokens
    plan = plan_sampling(costs, hardware, count, 1, max(lengths) + tokens)
    return Estimate(
        seconds=2 * plan.seconds(costs, hardware, count, 1, float(np.mean(lengths)), tokens),
        setup_seconds=start_seconds(costs, hardware) + 2 * compile_seconds(hardware),
        warm_setup_seconds=2 * compile_seconds(hardware),
        memory=with_overhead(costs.state_bytes(hardware) + plan.bytes(costs, hardware), hardware),
        output_bytes=count * 4 * (int(np.mean(lengths)) + 2 * tokens),
        rough=True,
    )


@functools.lru_cache(maxsize=256)
def _training(
    costs: CostModel,
    trained: DataEstimate,
    validation: tuple[DataEstimate, ...],
    training: Training,
    hardware: Hardware,
    micro_batch: int | None,
) -> Estimate:
    steps, examples = Schedule(training, trained.size).steps, trained.examples
    workload = Workload(tuple(each.examples for each in validation), examples, training.batch_size, steps)
    plan = next(candidate_plans(costs, workload, hardware, micro_batch))

    fitted = range(1, min(steps, max(1, _PACKED_EXAMPLES // training.batch_size)) + 1)
    schedule = Schedule(replace(training, steps=steps, epochs=None), len(examples))
    batches = [_shapes_used(examples, schedule.batch(step), plan.training) for step in fitted]
    update = costs.trained_params * _UPDATE_FLOPS / (hardware.chips * hardware.float32_flops)
    step_seconds = update + float(np.mean([_seconds(costs, rows, plan, hardware) for rows in batches]))
    if len(fitted) == steps and len(examples) == trained.size:
        largest = (sorted(rows, key=lambda shape: -shape.cost)[: plan.lanes] for rows in batches)
        memory = max(plan.memory(costs, hardware, rows) for rows in largest)
    else:
        memory = plan.memory(costs, hardware)

    scorer = replace(costs, trains=False)
    evaluation = [_scoring_seconds(scorer, each, plan, hardware) for each in validation]
    # Before the first step, the reference has already scored the pairs.
    before = sum(t for t, each in zip(evaluation, validation, strict=True) if each.examples.answers == 1)
    saved = 3 * 4 * costs.trained_params  # the weights, and Adam's two moments
    start, saving = start_seconds(costs, hardware), saved / _DISK_RATE
    # Training pauses for each checkpoint while its state is copied to the hosts.
    pauses = 0 if hardware.device == "cpu" else saved / hardware.hosts / _HOST_COPY_RATE / _CHECKPOINT_SECONDS
    return Estimate(
        seconds=(steps * step_seconds + schedule.evaluations * sum(evaluation)) * (1 + pauses) + saving,
        setup_seconds=start + compile_seconds(hardware, len(plan.training)) + before,
        warm_setup_seconds=before + (0.2 if costs.adapter else start - _IMPORT_SECONDS),
        memory=memory,
        output_bytes=saved,
        disk=2 * costs.model.parameters + 4 * costs.trained_params + min(saved, _PIECES_BYTES),
    )


def _shapes_used(examples: TokenDataset, indices: np.ndarray, shapes: Sequence[Shape]) -> list[Shape]:
    sizes = measure([examples[n] for n in indices], shapes[0].shared)
    return [each.shape for each in assign_rows(sizes, shapes)]


def _seconds(costs: CostModel, shapes: Sequence[Shape], plan: ExecutionPlan, hardware: Hardware) -> float:
    """Return the time of micro-batches of these shapes. Each chip takes one row of each."""
    rate = hardware.bfloat16_flops if costs.precision == "bfloat16" else hardware.float32_flops
    seconds = [
        costs.flops(s.length + s.toll, s.scored, s.length**2 / 2, plan.recomputes) / rate for s in shapes
    ]
    return sum(seconds) + (_IDLE_LANE_SLOWDOWN - 1) * sum(sorted(seconds)[: len(seconds) % plan.lanes])


def _scoring_seconds(
    costs: CostModel, scored: DataEstimate, plan: ExecutionPlan, hardware: Hardware
) -> float:
    examples = scored.examples
    sample = np.linspace(0, len(examples) - 1, min(len(examples), scored.size, SCORING_BATCH), dtype=int)
    micro_batches = _shapes_used(examples, sample, [plan.shape_for(examples)])
    return _seconds(costs, micro_batches, plan, hardware) * scored.size / len(sample)


def start_seconds(costs: CostModel, hardware: Hardware) -> float:
    return _IMPORT_SECONDS + 4 * costs.model.parameters / _DISK_RATE / hardware.hosts


def compile_seconds(hardware: Hardware, training_shapes: int = 0) -> float:
    return 2.5 + 5 * training_shapes if hardware.device == "cpu" else 20 + 60 * training_shapes
