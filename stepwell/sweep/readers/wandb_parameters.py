"""Reads the `parameters` of a W&B sweep file, as W&B's `sweeps` library does."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from statistics import NormalDist
from typing import Any

from executor.api.config import untyped
from stepwell.sweep.readers import distributions
from stepwell.sweep.readers.distributions import Quantile
from stepwell.sweep.spec import Range, check_size
from stepwell_common.raw_yaml import BOOLEANS, Quoted
from stepwell_common.yaml_file import Entry, required

_BOUNDS, _MOMENTS = ("min", "max"), ("mu", "sigma")
# The keys that each distribution reads. All but the first three also come with q_ in front, and a q.
_DISTRIBUTIONS = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    "normal": _MOMENTS,
    "log_normal": _MOMENTS,
    "beta": ("a", "b"),
}
_NAMES = [*_DISTRIBUTIONS, *(f"q_{name}" for name in list(_DISTRIBUTIONS)[3:]), "categorical_w_probabilities"]
_KEYS = {"distribution", "q", "parameters", "desc", "description"}.union(*_DISTRIBUTIONS.values())


def wandb_value(raw: Any) -> Any:
    """Type a value as W&B does, which reads YAML 1.1 and makes 3e6 an integer."""
    if isinstance(raw, dict):
        return {str(key): wandb_value(raw[key]) for key in sorted(raw)}
    if isinstance(raw, list):
        return list(map(wandb_value, raw))
    if not isinstance(raw, str) or isinstance(raw, Quoted) or raw == "None":
        return raw if raw is None else str(raw)
    value = untyped(raw.replace("_", "") if re.fullmatch(r"[1-9]\d*(_\d+)+", raw) else raw)
    if isinstance(value, float) and "e" in raw.lower() and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return BOOLEANS.get(raw.lower(), value)


def flatten_parameters(
    parameters: Entry, parents: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Entry]]:
    for name, entry in parameters.fields().items():
        if not entry.is_mapping:
            key = "values" if isinstance(entry.raw, list) else "value"
            raise entry.error(f"{name} needs `{key}:` in front of what it is set to.")
        if nested := entry.fields(_KEYS).get("parameters"):
            yield from flatten_parameters(nested, (*parents, name))
        else:
            yield (*parents, name), entry


def _fields(parameter: Entry) -> dict[str, Entry]:
    return parameter.fields(_KEYS, keep_null=True)  # `value: null` is a value.


def _distribution(entry: Entry) -> str:
    fields = _fields(entry)
    if "distribution" in fields:
        return fields["distribution"].choice(*_NAMES).removesuffix("_w_probabilities")
    if "value" in fields and "values" in fields:
        raise entry.error(f"{entry.key} has both value and values. Remove one.")
    if "value" in fields or "values" in fields:
        return "constant" if "value" in fields else "categorical"
    if not fields.keys() & _BOUNDS:
        raise entry.error(f"{entry.key} needs a value, values, or a min and a max.")
    integer = all(re.fullmatch(r"[-+]?[\d_]+", str(fields[key].raw)) for key in _BOUNDS if key in fields)
    return "int_uniform" if integer else "uniform"


def search_range(entry: Entry, notes: list[str]) -> Range:
    fields, name = _fields(entry), _distribution(entry)
    shape, quantized = name.removeprefix("q_"), name.startswith("q_")
    read = {"distribution", "desc", "description", *_DISTRIBUTIONS[shape], *["q"] * quantized}
    notes += (
        fields[key].locate(f"{key} means nothing to {name}, and is not honoured.")
        for key in fields
        if key not in read
    )
    if shape == "constant":
        return Range(entry, choices=(required(fields, "value", entry, "1"),))
    if shape == "categorical":
        return _categorical(entry, fields)
    if shape == "int_uniform":
        low, high = distributions.bounds(entry, fields)
        if low % 1 or high % 1:
            raise entry.error(f"the min and max of {entry.key} must be whole numbers for int_uniform.")
        return Range(entry, quantile=distributions.discrete_uniform(low, high, 1))
    if shape in ("log_uniform", "inv_log_uniform"):
        notes += _bounds_like_rates(entry, fields, name)
    step = _number(fields, "q", 1) if quantized else None
    return Range(entry, quantile=distributions.quantize(_continuous(shape, entry, fields), step))


def _bounds_like_rates(entry: Entry, fields: dict[str, Entry], name: str) -> Iterator[str]:
    low, high = distributions.bounds(entry, fields)
    if 0 < low < high <= 1:
        drawn = sorted(math.exp(-each if "inv_" in name else each) for each in (low, high))
        yield entry.locate(
            f"the bounds of {name} are exponents, so {entry.key} lies between {drawn[0]:.6g} and "
            f"{drawn[1]:.6g}. For {low:g} to {high:g}, use {name}_values."
        )


def _categorical(entry: Entry, fields: dict[str, Entry]) -> Range:
    values = tuple(required(fields, "values", entry, "[1, 2]").items())
    if not values:
        raise fields["values"].error(f"the values of {entry.key} are empty. Give some, or remove it.")
    if "probabilities" not in fields:
        return Range(entry, choices=values)
    weights = [item.number() for item in fields["probabilities"].items()]
    if len(weights) != len(values) or min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=0.02):
        raise fields["probabilities"].error("give one probability for each value, with a sum of 1.")
    return Range(entry, quantile=distributions.weighted(values, weights))


def _number(fields: dict[str, Entry], key: str, default: float) -> float:
    return distributions.positive(fields[key]) if key in fields else default


def _continuous(shape: str, entry: Entry, fields: dict[str, Entry]) -> Quantile:
    if shape == "beta":
        return distributions.beta(_number(fields, "a", 1), _number(fields, "b", 1))
    if shape.endswith("normal"):
        mu = fields["mu"].number() if "mu" in fields else 0
        normal = NormalDist(mu, _number(fields, "sigma", 1)).inv_cdf
        return _exp(normal, entry) if shape == "log_normal" else normal
    low, high = distributions.bounds(entry, fields, positive=shape.endswith("_values"))
    if shape.endswith("_values"):  # If log(1/x) is uniform, so is log(x).
        return distributions.log_uniform(low, high)
    if shape == "uniform":
        return distributions.uniform(low, high)
    return _exp(distributions.uniform(*((low, high) if shape == "log_uniform" else (-high, -low))), entry)


def _exp(exponent: Quantile, entry: Entry) -> Quantile:
    if exponent(1 - 1e-9) > 700:
        raise entry.error(f"the numbers of {entry.key} are exponents, and too large. Use log_uniform_values.")
    return distributions.exp(exponent)


def grid_values(space: Range) -> list[Entry]:
    entry, name = space.where, _distribution(space.where)
    if space.choices:
        return list(space.choices)
    if name not in ("int_uniform", "q_uniform"):
        raise entry.error(
            f"a grid cannot draw {entry.key} at random. List plain values, or use method: random."
        )
    low, high = distributions.bounds(entry, _fields(entry))
    step = _number(_fields(entry), "q", 1) if name == "q_uniform" else 1
    # W&B takes `range(min, max + 1)`, but `numpy.arange(min, max, q)`, which stops short of max.
    count = math.ceil((high - low) / step) + (name == "int_uniform")
    if not count:
        raise entry.error(f"a grid stops short of the max of {entry.key}, which leaves nothing. Use `value`.")
    check_size(count, entry)
    integer = low % 1 == step % 1 == 0
    numbers = (distributions.round_portably(_grid_point(low, step, n), integer) for n in range(count))
    return [entry.with_value(repr(number)) for number in numbers]


def _grid_point(low: float, step: float, n: int) -> float:
    """Add in decimal, so that -0.3 + 3 × 0.1 is 0."""
    return float(Decimal(repr(low)) + n * Decimal(repr(step)))
