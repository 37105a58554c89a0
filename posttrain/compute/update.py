"""One optimizer update: gradients summed over as many passes as the batch fills, then AdamW.

Every setting that a sweep varies reaches the compiled functions as data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from levanter.adaptor.lora import LORA_R

from posttrain.compute.decoder import Dropout
from posttrain.compute.devices import WEIGHTS, by_rows, replicated
from posttrain.compute.logprobs import Forward, answer_logprobs, by_slot
from posttrain.compute.models import Tree
from posttrain.data.cache import Example
from posttrain.objectives import Loss, Terms
from posttrain.packing import Rows, Shape, pack

_ADAM = optax.scale_by_adam(b1=0.9, b2=0.999, eps=1e-8)


class State(NamedTuple):
    """All that a checkpoint holds of the model."""

    trained: Tree
    optimizer: Tree


class Noise(NamedTuple):
    """What decides an update's dropout."""

    rate: np.ndarray
    seed: np.ndarray
    step: np.ndarray

    @staticmethod
    def of(rate: float, seed: int, step: int) -> "Noise":
        return Noise(np.asarray(rate, np.float32), np.asarray(seed, np.uint32), np.asarray(step, np.uint32))


class Gradient(NamedTuple):
    total: Tree
    logprobs: np.ndarray
    padding: float  # the share of the rows that held no token


@eqx.filter_jit(donate="all")
def start(trained: Tree) -> State:
    return _sharded(State(trained, _ADAM.init(trained)))


def gradient(
    frozen: Tree,
    trained: Tree,
    batch: Sequence[Example],
    loss: Loss,
    terms: Terms,
    shape: Shape,
    precision: str,
    noise: Noise | None = None,
) -> Gradient:
    forward, answers = Forward(precision, shape.shared), len(batch[0].answers)
    # An empty slot is member -1, so it reads the zeros that are appended here.
    padded = {name: np.concatenate([x, np.zeros_like(x[:1])], dtype=np.float32) for name, x in terms.items()}
    total, passes = _zeros(trained), []
    for each in pack(batch, shape):
        rows, own = by_rows((each.rows, {name: x[each.members] for name, x in padded.items()}))
        total, logprobs = _accumulate((frozen, trained, rows, own, noise), total, loss, forward, answers)
        passes.append((each, logprobs))
    padding = 1 - sum(each.filled for each, _ in passes) / (len(passes) * shape.rows * shape.length)
    found = np.empty((len(batch), answers), np.float32)
    for each, logprobs in passes:
        each.scatter(np.asarray(logprobs), found)
    return Gradient(total, found, padding)


@eqx.filter_jit(donate="all-except-first")
def apply(fixed: tuple[Tree, dict[str, np.ndarray]], state: State) -> tuple[State, jax.Array]:
    """Takes the gradient with `lr`, `max_grad_norm` and `weight_decay`. Returns the norm before clipping."""
    grads, settings = fixed
    norm = optax.tree.norm(grads)
    scale = jnp.minimum(1, settings["max_grad_norm"] / jnp.maximum(norm, 1e-30))
    directions, optimizer = _ADAM.update(optax.tree.scale(scale, grads), state.optimizer)

    def moved(weight: hax.NamedArray, direction: hax.NamedArray) -> hax.NamedArray:
        # A bias of attention has several axes too, but none that an input comes in along.
        axes = {axis.name for axis in weight.axes} - {"layer"}
        is_matrix = len(axes) > 1 and not axes.isdisjoint({"embed", LORA_R})
        decay = settings["weight_decay"] if is_matrix else 0
        return hax.named(
            weight.array - settings["lr"] * (direction.array + decay * weight.array), weight.axes
        )

    trained = jax.tree.map(moved, state.trained, directions, is_leaf=hax.is_named_array)
    return _sharded(State(trained, optimizer)), replicated(norm)


@eqx.filter_jit
def _zeros(trained: Tree) -> Tree:
    return _sharded(optax.tree.zeros_like(trained))


@eqx.filter_jit(donate="all-except-first")
def _accumulate(
    fixed: tuple[Tree, Tree, Rows, Terms, Noise | None],
    total: Tree,
    loss: Loss,
    forward: Forward,
    answers: int,
) -> tuple[Tree, jax.Array]:
    frozen, trained, rows, terms, noise = fixed
    dropout = None
    if noise:
        key = jax.random.fold_in(jax.random.key(noise.seed), noise.step)
        dropout = Dropout(jnp.asarray(noise.rate), key, jnp.asarray(rows.prefixes))

    def of_pass(trained: Tree) -> tuple[jax.Array, jax.Array]:
        logprobs = by_slot(answer_logprobs(frozen, trained, rows, forward, dropout), answers)
        return loss(logprobs, terms).sum(), logprobs

    grads, logprobs = jax.grad(of_pass, has_aux=True)(trained)
    return _sharded(optax.tree.add(total, grads)), replicated(logprobs)


def _sharded(tree: Tree) -> Tree:
    return hax.shard(tree, WEIGHTS)
