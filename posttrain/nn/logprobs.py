"""Computes the log-prob of each answer in packed rows: the forward pass of training and scoring."""

from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from posttrain.data.token_cache import TokenDataset
from posttrain.nn import attention
from posttrain.nn.decoder import Dropout
from posttrain.nn.devices import parallel_map, replicated, shard_batch
from posttrain.nn.models import PyTree, assemble
from posttrain.planning.bin_packing import SLOTS
from posttrain.planning.cost_model import LOGITS_PER_CHUNK
from posttrain.planning.execution_plan import SCORING_BATCH, ExecutionPlan, Kernel
from posttrain.planning.packing import MicroBatch, PackedRows, empty_micro_batch, pack

UNSCORED = 1.0  # no log-probability is above 0
_MAX_ANSWERS = 2


class ForwardConfig(NamedTuple):
    """The static settings that a forward pass is compiled for."""

    precision: str
    kernel: Kernel
    activation_checkpointing: bool = True
    temperature: float = 1.0


def token_logprobs(
    frozen: PyTree, trained: PyTree, rows: PackedRows, forward: ForwardConfig, dropout: Dropout | None = None
) -> jax.Array:
    """Compute the log-prob of each of `rows.targets`, as [rows, scored] in float32."""
    model = assemble(frozen, trained, forward.precision)
    context = attention.packed(rows.positions, rows.subtree_end, forward.kernel, model.architecture)
    hidden, _ = model(rows.tokens, context, dropout, None, forward.activation_checkpointing)
    hidden = jnp.take_along_axis(hidden, rows.sources[..., None], axis=1)
    return _target_logprobs(model, hidden, rows.targets, forward.temperature)


def answer_logprobs(
    frozen: PyTree, trained: PyTree, rows: PackedRows, forward: ForwardConfig, dropout: Dropout | None = None
) -> jax.Array:
    """Sum each answer's log-probs, as [rows, answer ids] in float32. An unused id gets 0."""
    tokens = token_logprobs(frozen, trained, rows, forward, dropout)
    # A masked sum, as a scatter's order of addition is not fixed on a GPU.
    owned = rows.answer_ids[:, None, :] == jnp.arange(SLOTS * _MAX_ANSWERS)[:, None]
    return jnp.where(owned, tokens[:, None, :], 0).sum(axis=-1)


def by_slot(logprobs: Any, answers: int) -> Any:
    """Reshape to [rows, SLOTS, answers]. This is separate so that one program scores pairs and text."""
    return logprobs[:, : SLOTS * answers].reshape(-1, SLOTS, answers)


def score_set(frozen: PyTree, trained: PyTree, examples: TokenDataset, plan: ExecutionPlan) -> np.ndarray:
    """Return the log-probs of a whole dataset, [examples, answers]."""
    logprobs = unscored(examples)
    for _ in score_into(logprobs, frozen, trained, examples, plan):
        pass
    return logprobs


def unscored(examples: TokenDataset) -> np.ndarray:
    return np.full(examples.answer_lengths.shape, UNSCORED, np.float32)


def score_into(
    logprobs: np.ndarray, frozen: PyTree, trained: PyTree, examples: TokenDataset, plan: ExecutionPlan
) -> Iterator[int]:
    """Score what is still unscored, yielding counts of examples. Packing is the same after a resume."""
    forward, shape = ForwardConfig(plan.precision, plan.attention), plan.shape_for(examples)

    def score(each: MicroBatch) -> np.ndarray:
        return by_slot(np.asarray(_score(frozen, trained, shard_batch(each.rows), forward)), examples.answers)

    if plan.lanes > 1:  # Compile once here, or each lane would.
        _score.lower(frozen, trained, shard_batch(empty_micro_batch(shape).rows), forward).compile()  # type: ignore[attr-defined]
    for first in range(0, len(examples), SCORING_BATCH):
        part = logprobs[first : first + SCORING_BATCH]
        packed = pack([examples[first + n] for n in range(len(part))], [shape]) if UNSCORED in part else []
        pending = [each for each in packed if UNSCORED in part[each.indices[each.indices >= 0]]]
        for group in batched(pending, plan.lanes):
            for each, found in zip(group, parallel_map(score, group), strict=True):
                each.scatter(found, part)
            yield sum(int((each.indices >= 0).sum()) for each in group)


def score_tokens(
    frozen: PyTree, trained: PyTree, micro_batches: list[MicroBatch], forward: ForwardConfig, lanes: int
) -> np.ndarray:
    """Return the log-prob of each scored token, for micro-batches that were packed by token."""

    def score(each: MicroBatch) -> np.ndarray:
        return np.asarray(_score_tokens(frozen, trained, shard_batch(each.rows), forward))

    logprobs = np.empty(sum(int((each.indices >= 0).sum()) for each in micro_batches), np.float32)
    for group in batched(micro_batches, lanes):
        for each, found in zip(group, parallel_map(score, group), strict=True):
            each.scatter(found, logprobs)
    return logprobs


@eqx.filter_jit
def _score_tokens(frozen: PyTree, trained: PyTree, rows: PackedRows, forward: ForwardConfig) -> jax.Array:
    return replicated(token_logprobs(frozen, trained, rows, forward))


@eqx.filter_jit
def _score(frozen: PyTree, trained: PyTree, rows: PackedRows, forward: ForwardConfig) -> jax.Array:
    return replicated(answer_logprobs(frozen, trained, rows, forward))


def _target_logprobs(model: PyTree, hidden: jax.Array, targets: np.ndarray, temperature: float) -> jax.Array:
    """Compute the targets' log-probs in chunks, so that the full logits never exist, even backward."""
    head = replicated(model.head)

    def of_chunk(chunk: tuple) -> jax.Array:
        hidden, targets = chunk
        logits = model.logits(hidden, head)
        logits = logits if temperature == 1 else logits / temperature
        hit = targets[..., None] == jnp.arange(model.architecture.vocab_size)
        return jnp.where(hit, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)

    rows, scored = targets.shape
    chunk_size = max(1, LOGITS_PER_CHUNK // model.architecture.vocab_size)
    if scored <= chunk_size:
        return of_chunk((hidden, targets))
    count = -(-scored // chunk_size)

    def in_chunks(x: Any) -> jax.Array:
        padded = jnp.pad(x, [(0, -scored % count * (axis == 1)) for axis in range(x.ndim)])
        return padded.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1)

    found = jax.lax.map(jax.checkpoint(of_chunk), (in_chunks(hidden), in_chunks(targets)))
    return found.swapaxes(0, 1).reshape(rows, -1)[:, :scored]
