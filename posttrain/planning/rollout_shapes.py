"""Row shapes for answers that are yet to be sampled, and the assignment of sampled answers to rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from executor import Hardware
from posttrain.data.token_cache import Example, TokenDataset
from posttrain.planning.bin_packing import Shape, ShapeLimits, common_prefix
from posttrain.planning.cost_model import CostModel
from posttrain.planning.sampling_plan import plan_sampling
from posttrain.settings import PolicyLoss, Rollouts

_CPU_SHAPES, _CHIP_SHAPES = 3, 2  # A CPU compiles quickly.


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
        """Return a shape that holds any answer, and shorter ones for steps with short or few answers."""

        def shape(length: int) -> Shape:
            length = math.ceil(length / limits.multiple) * limits.multiple
            prompts = 1 if limits.shared else max(1, length // self.longest)
            # Where answers branch, one position predicts several tokens.
            scored = length - prompts * self.shortest_prompt + (self.group_size if limits.shared else 1)
            return Shape(limits.rows, length, math.ceil(scored / 16) * 16, limits.shared, limits.toll)

        shapes = [shape(max(limits.max_length, self.longest))]
        while len(shapes) < (_CPU_SHAPES if limits.toll == Shape.toll else _CHIP_SHAPES):
            half = shape((self.shortest_prompt + shapes[-1].length) // 2)
            if shapes[-1].length - half.length < limits.toll:
                break
            shapes.append(half)
        return tuple(shapes)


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


def merge_tokens(examples: Sequence[Example]) -> tuple[list[Example], np.ndarray]:
    """Score a token once for all the answers that are equal up to and with it, as most of a group's are.

    Returns the examples that are left, and for each scored token of the given ones, its number among theirs.
    """
    sequences = [np.concatenate([example.prompt, *example.answers]) for example in examples]
    left, numbers, count = [], {}, 0
    previous = path = np.empty(0, int)  # the last sequence, and the number of each of its tokens or -1
    for index in sorted(range(len(examples)), key=lambda index: sequences[index].tolist()):
        example, tokens = examples[index], sequences[index]
        same = common_prefix(previous, tokens)
        previous, path = tokens, np.concatenate([path[:same], np.full(len(tokens) - same, -1)])
        answer, is_new = path[len(example.prompt) :], np.zeros(len(example.answers[0]), bool)
        is_new[example.is_scored] = answer[example.is_scored] < 0
        answer[is_new], count = count + np.arange(is_new.sum()), count + int(is_new.sum())
        numbers[index] = answer[example.is_scored]
        if is_new.any():
            left.append(replace(example, is_scored=is_new))
    return left, np.concatenate([np.empty(0, int), *(numbers[index] for index in range(len(examples)))])


class FilledRow(NamedTuple):
    examples: list[int]
    tokens: int
    scored: int


def assign_answers(
    examples: Sequence[Example], shapes: Sequence[Shape], lanes: int
) -> list[tuple[Shape, Sequence[FilledRow]]]:
    """Return the micro-batches that finish soonest: long rows repeat fewer prompts, and short ones spread."""

    def filled_to(limit: Shape) -> list[tuple[Shape, Sequence[FilledRow]]]:
        rows = sorted(_fill_rows(examples, limit), key=lambda row: -row.tokens)
        return [(cheapest(each), each) for each in batched(rows, limit.rows)]

    def cheapest(rows: Sequence[FilledRow]) -> Shape:
        holding = (s for s in shapes if all(r.tokens <= s.length and r.scored <= s.scored for r in rows))
        return min(holding, key=lambda shape: shape.cost)

    def duration(micro_batches: list[tuple[Shape, Sequence[FilledRow]]]) -> float:
        loads = np.zeros(lanes)
        for shape, _ in micro_batches:
            loads[loads.argmin()] += shape.cost
        return loads.max() + loads.mean()  # An idle lane's core helps the others, in part.

    return min(map(filled_to, shapes), key=duration)


def _fill_rows(examples: Sequence[Example], shape: Shape) -> list[FilledRow]:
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
