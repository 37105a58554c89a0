"""The shapes that a sampler works in. Like an execution plan, they change a result by rounding only."""

from dataclasses import dataclass

from executor import Hardware
from posttrain.planning.bin_packing import Shape
from posttrain.planning.cost_model import CostModel

_CACHE_SHARE = 0.25  # of a chip's memory, which leaves room for a trainer's state
_CPU_CACHE_BYTES = 2**31  # A host's free memory varies, and a resumed run must choose the same plan.


@dataclass(frozen=True)
class SamplingPlan:
    rows: int  # answers that are decoded together
    prefill_rows: int  # prompts that are read together
    chunk: int  # tokens of each of those prompts in one pass
    length: int  # the most tokens in a prompt and its answer

    def cache_bytes(self, costs: CostModel, hardware: Hardware) -> int:
        """Return the bytes per chip of the answers' cache, the next prompts', and their common prefix's."""
        return (self.rows + 2 * self.prefill_rows) // hardware.chips * costs.cache_bytes(self.length)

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
    costs: CostModel, hardware: Hardware, prompts: int, group_size: int, length: int, oom_retries: int = 0
) -> SamplingPlan:
    """Plan for calls of about this many prompts, with `group_size` answers to each."""
    on_cpu, chips = hardware.device == "cpu", hardware.chips
    budget = _CPU_CACHE_BYTES if on_cpu else int(_CACHE_SHARE * hardware.memory)
    fitting = (budget >> oom_retries) // costs.cache_bytes(length)
    prefill_rows = max(1, min(4, -(-prompts // chips), fitting // 8))
    most = min((32 if on_cpu else 256) >> oom_retries, fitting - 2 * prefill_rows)
    rows = max(1, min(most, -(-prompts * group_size // chips)))
    # A pass must have enough tokens to be worth reading the weights for; beyond that, it only adds padding.
    tokens = 64 if on_cpu and length < 256 else 256 if on_cpu else 2048
    return SamplingPlan(rows * chips, prefill_rows * chips, min(length, tokens // prefill_rows), length)
