"""A step's estimate of its own runtime and memory. Estimates are never hashed.

An estimate is a function whose parameters are filled by name: `hardware`, and any of the step's own.
`executor.cost` calibrates its answers against earlier runs, and turns them into dollars.
"""

import functools
import inspect
import math
import numbers
import types
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from executor.declare.resources import to_bytes
from executor.errors import UsageError
from executor.store.digests import digest
from stepwell_common.text import suggest

_HARDWARE = "hardware"


@dataclass(frozen=True)
class Hardware:
    """Hardware that a step might run on. A CPU host counts as one chip, with all of its memory."""

    kind: str  # "v5p-8", "H100" or "cpu".
    device: Literal["cpu", "gpu", "tpu"]
    chips: int  # On all hosts together.
    hosts: int
    memory: int  # Bytes per chip.
    bfloat16_flops: float  # Sustained training FLOP/s per chip, well below the peak.
    float32_flops: float
    cores: float = 1  # CPU cores per host.


@dataclass(frozen=True)
class Estimate:
    """The time and memory of a whole step, from scratch. Sizes are bytes, or text such as "16GB".

    Setup is the overhead before the first unit of `ctx.progress`: imports, loading and compiling. A worker
    that has run the function before pays `warm_setup_seconds`, which defaults to the same.
    """

    seconds: float
    setup_seconds: float = 0
    warm_setup_seconds: float | None = None
    memory: int | str = 0  # Peak memory per chip.
    output_bytes: int | str = 0
    rough: bool = False
    disk: int | str = 0  # What one host needs on its own disk, inputs included, if the store is a bucket.

    def __post_init__(self) -> None:
        if self.warm_setup_seconds is None:
            object.__setattr__(self, "warm_setup_seconds", self.setup_seconds)
        for name in ("seconds", "setup_seconds", "warm_setup_seconds", "memory", "output_bytes", "disk"):
            value, is_size = getattr(self, name), not name.endswith("seconds")
            value = to_bytes(value) if is_size and isinstance(value, str) else value
            if not _is_number(value) or not 0 <= value < math.inf:
                raise UsageError(f"An estimate's {name} must be a number, 0 or more, not {value!r}.")
            object.__setattr__(self, name, math.ceil(value) if is_size else float(value))
        object.__setattr__(self, "rough", bool(self.rough))


type EstimateFunction = Callable[..., Estimate | float]


class Estimator:
    """An estimate function, checked against the parameters of its step."""

    def __init__(self, function: EstimateFunction, step: str, parameters: Collection[str]) -> None:
        if not callable(function):
            raise UsageError(
                f"{step}'s estimate must be a function, as in estimate=lambda: Estimate(seconds=60), "
                f"not {function!r}."
            )
        self.function = function
        self.names: list[str] = []  # The step's arguments that it takes.
        self.takes_hardware = False
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.names += [each for each in parameters if each not in self.names]
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise UsageError(
                    f"{step}'s estimate is given its arguments by name, so it cannot take {parameter}."
                )
            elif name in parameters:
                self.names.append(name)
            elif name == _HARDWARE:
                self.takes_hardware = True
            elif parameter.default is parameter.empty:
                raise UsageError(
                    f"{step}'s estimate takes {name!r}, which is neither `hardware` nor an argument of the "
                    f"step. {suggest(name, [_HARDWARE, *parameters])}"
                )

    @functools.cached_property
    def id(self) -> str:
        """A digest of the function's code, so that an edit discards its earlier calibration."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return digest(code and _bytecode_summary(code))[:16]

    def __call__(self, hardware: Hardware | None, arguments: Mapping[str, Any]) -> Estimate:
        given = {name: arguments[name] for name in self.names}
        answer = self.function(**given, **({_HARDWARE: hardware} if self.takes_hardware else {}))
        if isinstance(answer, Estimate):
            return answer
        if not _is_number(answer):
            raise UsageError(f"It must return an Estimate(...) or a number of seconds, not {answer!r}.")
        return Estimate(answer)


def _bytecode_summary(code: types.CodeType) -> list[Any]:
    inner = [_bytecode_summary(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    constants = list(map(str, filter(_is_number, code.co_consts)))
    return [code.co_code.hex(), list(code.co_names), constants, inner]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
