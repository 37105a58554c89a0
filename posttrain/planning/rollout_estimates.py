"""Estimates the time and memory of GRPO and distillation.

They are rough: how long answers will be, and how long a reward takes, is not known before a run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from executor import Estimate, Hardware
from posttrain.data.token_cache import TRAIN
from posttrain.hf.architecture import Architecture
from posttrain.planning.cost_model import CostModel
from posttrain.planning.dataset_estimates import DataEstimate
from posttrain.planning.execution_plan import ExecutionPlan, Workload, candidate_plans
from posttrain.planning.rollout_shapes import RolloutSizes, resident_bytes
from posttrain.planning.runtime_estimates import compile_seconds, start_seconds
from posttrain.planning.sampling_plan import plan_sampling
from posttrain.planning.schedule import Schedule
from posttrain.settings import Compute, PolicyLoss, Rollouts, Training

_USED_SHARE = 0.7  # of the tokens that an answer may have


@dataclass(frozen=True)
class RolloutCosts:
    model: Architecture
    teacher: Architecture | None  # a local one
    rollouts: Rollouts
    compute: Compute
    hardware: Hardware

    def training(self, sets: dict[str, DataEstimate], training: Training, loss: PolicyLoss) -> Estimate:
        costs = CostModel(self.model, self.compute.precision, True, training.adapter)
        sizes = RolloutSizes.of([each.examples for each in sets.values()], training.batch_size, self.rollouts)
        plan, memory = self._plan(costs, sizes, loss)
        schedule, prompts, size = Schedule(training, sets[TRAIN].size), sets[TRAIN], sizes.group_size
        passes = [costs] * loss.iterations + [replace(costs, trains=False)] * bool(loss.beta)
        step = self._rollout_seconds(prompts, sizes.prompts, size, sizes, plan)
        step += sum(self._pass_seconds(each, prompts, sizes.prompts, size, plan) for each in passes)
        evaluation = self._evaluation_seconds(
            [each for name, each in sets.items() if name != TRAIN], sizes, plan
        )
        return Estimate(
            seconds=schedule.steps * step + schedule.evaluations * evaluation,
            setup_seconds=self._setup_seconds(costs, len(plan.training)) + evaluation,
            warm_setup_seconds=evaluation,
            memory=memory,
            output_bytes=3 * 4 * costs.trained_params,
            rough=True,
        )

    def evaluation(self, sets: Sequence[DataEstimate]) -> Estimate:
        costs = CostModel(self.model, self.compute.precision)
        sizes = RolloutSizes.of(
            [each.examples for each in sets], max(each.size for each in sets), self.rollouts
        )
        plan, memory = self._plan(costs, sizes, PolicyLoss())
        seconds = self._evaluation_seconds(sets, sizes, plan)
        return Estimate(seconds, self._setup_seconds(costs, 0), memory=memory, rough=True)

    def _plan(self, costs: CostModel, sizes: RolloutSizes, loss: PolicyLoss) -> tuple[ExecutionPlan, int]:
        teacher = self.teacher.parameters if self.teacher else 0
        costs = replace(costs, resident_bytes=resident_bytes(costs, sizes, loss, teacher, self.hardware))
        plan = next(
            candidate_plans(costs, Workload((), rollouts=sizes), self.hardware, self.compute.micro_batch)
        )
        return plan, plan.memory(costs, self.hardware)

    def _setup_seconds(self, costs: CostModel, training_shapes: int) -> float:
        return start_seconds(costs, self.hardware) + compile_seconds(self.hardware, training_shapes + 1)

    def _evaluation_seconds(
        self, sets: Sequence[DataEstimate], sizes: RolloutSizes, plan: ExecutionPlan
    ) -> float:
        return sum(
            self._rollout_seconds(each, each.size, self.rollouts.samples_for(each.size), sizes, plan)
            for each in sets
        )

    def _rollout_seconds(
        self, data: DataEstimate, prompts: int, size: int, sizes: RolloutSizes, plan: ExecutionPlan
    ) -> float:
        """Return the time to sample `size` answers to some prompts, and for a local teacher to score them."""
        costs, hardware = CostModel(self.model, self.compute.precision), self.hardware
        sampling = plan_sampling(costs, hardware, sizes.prompts, sizes.group_size, sizes.longest)
        turns, prompt = self.rollouts.max_turns, data.examples.prompt_lengths.mean()
        answer = _USED_SHARE * min(sizes.budget / turns, self.rollouts.max_tokens)
        seconds = turns * sampling.seconds(costs, hardware, prompts, size, prompt, answer)
        if self.teacher:
            seconds += self._pass_seconds(replace(costs, model=self.teacher), data, prompts, size, plan)
        return seconds

    def _pass_seconds(
        self, costs: CostModel, data: DataEstimate, prompts: int, size: int, plan: ExecutionPlan
    ) -> float:
        shape, answer = plan.scoring, _USED_SHARE * self.rollouts.budget
        prompt = data.examples.prompt_lengths.mean()
        in_a_row = (shape.length - prompt) // answer if shape.shared else shape.length // (prompt + answer)
        micro_batches = math.ceil(prompts * size / max(1, in_a_row) / shape.rows)
        flops = costs.flops(shape.length + shape.toll, shape.scored, shape.length**2 / 2, plan.recomputes)
        return micro_batches * flops / self._rate

    @property
    def _rate(self) -> float:
        is_half = self.compute.precision == "bfloat16"
        return self.hardware.bfloat16_flops if is_half else self.hardware.float32_flops
