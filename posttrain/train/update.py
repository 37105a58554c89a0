"""The gradient of one batch, accumulated over its micro-batches."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from posttrain.nn.devices import (
    FSDP_AXES,
    Lowered,
    compilations,
    compile_together,
    parallel_map,
    replicated,
    shard_batch,
)
from posttrain.nn.linear import Dropout
from posttrain.nn.logprobs import ForwardConfig, answer_logprobs, by_slot, token_logprobs
from posttrain.nn.models import PyTree
from posttrain.objectives.losses import LossFunction, LossInputs
from posttrain.planning.execution_plan import ExecutionPlan
from posttrain.planning.packing import MicroBatch, empty_micro_batch

BY_TOKEN = 0  # in place of a number of answers: the loss takes each token's log-prob


class DropoutSeed(NamedTuple):
    """The rate, seed and step that determine an update's dropout masks."""

    rate: np.ndarray
    seed: np.ndarray
    step: np.ndarray

    @staticmethod
    def of(rate: float, seed: int, step: int) -> "DropoutSeed":
        return DropoutSeed(np.asarray(rate, np.float32), *(np.asarray(n, np.uint32) for n in (seed, step)))


class Gradient(NamedTuple):
    grads: PyTree
    logprobs: np.ndarray


class GradientInputs(NamedTuple):
    """The inputs of one gradient, other than the weights."""

    micro_batches: Sequence[MicroBatch]
    loss: LossFunction
    loss_inputs: LossInputs
    answers: int
    dropout_seed: DropoutSeed | None = None
    temperature: float = 1.0


def precompile(
    frozen: PyTree, trained: PyTree, like: GradientInputs, plan: ExecutionPlan, others: Iterable[Lowered] = ()
) -> int:
    """Compile each micro-batch shape, and `others` beside them. Return a shape's most temporary bytes."""

    def programs() -> Iterator[Lowered]:
        for shape in plan.training:
            empty = empty_micro_batch(shape, like.answers == BY_TOKEN)
            yield _accumulate.lower(*_arguments(frozen, trained, trained, like, empty, plan))  # type: ignore[attr-defined]
        yield from others
        yield _zeros.lower(trained)  # type: ignore[attr-defined]
        yield from [_add.lower(trained, trained)] if plan.lanes > 1 else []  # type: ignore[attr-defined]

    shapes = compile_together(programs())[: len(plan.training)]
    return max(each.memory_analysis().temp_size_in_bytes for each in shapes)


def compilations_so_far() -> int:
    return compilations(_accumulate)


def accumulate_gradients(
    frozen: PyTree, trained: PyTree, batch: GradientInputs, plan: ExecutionPlan
) -> Gradient:
    """Accumulate the batch's gradient over its micro-batches, in a fixed order so a resume is exact."""

    def run_lane(micro_batches: list[MicroBatch]) -> tuple[PyTree, list[jax.Array]]:
        total, found = _zeros(trained), []
        for each in micro_batches:
            total, logprobs = _accumulate(*_arguments(frozen, trained, total, batch, each, plan))
            found.append(logprobs)
        return total, found

    if not batch.micro_batches:
        return Gradient(_zeros(trained), np.empty(0, np.float32))
    lanes: list[list[MicroBatch]] = [[] for _ in batch.micro_batches[: plan.lanes]]
    for each in sorted(batch.micro_batches, key=lambda each: -each.shape.cost):
        min(lanes, key=lambda lane: sum(other.shape.cost for other in lane)).append(each)
    totals, found = zip(*parallel_map(run_lane, lanes), strict=True)
    size = max(each.indices.max() for each in batch.micro_batches) + 1
    logprobs = np.empty(size if batch.answers == BY_TOKEN else (size, batch.answers), np.float32)
    for each, values in zip(chain(*lanes), chain(*found), strict=True):
        each.scatter(np.asarray(values), logprobs)
    return Gradient(functools.reduce(lambda total, more: _add(more, total), totals), logprobs)


@eqx.filter_jit
def _zeros(trained: PyTree) -> PyTree:
    return _sharded(optax.tree.zeros_like(trained))


@eqx.filter_jit(donate="all-except-first")
def _add(more: PyTree, total: PyTree) -> PyTree:
    return _sharded(optax.tree.add(total, more))


def _arguments(
    frozen: PyTree,
    trained: PyTree,
    total: PyTree,
    batch: GradientInputs,
    each: MicroBatch,
    plan: ExecutionPlan,
) -> tuple:
    """Build the arguments of `_accumulate` for one micro-batch."""
    # An empty slot has index -1, so it reads the zero that is appended here.
    loss_inputs = {
        name: np.concatenate([x, np.zeros_like(x[:1])], dtype=np.float32)[each.indices]
        for name, x in batch.loss_inputs.items()
    }
    forward = ForwardConfig(plan.precision, plan.attention, plan.recomputes, batch.temperature)
    fixed = frozen, trained, *shard_batch((each.rows, loss_inputs)), batch.dropout_seed
    return fixed, total, batch.loss, forward, batch.answers


@eqx.filter_jit(donate="all-except-first")
def _accumulate(
    fixed: tuple, total: PyTree, loss: LossFunction, forward: ForwardConfig, answers: int
) -> tuple[PyTree, jax.Array]:
    frozen, trained, rows, loss_inputs, dropout_seed = fixed
    dropout = None
    if dropout_seed:
        key = jax.random.fold_in(jax.random.key(dropout_seed.seed), dropout_seed.step)
        dropout = Dropout(jnp.asarray(dropout_seed.rate), key, jnp.asarray(rows.prefix_hashes))

    def micro_batch_loss(trained: PyTree) -> tuple[jax.Array, jax.Array]:
        if answers == BY_TOKEN:
            logprobs = token_logprobs(frozen, trained, rows, forward, dropout)
        else:
            logprobs = by_slot(answer_logprobs(frozen, trained, rows, forward, dropout), answers)
        return loss(logprobs, loss_inputs).sum(), logprobs

    grads, logprobs = jax.grad(micro_batch_loss, has_aux=True)(trained)
    return _sharded(optax.tree.add(total, grads)), replicated(logprobs)


def _sharded(tree: PyTree) -> PyTree:
    return hax.shard(tree, FSDP_AXES)
