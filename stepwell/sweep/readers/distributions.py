"""Search distributions as quantile functions, so that a sampler always works in (0, 1)."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence

from executor import require
from stepwell_common.yaml_file import Entry, required

type Quantile = Callable[[float], float]


def bounds(entry: Entry, fields: dict[str, Entry], positive: bool = False) -> tuple[float, float]:
    low, high = (required(fields, key, entry, "1").number() for key in ("min", "max"))
    if low > high:
        raise entry.error(f"the min of {entry.key} is above its max. Swap them.")
    if positive and low <= 0:
        raise entry.error(f"{entry.key} is on a log scale, so its min must be above 0.")
    return low, high


def positive(entry: Entry) -> float:
    if (number := entry.number()) <= 0:
        raise entry.error(f"{entry.key} must be above 0.")
    return number


def uniform(low: float, high: float) -> Quantile:
    return lambda p: low + p * (high - low)


def log_uniform(low: float, high: float) -> Quantile:
    return exp(uniform(math.log(low), math.log(high)))


def beta(a: float, b: float) -> Quantile:
    require("search", "scipy")
    from scipy.special import betaincinv

    return lambda p: float(betaincinv(a, b, p))


def exp(quantile: Quantile) -> Quantile:
    return lambda p: math.exp(quantile(p))


def discrete_uniform(low: float, high: float, step: float) -> Quantile:
    """Draw uniformly from low, low + step, ... up to high."""
    count = math.floor((high - low) / step + 1e-9) + 1
    return lambda p: round_portably(low + step * int(p * count), integer=low % 1 == step % 1 == 0)


def weighted[T](values: Sequence[T], weights: Sequence[float]) -> Callable[[float], T]:
    edges = list(itertools.accumulate(weights))
    return lambda p: values[bisect.bisect(edges, p * edges[-1])]


def quantize(
    quantile: Quantile, step: float | None, low: float = -math.inf, high: float = math.inf
) -> Quantile:
    """Round to a multiple of `step`, if there is one, and clip to the bounds."""

    def value(p: float) -> float:
        number = round(quantile(p) / step) * step if step else round_portably(quantile(p))
        return round_portably(min(max(number, low), high), integer=bool(step and step % 1 == 0))

    return value


def round_portably(number: float, integer: bool = False) -> float:
    """Round to nine digits: the last bits of exp and log vary by machine, and must not reach a hash."""
    return round(number) if integer else float(f"{number:.9g}")
