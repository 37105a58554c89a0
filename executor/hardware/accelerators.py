"""Parses accelerator names such as "v5p-8" and "H100:4" into hosts and chips."""

import re
from dataclasses import dataclass

from executor.declare.resources import Resources, to_bytes
from executor.errors import UsageError

_TPU = re.compile(r"((?:v|tpu)\d[a-z]*)-(\d+)")
_TPU_ALIASES = {"v5e": "v5litepod", "tpu7x": "v7x"}  # Ray's names.
# Most TPU names count cores, two to a chip. These count chips, and put up to eight on one host.
_NAMED_BY_CHIPS = {"v5litepod", "v6e"}
_CHIPS_PER_HOST = 4
CPU = "cpu"


@dataclass(frozen=True)
class Demand:
    """Concrete hardware for a request. `kind` is a TPU slice, a GPU model or "cpu". Amounts are per host."""

    kind: str
    hosts: int
    chips: int
    cpus: float
    memory: int

    @property
    def is_tpu(self) -> bool:
        return is_tpu_slice(self.kind)

    @property
    def units(self) -> float:
        """How many slices, GPUs or CPUs it takes in all."""
        return 1 if self.is_tpu else self.hosts * (self.chips or self.cpus)

    def __str__(self) -> str:
        amount = f"{self.kind}:{self.chips}" if self.chips else f"{self.cpus:g} cpus"
        memory = f" with {self.memory / 1e9:g} GB" if self.memory else ""
        hosts = f" on each of {self.hosts} hosts" if self.hosts > 1 else ""
        return self.kind + memory if self.is_tpu else amount + memory + hosts


def is_tpu_slice(name: str) -> bool:
    return bool(_TPU.fullmatch(name.lower()))


def kind_of(accelerator: str) -> str:
    name = accelerator.partition(":")[0]
    if tpu := _TPU.fullmatch(name.lower()):
        return f"{_TPU_ALIASES.get(tpu[1], tpu[1])}-{tpu[2]}"
    return name.upper()


def chip_of(kind: str) -> str:
    """The canonical chip model: "V5E" for a v5litepod-8, and "A100-80G" for an a100-80gb."""
    if kind.lower() == CPU:
        return CPU
    name = tpu[1] if (tpu := _TPU.fullmatch(kind.lower())) else kind
    return re.sub(r"(?<=\dG)B$", "", name.upper()).replace("V5LITEPOD", "V5E")


def gpus_to_use(resources: Resources, kind: str, total: int) -> int:
    """How many of one machine's GPUs a request gets. The machine stands in for any kind that it is not."""
    named = [each for each in resources.accelerators if each != "any" and not is_tpu_slice(each)]
    same = [each for each in named if chip_of(kind_of(each)) == chip_of(kind)]
    choices = same or ([] if "any" in resources.accelerators else named)
    return min(total, int(demand(resources, choices[0]).units)) if choices else total


def demand(resources: Resources, accelerator: str | None) -> Demand:
    kind, hosts = kind_of(accelerator) if accelerator else CPU, resources.hosts
    chips = int(accelerator.partition(":")[2] or 1) if accelerator else 0
    if tpu := _TPU.fullmatch(kind):
        by_chips = tpu[1] in _NAMED_BY_CHIPS
        sizes = (1, 4, 8, 16, 32, 64, 128, 256) if by_chips else (8, 16, 32, 64)
        if (count := int(tpu[2])) not in sizes and (by_chips or count % 128 or not count):
            more = "" if by_chips else ", and multiples of 128"
            raise UsageError(f"There is no {accelerator}. Its sizes are {', '.join(map(str, sizes))}{more}.")
        total = count if by_chips else count // 2
        chips = total if by_chips and total <= 8 else min(total, _CHIPS_PER_HOST)
        hosts = total // chips
        if resources.hosts not in (1, hosts) or ":" in str(accelerator):
            raise UsageError(f"A {kind} is one slice of {hosts} host(s). Leave out hosts= and any count.")
    return Demand(kind, hosts, chips, resources.cpus, to_bytes(resources.memory))
