"""Calls users' loss and metric functions, and checks what they return."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from executor import UsageError
from posttrain.objectives.preferences import Array, NoReference, Pair


@dataclass(frozen=True)
class Answer:
    """What a metric of an SFT run gets: each answer's summed log-prob and its number of tokens."""

    logprob: Array
    length: Array


def call(function: Callable[[Any], Any], batch: Pair | Answer) -> Any:
    """Call a user's function. It gets JAX arrays in evaluation too, as it does in training."""
    return function(_map_fields(_jax_array, batch))


def check_loss(function: Callable[[Pair], Array], pair: Pair) -> None:
    """Refuse a loss that is not one value for each pair alone. Its gradient would depend on the packing."""
    together = np.asarray(call(function, pair))
    if together.shape != pair.chosen.shape:
        raise UsageError(
            f"The loss {_name(function)} must return one value for each pair, but for {len(pair.chosen)} "
            f"pairs it returned the shape {together.shape}. Leave out the mean or sum: Stepwell averages."
        )
    alone = np.asarray(call(function, _map_fields(lambda values: values[-1:], pair)))
    if not np.allclose(alone, together[-1:], rtol=1e-4, atol=1e-6, equal_nan=True):
        raise UsageError(
            f"The loss {_name(function)} gives a pair a value that depends on the other pairs. A batch is "
            "trained in parts, so compute each value from its own pair only."
        )


def metrics(functions: Sequence[Callable], batch: Pair | Answer, known: dict[str, float]) -> dict[str, float]:
    """Add the means of the functions' values to `known`. A function returns values, or a dict of them."""
    return known | {name: float(values.mean()) for name, values in _values(functions, batch, known).items()}


def per_example(functions: Sequence[Callable], batch: Pair | Answer, size: int) -> dict[str, np.ndarray]:
    """Return the values of those metrics that give one for each example."""
    found = _values(functions, batch, ())
    return {name: values for name, values in found.items() if values.shape == (size,) and name != "weight"}


def _values(
    functions: Sequence[Callable], batch: Pair | Answer, taken: Container[str]
) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for function in functions:
        values = call(function, batch)
        for name, value in values.items() if isinstance(values, Mapping) else [(_name(function), values)]:
            if name in found or name in taken or name == "<lambda>":
                raise UsageError(f"A metric cannot be called {name!r}. Return a dict with another name.")
            if value is None:
                raise UsageError(f"The metric {name!r} is None. Return a number, or one for each example.")
            found[name] = np.asarray(value, float)
    return found


def _jax_array(values: Array) -> Array:
    import jax.numpy as jnp

    return jnp.asarray(values, jnp.float32)


def _map_fields[T: Pair | Answer](change: Callable[[Array], Array], batch: T) -> T:
    arrays = {name: values for name, values in vars(batch).items() if not isinstance(values, NoReference)}
    return replace(batch, **{name: change(values) for name, values in arrays.items()})


def _name(function: Callable) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)
