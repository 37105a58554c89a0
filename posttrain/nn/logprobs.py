"""Computes the log-prob of each answer in packed rows: the forward pass of training and scoring."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from posttrain.data.token_cache import TokenDataset
from posttrain.nn import attention
from posttrain.nn.devices import Lowered, parallel_map, replicated, shard_batch
from posttrain.nn.linear import Dropout
from posttrain.nn.models import PyTree, Unmerged, assemble
from posttrain.planning.bin_packing import SLOTS, Shape
from posttrain.planning.cost_model import LOGITS_PER_CHUNK
from posttrain.planning.execution_plan import SCORING_BATCH, ExecutionPlan, Kernel
from posttrain.planning.packing import MicroBatch, PackedRows, empty_micro_batch, pack

UNSCORED = 1.0  # no log-probability is above 0
_MAX_ANSWERS = 2
_POSITIONS_PER_PRODUCT = 2048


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
    is_head_trained = (frozen.model if isinstance(frozen, Unmerged) else frozen) is None
    return _target_logprobs(
        model, _take(hidden, rows.sources), rows.targets, forward.temperature, is_head_trained
    )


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


def lower_scoring(frozen: PyTree, trained: PyTree, shape: Shape, plan: ExecutionPlan) -> Lowered:
    rows, forward = shard_batch(empty_micro_batch(shape).rows), ForwardConfig(plan.precision, plan.attention)
    return _score.lower(frozen, trained, rows, forward)  # type: ignore[attr-defined]


def score_into(
    logprobs: np.ndarray, frozen: PyTree, trained: PyTree, examples: TokenDataset, plan: ExecutionPlan
) -> Iterator[int]:
    """Score what is still unscored, yielding counts of examples. Packing is the same after a resume."""
    forward, shape = ForwardConfig(plan.precision, plan.attention), plan.shape_for(examples)

    def score(each: MicroBatch) -> np.ndarray:
        return by_slot(np.asarray(_score(frozen, trained, shard_batch(each.rows), forward)), examples.answers)

    if plan.lanes > 1:  # Compile once here, or each lane would.
        lower_scoring(frozen, trained, shape, plan).compile()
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


@jax.custom_vjp
def _take(hidden: jax.Array, sources: Any) -> jax.Array:
    """Pick the hidden states that predict scored tokens."""
    return jnp.take_along_axis(hidden, sources[..., None], axis=1)


def _take_backward(saved: tuple[jax.Array, jax.Array], d_taken: jax.Array) -> tuple[jax.Array, None]:
    """Differentiate by a product. JAX's rule is a scatter, which a deterministic GPU runs token by token."""
    places, sources = saved
    if jax.default_backend() == "cpu":  # where the scatter is far faster
        zeros = jnp.zeros((len(places), d_taken.shape[-1]), d_taken.dtype)
        return jax.vmap(lambda at, values: zeros.at[at].add(values))(sources, d_taken), None

    def at(place: jax.Array) -> jax.Array:
        return jnp.einsum("rs,rse->re", (sources == place).astype(d_taken.dtype), d_taken)

    return jax.lax.map(at, places, batch_size=_POSITIONS_PER_PRODUCT).swapaxes(0, 1), None


_take.defvjp(lambda x, sources: (_take(x, sources), (jnp.arange(x.shape[1]), sources)), _take_backward)


def _target_logprobs(
    model: PyTree, hidden: jax.Array, targets: Any, temperature: float, is_head_trained: bool
) -> jax.Array:
    """Compute the targets' log-probs in chunks, so that the full logits never exist, even backward."""
    head = replicated(model.head)
    chunks = partial(_map_chunks, size=max(1, LOGITS_PER_CHUNK // len(head)))

    def of_chunk(head: jax.Array, hidden: jax.Array, targets: jax.Array) -> jax.Array:
        logits = model.logits(hidden, head)
        return _log_softmax_at(logits if temperature == 1 else logits / temperature, targets)

    def of_all(head: jax.Array, hidden: jax.Array, targets: jax.Array) -> jax.Array:
        return chunks(partial(of_chunk, head), hidden, targets)

    def with_frozen_head(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        # A log-prob depends on one hidden state. Its gradient is taken while the chunk's logits are at hand,
        # so the backward pass only scales it, and need not compute them again.
        head, hidden, targets = primals

        def with_slope(hidden: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
            found, pull_back = jax.vjp(lambda hidden: of_chunk(head, hidden, targets), hidden)
            return found, pull_back(jnp.ones_like(found))[0]

        found, slope = chunks(with_slope, hidden, targets)
        return found, (slope.astype(found.dtype) * tangents[1]).sum(axis=-1)

    if is_head_trained:
        return of_all(head, hidden, targets)
    of_hidden = jax.custom_jvp(of_all)
    of_hidden.defjvp(with_frozen_head)
    return of_hidden(head, hidden, targets)


@jax.custom_vjp
def _log_softmax_at(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Return the targets' log-probs. JAX's own rules would keep more arrays of the logits' size."""
    return _log_softmax_forward(logits, targets)[0]


def _log_softmax_forward(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, tuple]:
    total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return (jnp.take_along_axis(logits, targets[..., None], axis=-1) - total)[..., 0], (
        logits,
        total,
        targets,
    )


def _log_softmax_backward(saved: tuple, d_found: jax.Array) -> tuple[jax.Array, None]:
    logits, total, targets = saved
    hit = targets[..., None] == jnp.arange(logits.shape[-1])
    return d_found[..., None] * (hit - jnp.exp(logits - total)), None


_log_softmax_at.defvjp(_log_softmax_forward, _log_softmax_backward)


def _map_chunks(function: Callable, *arrays: jax.Array, size: int) -> Any:
    """Apply a function to [rows, scored, ...] arrays, at most `size` scored tokens at a time."""
    rows, scored = arrays[0].shape[:2]
    if (count := -(-scored // size)) == 1:
        return function(*arrays)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -scored % count * (axis == 1)) for axis in range(x.ndim)])
        return padded.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1)

    found = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk)), tuple(map(split, arrays)))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :scored], found)
