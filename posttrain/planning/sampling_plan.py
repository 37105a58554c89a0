"""The shapes that a sampler works in. Like an execution plan, they change a result by rounding only."""

from dataclasses import dataclass
from typing import NamedTuple

from executor import Hardware
from posttrain.planning.bin_packing import Shape
from posttrain.planning.cost_model import CostModel

_CACHE_SHARE = 0.25  # of a chip's memory, which leaves room for a trainer's state
_CPU_CACHE_BYTES = 2**31  # A host's free memory varies, and a resumed run must choose the same plan.


class _Limits(NamedTuple):
    """Rows and tokens per chip. Below the fewest, a pass takes as long as reading the weights does."""

    fewest_rows: int
    most_rows: int
    fewest_tokens: int
    most_tokens: int


_CPU, _CHIP = _Limits(8, 32, 64, 256), _Limits(64, 256, 1024, 2048)
_SMALLEST_CHUNK = 8


@dataclass(frozen=True)
class SamplingPlan:
    widths: tuple[int, ...]  # answers that are decoded together, which halve as answers end
    prefill_rows: int  # prompts that are read together
    chunk: int  # tokens of each of those prompts in one pass
    prefix_chunk: int  # the same for a prefix of them all, or 0 if it is too short for passes of its own
    length: int  # the most tokens in a prompt and its answer

    @property
    def rows(self) -> int:
        return self.widths[0]

    def cache_bytes(self, costs: CostModel, hardware: Hardware) -> int:
        """Return the bytes per chip of the answers' cache, with the next prompts' or with a narrower copy."""
        others = max([self.prefill_rows + hardware.chips, *self.widths[1:]])
        return (self.rows + others) // hardware.chips * costs.cache_bytes(self.length)

    def bytes(self, costs: CostModel, hardware: Hardware) -> int:
        """Return the peak bytes per chip that sampling adds to the weights."""
        rows, tokens = self.rows // hardware.chips, self.prefill_rows // hardware.chips * self.chunk
        one_pass = costs.micro_batch_bytes(hardware, Shape(1, max(rows, tokens), 2 * rows, False))
        return self.cache_bytes(costs, hardware) + one_pass

    def seconds(
        self,
        costs: CostModel,
        hardware: Hardware,
        prompts: int,
        group_size: int,
        prompt: float,
        answer: float,
    ) -> float:
        """Return the time of one call, whose prompts and answers have these mean lengths."""
        rate = hardware.bfloat16_flops if costs.precision == "bfloat16" else hardware.float32_flops
        # With fewer rows than these, a step takes as long as reading the weights does.
        rows = max(self.rows / hardware.chips, 10 if hardware.device == "cpu" else 200)
        steps = answer * -(-prompts * group_size // self.rows)
        prefill = prompts * costs.flops(prompt, 0, prompt**2 / 2) / hardware.chips
        return (prefill + steps * costs.flops(rows, rows, rows * (prompt + answer / 2))) / rate


def plan_sampling(
    costs: CostModel,
    hardware: Hardware,
    prompts: int,
    group_size: int,
    length: int,
    oom_retries: int = 0,
    prefix: int = 0,
    longest: int = 0,
) -> SamplingPlan:
    """Plan for calls of about this many prompts, with `group_size` answers to each.

    The prompts share `prefix` tokens, and the `longest` has this many. Each shape costs a compilation, so
    these count only by their powers of two. The default has the largest cache.
    """
    on_cpu, chips = hardware.device == "cpu", hardware.chips
    limits, budget = (_CPU, _CPU_CACHE_BYTES) if on_cpu else (_CHIP, int(_CACHE_SHARE * hardware.memory))
    fitting, per_chip = (budget >> oom_retries) // costs.cache_bytes(length), -(-prompts // chips)
    most_prefilled = max(1, min(per_chip, limits.most_rows >> oom_retries, fitting // 8))
    rows = min(
        limits.most_rows >> oom_retries, fitting - most_prefilled - 1, -(-prompts * group_size // chips)
    )
    widths = [max(1, rows)]
    while widths[-1] // 2 >= limits.fewest_rows and rows + rows // 2 <= fitting:
        widths.append(widths[-1] // 2)

    prefix_chunk = _power_of_two(prefix, limits.fewest_tokens // 2, limits.most_tokens)
    if (per_chip - 1) * prefix < limits.fewest_tokens:
        prefix = prefix_chunk = 0
    # Long prompts are read four at a time, as each is padded to the longest beside it.
    chunk = _power_of_two(longest - prefix, _SMALLEST_CHUNK, limits.most_tokens // min(4, most_prefilled))
    prefill_rows = min(most_prefilled, limits.most_tokens // chunk)
    chunk = min(length, max(chunk, limits.fewest_tokens // prefill_rows))
    return SamplingPlan(
        tuple(chips * width for width in widths),
        chips * prefill_rows,
        chunk,
        min(length, prefix_chunk),
        length,
    )


def _power_of_two(number: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << max(0, number - 1).bit_length()))
