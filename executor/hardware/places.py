"""Where a step runs: a region, and the hardware that it asks for there."""

from dataclasses import dataclass, field

from executor.hardware.accelerators import Demand

LOCAL = "local"


@dataclass(frozen=True)
class Place:
    region: str = LOCAL
    demand: Demand | None = None
    concurrency: int = field(default=1, compare=False)  # How many such tasks fit at once.
    host_memory: int = 0  # Of the region's largest host, if known.
    # The GPUs that it may see, as CUDA_VISIBLE_DEVICES names them. With none, it sees no TPU either.
    gpus: tuple[str, ...] | None = field(default=None, compare=False)  # None leaves every device visible.
