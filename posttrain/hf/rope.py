"""Rotary position embeddings, and the ways in which models stretch them to a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from executor import CannotRun
from posttrain.hf.refusals import unsupported

_DEFAULTS = {"rope_theta": 10_000.0, "partial_rotary_factor": 1.0}


@dataclass(frozen=True)
class Rope:
    """Rotates a head's first 2n dimensions, pairing i with n + i. The rest are left as they are."""

    frequencies: tuple[float, ...]  # n of them, in radians for each position
    scale: float = 1.0  # of the rotated dimensions
    # LongRoPE: in a sequence of more than `short_length` tokens, all turn at these frequencies instead.
    long_frequencies: tuple[float, ...] | None = None
    short_length: int | None = None


def read_rope(config: dict, head_size: int, layer_type: str = "full_attention") -> Rope:
    settings = rope_settings(config, layer_type)
    if (kind := settings["rope_type"]) not in _SCALINGS:
        raise unsupported(f"The rotary scaling {kind!r} is not supported, only {', '.join(_SCALINGS)}.")
    size = int(head_size * settings["partial_rotary_factor"])
    return _SCALINGS[kind]([settings["rope_theta"] ** (-n / size) for n in range(0, size, 2)], settings)


def rope_settings(config: dict, layer_type: str = "full_attention") -> dict:
    """Gather the settings that transformers 4 spreads over the config, and 5 keeps in `rope_parameters`."""
    given, context = _given_settings(config, layer_type), config.get("max_position_embeddings")
    settings = {
        "rope_type": "default",
        **{name: config.get(name) or default for name, default in _DEFAULTS.items()},
        "original_max_position_embeddings": context,
    } | {name: value for name, value in given.items() if value is not None}
    if original := config.get("original_max_position_embeddings"):
        settings["original_max_position_embeddings"] = original
    if context:
        settings.setdefault("factor", context / settings["original_max_position_embeddings"])
    return settings


def _given_settings(config: dict, layer_type: str) -> dict:
    """Combine `rope_parameters` with `rope_scaling`, which model cards tell their readers to add."""
    parameters, scaling = (config.get(name) or {} for name in ("rope_parameters", "rope_scaling"))
    if layer_type in parameters:
        return _typed(parameters[layer_type] or {}) | _typed(scaling)
    for name, default in _DEFAULTS.items():
        if scaling and parameters.get(name) not in (None, scaling.get(name) or config.get(name) or default):
            raise CannotRun(
                "The model's config.json has both rope_scaling and rope_parameters, so transformers would "
                f"lose the {name} of the second. Move the settings of rope_scaling into rope_parameters."
            )
    return _typed(scaling or parameters)


def _typed(settings: dict) -> dict:
    """Give `type` its newer name."""
    kind = settings.get("rope_type") or settings.get("type")
    return settings | {"rope_type": kind} if kind else settings


def _linear(frequencies: list[float], settings: dict) -> Rope:
    return Rope(tuple(each / settings["factor"] for each in frequencies))


def _llama3(frequencies: list[float], settings: dict) -> Rope:
    """Slow the dimensions that turn few times in the original context."""
    few, many = settings["low_freq_factor"], settings["high_freq_factor"]
    turns = (each * settings["original_max_position_embeddings"] / math.tau for each in frequencies)
    slowed = [float(n < few) if few == many else (many - n) / (many - few) for n in turns]
    return Rope(_blend(frequencies, slowed, settings["factor"]))


def _yarn(frequencies: list[float], settings: dict) -> Rope:
    """YaRN (Peng et al., 2023): as Llama 3, but on a ramp over dimensions, and with sharper attention."""
    count, factor = len(frequencies), settings["factor"]

    def dimension_with(turns: float) -> float:
        ratio = settings["original_max_position_embeddings"] / (turns * math.tau)
        return count * math.log(ratio, settings["rope_theta"])

    def sharpening(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = dimension_with(settings.get("beta_fast", 32)), dimension_with(settings.get("beta_slow", 1))
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    slowed = [(n - first) / (last - first or 0.001) for n in range(count)]
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    scale = sharpening(above) / sharpening(below) if above and below else sharpening()
    return Rope(_blend(frequencies, slowed, factor), settings.get("attention_factor", scale))


def _longrope(frequencies: list[float], settings: dict) -> Rope:
    """LongRoPE (Ding et al., 2024): a factor for each dimension, from one list or the other."""
    length = settings["original_max_position_embeddings"]
    short, long = (
        tuple(each / factor for each, factor in zip(frequencies, settings[name], strict=True))
        for name in ("short_factor", "long_factor")
    )
    scale = math.sqrt(1 + math.log(max(settings["factor"], 1), length))
    return Rope(short, settings.get("attention_factor", scale), long, length)


def _blend(frequencies: list[float], slowed: list[float], factor: float) -> tuple[float, ...]:
    shares = (min(max(share, 0), 1) for share in slowed)
    return tuple(each * (1 - share + share / factor) for each, share in zip(frequencies, shares, strict=True))


_SCALINGS: dict[str, Callable[[list[float], dict], Rope]] = {
    "default": lambda frequencies, settings: Rope(tuple(frequencies)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
