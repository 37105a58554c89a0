"""Row shapes for answers that are yet to be sampled, and the assignment of sampled answers to rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from executor import Hardware
from posttrain.data.token_cache import Example, TokenDataset
from posttrain.planning.bin_packing import Shape, ShapeLimits, common_prefix
from posttrain.planning.cost_model import CostModel
from posttrain.planning.sampling_plan import plan_sampling
from posttrain.settings import PolicyLoss, Rollouts

_OVERLAP = 1.2  # Answers that begin alike share those positions, but each is scored there.


@dataclass(frozen=True)
class RolloutSizes:
    """The most that one step's rollouts can hold."""

    prompts: int
    group_size: int
    shortest_prompt: int
    longest_prompt: int
    budget: int  # tokens after the prompt

    @staticmethod
    def of(sets: Sequence[TokenDataset], prompts: int, rollouts: Rollouts) -> "RolloutSizes":
        shortest = min(int(each.prompt_lengths.min()) for each in sets)
        longest = max(int(each.prompt_lengths.max()) for each in sets)
        return RolloutSizes(prompts, rollouts.group_size, shortest, longest, rollouts.budget)

    @property
    def longest(self) -> int:
        return self.longest_prompt + self.budget

    def row_length(self, usual: int, parallel: int) -> int:
        """Choose a length that spreads a prompt's cost over several answers, yet gives each lane work."""
        group = self.longest_prompt + self.group_size * self.budget
        return min(max(usual, min(group, 5 * self.longest_prompt)), self.prompts * group // (2 * parallel))

    def shapes(self, limits: ShapeLimits) -> tuple[Shape, ...]:
        """Return a shape that holds any answer. On a CPU, which compiles quickly, also one for the rest."""

        def shape(length: int) -> Shape:
            length = math.ceil(length / limits.multiple) * limits.multiple
            prompts = 1 if limits.shared else max(1, length // self.longest)
            scored = (length + 1 - prompts * self.shortest_prompt) * (_OVERLAP if limits.shared else 1)
            return Shape(limits.rows, length, math.ceil(scored / 16) * 16, limits.shared, limits.toll)

        largest = shape(max(limits.max_length, self.longest))
        half = shape(self.longest_prompt + (largest.length - self.longest_prompt) // 2)
        return (largest, half) if limits.toll == Shape.toll and half.length < largest.length else (largest,)


def resident_bytes(
    costs: CostModel, sizes: RolloutSizes, loss: PolicyLoss, teacher_params: int, hardware: Hardware | None
) -> int:
    """Return the bytes, on all chips together, of the sampler's cache, the reference and the teacher."""
    reference = (
        costs.model.parameters if loss.beta and not costs.adapter else 0
    )  # LoRA's is the frozen model.
    weights = (reference + teacher_params) * costs.dtype_bytes
    if hardware is None:
        return weights
    plan = plan_sampling(costs, hardware, sizes.prompts, sizes.group_size, sizes.longest)
    return weights + hardware.chips * plan.cache_bytes(costs, hardware)


class FilledRow(NamedTuple):
    examples: list[int]
    tokens: int
    scored: int


def fill_rows(examples: Sequence[Example], shape: Shape) -> list[FilledRow]:
    """Fill rows in the order of the examples' tokens, in which each shares most with the one before."""
    inputs = [np.concatenate([example.prompt, example.answers[0][:-1]]) for example in examples]
    rows: list[FilledRow] = []
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tolist()):
        size, scored = len(inputs[index]), examples[index].scored
        if rows:
            last = rows[-1]
            shared = common_prefix(inputs[last.examples[-1]], inputs[index]) if shape.shared else 0
            longer = FilledRow([*last.examples, index], last.tokens + size - shared, last.scored + scored)
            if longer.tokens <= shape.length and longer.scored <= shape.scored:
                rows[-1] = longer
                continue
        rows.append(FilledRow([index], size, scored))
    return rows
