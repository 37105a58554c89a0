"""What a step needs from the machine that runs it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from executor.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?=\D)([KMGT]?)(i?)B?", re.IGNORECASE)
# Google's and Amazon's zones, such as us-east5-a and eu-west-1b.
_ZONE = re.compile(r"([a-z]+(?:-gov)?-(?:central|(?:north|south)(?:east|west)?|east|west)-?\d+)-?[a-z]")
_ACCELERATOR = re.compile(r"[A-Za-z][\w.-]*(:[1-9]\d*)?")


@dataclass(frozen=True)
class Resources:
    """A step's request for hardware. It is never hashed.

    `memory` and `disk` are sizes such as "16GB". `accelerator` is a TPU slice ("v5p-8"), GPUs
    ("H100:4"), "any" for whatever devices the machine has, or a list of alternatives.
    """

    cpus: float = 1
    memory: int | str | None = None
    disk: int | str | None = None
    accelerator: str | Sequence[str] | None = None
    hosts: int = 1
    regions: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.accelerator, str | None):
            object.__setattr__(self, "accelerator", tuple(self.accelerator))
        object.__setattr__(self, "regions", _one_or_many(self.regions))
        if not self.cpus >= 0 or self.hosts < 1:
            raise UsageError(f"{self} is invalid: cpus must be 0 or more, and hosts 1 or more.")
        for accelerator in self.accelerators:
            if not _ACCELERATOR.fullmatch(accelerator):
                raise UsageError(f"{accelerator!r} is not an accelerator: write it like 'v5p-8' or 'H100:4'.")
        for region in self.regions:
            check_region(region)
        to_bytes(self.memory)
        to_bytes(self.disk)

    @property
    def accelerators(self) -> tuple[str, ...]:
        return _one_or_many(self.accelerator)


def check_region(name: str) -> None:
    if zone := _ZONE.fullmatch(name):
        raise UsageError(f"{name} is a zone. Name its region, {zone[1]}.")


def to_bytes(size: int | str | None) -> int:
    if size is None:
        return 0
    # A small bare number probably means GB or MB, so it is refused as ambiguous.
    if isinstance(size, int | float) and (size >= 2**20 or size == 0):
        return int(size)
    if match := _SIZE.fullmatch(str(size).strip()):
        number, prefix, binary = match.groups()
        return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix.upper() or " "))
    raise UsageError(f"{size!r} is not a size: give a unit, as in '16GB' or '512MiB'.")


def _one_or_many(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
