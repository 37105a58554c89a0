"""The execution plan: the choices, such as the attention kernel, that change a result by rounding only.

It is not part of a step's hash. It is saved with each checkpoint and reused on the same hardware, which makes
a resumed run bit-identical.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from enum import StrEnum
from pathlib import Path

from executor import Hardware, UsageError
from posttrain.data.token_cache import TokenDataset
from posttrain.hf.architecture import Architecture
from posttrain.planning.bin_packing import Shape, ShapeLimits, choose_shapes, fits
from posttrain.planning.cost_model import CostModel
from posttrain.planning.rollout_shapes import RolloutSizes

SCORING_BATCH = 256
_FILE = "profile.json"
_ROWS_PER_COMPILATION = 16
_MAX_LANES = 4
# cuDNN's attention needs Ampere or later, and has no deterministic backward pass on desktop Blackwell.
_NO_FUSED_KERNEL = re.compile("T4|V100|Tesla|Quadro|TITAN|GTX|RTX.20..(?! Ada)|RTX.50[5-9]0|RTX.PRO|GB10")
_LONGEST_FUSED = 16384  # Its mask is quadratic: 2 GB for a pair of such sequences.
# Besides arrays, a host's memory holds the interpreter, the libraries and the compiler's heap.
_PROCESS_BYTES = 950 * 10**6
_USABLE_MEMORY_FRACTION = 0.9


class Kernel(StrEnum):
    """An attention kernel. The values are stored in profile.json."""

    SMALL_BLOCKS = "small blocks"  # `blockwise`, in blocks that stay in a CPU's cache
    LARGE_BLOCKS = "large blocks"
    FUSED = "fused"  # cuDNN's
    SPLASH = "splash"

    @property
    def block(self) -> int:
        return 128 if self in (Kernel.SMALL_BLOCKS, Kernel.FUSED) else 512

    @property
    def shares_prefixes(self) -> bool:
        """Whether the kernel takes prefix trees, and not only segments."""
        return self is not Kernel.SPLASH


@dataclass(frozen=True)
class ExecutionPlan:
    """How a step runs its model. The field names are stored in profile.json."""

    devices: str
    oom_retries: int
    precision: str
    attention: Kernel
    lanes: int  # micro-batches that run in parallel, since one alone cannot keep a CPU's cores busy
    recomputes: bool  # activation checkpointing: the backward pass recomputes each layer
    scoring: Shape
    text: Shape  # for scoring plain text
    training: tuple[Shape, ...]

    def shape_for(self, examples: TokenDataset) -> Shape:
        return self.text if examples.text_bytes else self.scoring

    def memory(self, costs: CostModel, hardware: Hardware, rows: Sequence[Shape] | None = None) -> int:
        """Return the peak bytes per chip while training on `rows` at once; by default, the largest."""

        def training_bytes(shape: Shape) -> int:
            return costs.micro_batch_bytes(hardware, shape, self.recomputes)

        if rows is None:
            rows = sorted(self.training, key=training_bytes)[-1:] * self.lanes
        scorer = replace(costs, trains=False)
        scoring = max(scorer.micro_batch_bytes(hardware, shape) for shape in (self.scoring, self.text))
        peak = max(sum(map(training_bytes, rows)), self.lanes * scoring)
        return with_overhead(costs.state_bytes(hardware, self.lanes) + peak, hardware)

    def describe(self) -> str:
        lengths = sorted(shape.length for shape in self.training or [self.scoring])
        parts = [
            f"{self.devices} in {self.precision}",
            f"attention: {self.attention}",
            f"row lengths: {', '.join(map(str, lengths))}",
            f"parallel micro-batches: {self.lanes}",
            *([f"activation checkpointing: {'on' if self.recomputes else 'off'}"] if self.training else []),
        ]
        return "; ".join(parts)

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self), indent=2))

    @staticmethod
    def load(folder: Path) -> "ExecutionPlan | None":
        """Load a saved plan, or return None if its fields are not this version's."""
        saved = json.loads((folder / _FILE).read_text())
        if saved.keys() != {field.name for field in fields(ExecutionPlan)}:
            return None
        saved |= {name: Shape(**saved[name]) for name in ("scoring", "text")}
        training = tuple(Shape(**each) for each in saved["training"])
        return ExecutionPlan(**saved | {"training": training, "attention": Kernel(saved["attention"])})


@dataclass(frozen=True)
class Workload:
    """The data that a step scores and trains on."""

    scored: tuple[TokenDataset, ...]
    trained: TokenDataset | None = None
    batch_size: int = 1
    steps: int = 1
    rollouts: RolloutSizes | None = None  # in place of `trained`, for answers that are yet to be sampled


def saved_precision(folder: Path) -> str | None:
    """Return the precision of the run that wrote `folder`, if it left its plan there."""
    return json.loads((folder / _FILE).read_bytes())["precision"] if (folder / _FILE).exists() else None


def check_shardable(hidden_size: int, chips: int) -> None:
    """Refuse a number of chips that does not divide the hidden size, along which weights are sharded."""
    if hidden_size % chips:
        fewer = max(count for count in range(1, chips) if hidden_size % count == 0)
        raise UsageError(
            f"The hidden size, {hidden_size}, cannot be sharded over {chips} chips. Give the step a number "
            f"that divides it, such as {fewer}, with resources.accelerator or CUDA_VISIBLE_DEVICES."
        )


def with_overhead(arrays: int, hardware: Hardware) -> int:
    return arrays + _PROCESS_BYTES if hardware.device == "cpu" else int(arrays / _USABLE_MEMORY_FRACTION)


def candidate_plans(
    costs: CostModel, workload: Workload, hardware: Hardware, micro_batch: int | None
) -> Iterator[ExecutionPlan]:
    """Yield the plans that should fit, fastest first. The leanest comes last, even if it does not fit."""
    check_shardable(costs.model.hidden_size, hardware.chips)
    on_cpu = hardware.device == "cpu"
    limit = micro_batch or (_cpu_row_length(costs.model) if on_cpu else 8192)
    lanes = max(1, min(int(hardware.cores), _MAX_LANES)) if on_cpu and hardware.chips == 1 else 1
    if workload.rollouts and not micro_batch:
        limit = workload.rollouts.row_length(limit, hardware.chips * lanes)
    plan = _plan_for_length(costs, workload, hardware, limit)
    options = [replace(plan, lanes=n, recomputes=on) for on in (False, True) for n in (lanes, 1)]
    yield from (p for p in dict.fromkeys(options[:-1]) if p.memory(costs, hardware) <= hardware.memory)
    while _row_length(smaller := halved(plan, costs, workload, hardware)) < _row_length(plan):
        if plan.memory(costs, hardware) <= hardware.memory:
            yield plan
        plan = smaller
    yield plan


def halved(plan: ExecutionPlan, costs: CostModel, workload: Workload, hardware: Hardware) -> ExecutionPlan:
    """Return the leanest plan with half the micro-batch, as far as the longest example allows."""
    return _plan_for_length(costs, workload, hardware, _row_length(plan) // 2)


def choose_kernel(model: Architecture, hardware: Hardware, precision: str, longest: int) -> Kernel:
    if hardware.device != "gpu":
        return Kernel.SPLASH if hardware.device == "tpu" else Kernel.SMALL_BLOCKS
    plain = not model.soft_cap and model.head_size <= 128 and model.head_size % 8 == 0
    fits = precision == "bfloat16" and longest <= _LONGEST_FUSED
    fused = plain and fits and not _NO_FUSED_KERNEL.search(hardware.kind)
    return Kernel.FUSED if fused else Kernel.LARGE_BLOCKS


def _cpu_row_length(model: Architecture) -> int:
    """Short rows stay in the cache, but must give each expert enough tokens to be worth its weights."""
    return min(2048, 320 * sum(model.layer_params) // model.active_params)


def _row_length(plan: ExecutionPlan) -> int:
    return max(shape.length for shape in plan.training or [plan.scoring, plan.text])


def _plan_for_length(costs: CostModel, workload: Workload, hardware: Hardware, limit: int) -> ExecutionPlan:
    sets = [*workload.scored, workload.trained] if workload.trained else workload.scored
    lengths = [int((each.prompt_lengths + each.answer_lengths.max(axis=1)).max()) for each in sets]
    longest = max([*lengths, workload.rollouts.longest if workload.rollouts else 0])
    kernel = choose_kernel(costs.model, hardware, costs.precision, longest)
    shared = kernel.shares_prefixes and costs.model.shares_prefixes(longest)
    limits, compile_cost = ShapeLimits(hardware.chips, shared, limit), 200
    if hardware.device != "cpu":
        limits = limits._replace(multiple=min(kernel.block, 256), toll=512)
        compile_cost = 200_000 * hardware.chips

    def for_scoring(sets: list[TokenDataset]) -> Shape:
        return choose_shapes(tuple(sets), min(SCORING_BATCH, max(map(len, sets))), limits)[0]

    suites = [examples for examples in workload.scored if examples.text_bytes]
    chats = [examples for examples in workload.scored if not examples.text_bytes]
    training = workload.rollouts.shapes(limits) if workload.rollouts else ()
    scoring = training[0] if training else for_scoring(chats or suites)
    text = scoring if _can_reuse_shape(suites, scoring) else for_scoring(suites)
    if workload.trained:
        # At most an epoch counts, so that runs of several lengths share their compilations.
        steps = min(workload.steps, len(workload.trained) / workload.batch_size)
        training = choose_shapes((workload.trained,), workload.batch_size, limits, compile_cost / steps)
    devices = f"{hardware.chips} x {hardware.kind}"
    return ExecutionPlan(devices, 0, costs.precision, kernel, 1, True, scoring, text, training)


def _can_reuse_shape(suites: list[TokenDataset], shape: Shape) -> bool:
    """Whether to score the suites in `shape`: a few ill-fitting rows cost less than a compilation."""
    tokens = sum(int(examples.answer_lengths.sum()) for examples in suites)
    few = tokens <= _ROWS_PER_COMPILATION * shape.rows * shape.scored
    return few and all(fits(examples, shape) for examples in suites)
