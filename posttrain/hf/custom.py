"""Keeps a user's description of a model in its config.json, so that no later step needs the user's code."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from executor import UsageError
from posttrain.hf.architecture import Architecture
from posttrain.hf.layers import Attention, DeltaNet, Experts, Layer, Mlp
from posttrain.hf.rope import Rope

KEY = "stepwell_architecture"
_TYPES = {kind.__name__: kind for kind in (Architecture, Layer, Attention, DeltaNet, Mlp, Experts, Rope)}


def to_json(architecture: Architecture) -> dict:
    """Encode an architecture, with each distinct layer written once."""
    distinct = list(dict.fromkeys(architecture.layers))
    order = [distinct.index(layer) for layer in architecture.layers]
    return _encode(architecture) | {"layers": _encode(distinct), "order": order}


def from_json(saved: dict) -> Architecture:
    layers = [saved["layers"][number] for number in saved["order"]]
    return _decode({name: value for name, value in saved.items() if name != "order"} | {"layers": layers})


def check_weights(architecture: Architecture, folder: Path) -> None:
    """Refuse a description that does not match the weights. One that left some out would seem to work."""
    from posttrain.hf.tensor_names import standard_name, standardized  # NumPy, which a quote need not load
    from posttrain.hf.weights import open_weights

    described = {standard_name(name): shape for name, shape in architecture.weights().items()}
    with open_weights(folder) as weights:
        stored = standardized(weights).shapes
    layers = standard_name(architecture.hf_name("model.layers.0.")).removesuffix("0.")
    in_layers = {name for name in stored if name.startswith(layers) and not name.endswith("inv_freq")}
    for name in sorted(described.keys() | in_layers | {"lm_head.bias"}):
        if described.get(name) != stored.get(name):
            raise UsageError(
                f"The description does not match the model: {name} is {described.get(name, 'missing')} in "
                f"the description, and {stored.get(name, 'missing')} in the weights."
            )


def _encode(value: Any) -> Any:
    if is_dataclass(value):
        return {"type": type(value).__name__} | {
            f.name: _encode(getattr(value, f.name)) for f in fields(value)
        }
    return list(map(_encode, value)) if isinstance(value, list | tuple) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return _TYPES[value["type"]](
            **{name: _decode(each) for name, each in value.items() if name != "type"}
        )
    return tuple(map(_decode, value)) if isinstance(value, list) else value
