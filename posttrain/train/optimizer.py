"""Applies a gradient: clipping, then Adam or the user's optax optimizer, and decoupled weight decay.

Hyperparameters reach the compiled function as data, so a sweep recompiles nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from executor import UsageError
from posttrain.nn import devices, models
from posttrain.nn.lora import RANK
from posttrain.nn.models import PyTree
from posttrain.settings import Training

type Factory = Callable[[Any], optax.GradientTransformation]  # from the learning rate


class TrainState(NamedTuple):
    """The trained weights and the optimizer's state. The field names are keys in checkpoints."""

    trained: PyTree
    optimizer: PyTree


class Optimizer:
    def __init__(self, training: Training) -> None:
        self._training = training
        # A partial is hashable, as a compiled function's static argument must be, whatever it wraps.
        self._factory = functools.partial(training.optimizer) if training.optimizer else None

    def init(self, trained: PyTree) -> TrainState:
        """Start the optimizer. `trained` is donated."""
        return _init(trained, self._factory)

    def apply(self, state: TrainState, grads: PyTree, lr: float) -> tuple[TrainState, float]:
        """Take one step. Also returns the gradient's norm before clipping. `state` is donated."""
        state, norm = _apply((grads, self._settings(lr)), state, self._factory)
        return state, float(norm)

    def lower(self, state: TrainState) -> devices.Lowered:
        return _apply.lower((state.trained, self._settings(0)), state, self._factory)  # type: ignore[attr-defined]

    def _settings(self, lr: float) -> dict:
        training = self._training
        return devices.scalars(
            lr=lr,
            max_grad_norm=training.max_grad_norm or math.inf,
            weight_decay=training.weight_decay,
            b1=training.adam_beta1,
            b2=training.adam_beta2,
            eps=training.adam_epsilon,
        )


@eqx.filter_jit(donate="all")
def _init(trained: PyTree, factory: Factory | None) -> TrainState:
    if factory is None:
        return _sharded(TrainState(trained, optax.scale_by_adam().init(trained)))
    if not isinstance(optimizer := factory(jnp.ones(())), optax.GradientTransformation):
        raise UsageError(f"`optimizer` must return an optax optimizer, not a {type(optimizer).__name__}.")
    return _sharded(TrainState(trained, optimizer.init(models.to_hf_tensors(trained))))


@eqx.filter_jit(donate="all-except-first")
def _apply(
    fixed: tuple[PyTree, dict], state: TrainState, factory: Factory | None
) -> tuple[TrainState, jax.Array]:
    grads, settings = fixed
    norm, lr = optax.tree.norm(grads), settings["lr"]
    grads = optax.tree.scale(jnp.minimum(1, settings["max_grad_norm"] / jnp.maximum(norm, 1e-30)), grads)
    if factory is None:
        adam = optax.scale_by_adam(settings["b1"], settings["b2"], settings["eps"])
        directions, optimizer = adam.update(grads, state.optimizer)
        changes = optax.tree.scale(-lr, directions)
    else:
        # Muon, Adafactor and LAMB treat each matrix as a whole, so they must not see a stack of layers.
        gradients, weights = map(models.to_hf_tensors, (grads, state.trained))
        tensors, optimizer = factory(lr).update(gradients, state.optimizer, weights)
        changes = models.from_hf_tensors(tensors, like=grads)

    def updated(weight: hax.NamedArray, change: hax.NamedArray) -> hax.NamedArray:
        # Only matrices decay. An attention bias has several axes too, but no input axis.
        axes = {axis.name for axis in weight.axes} - {"layer"}
        is_matrix = len(axes) > 1 and not axes.isdisjoint({"embed", RANK})
        decay = lr * settings["weight_decay"] if is_matrix else 0
        return hax.named(weight.array + (change.array - decay * weight.array), weight.axes)

    trained = jax.tree.map(updated, state.trained, changes, is_leaf=hax.is_named_array)
    return _sharded(TrainState(trained, optimizer)), devices.replicated(norm)


def _sharded(state: TrainState) -> TrainState:
    """Fix the sharding of every array, so that a resumed run compiles the same programs."""

    def shard(array: Any) -> Any:
        if hax.is_named_array(array):
            return hax.shard(array, devices.FSDP_AXES)
        splits = array.ndim and array.shape[0] % devices.mesh().size == 0
        return jax.lax.with_sharding_constraint(array, PartitionSpec("data") if splits else PartitionSpec())

    return jax.tree.map(shard, state, is_leaf=hax.is_named_array)
