"""The log-probability of each answer in packed rows: the one forward pass that all steps share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.layers.attention import AttentionMask

from posttrain.compute.decoder import AXES, Dropout, View
from posttrain.compute.devices import by_rows, replicated
from posttrain.compute.models import Tree, assemble
from posttrain.compute.profile import SCORING_BATCH
from posttrain.data.cache import Examples
from posttrain.packing import SLOTS, Rows, Shape, pack

UNSCORED = 1.0  # no log-probability is above 0
_MOST_ANSWERS = 2
_LOGITS_AT_ONCE = 2**25  # on one device: 128 MB in float32


class Forward(NamedTuple):
    """What a forward pass is compiled for, besides the shapes of its arrays."""

    precision: str
    shared: bool


def answer_logprobs(
    frozen: Tree, trained: Tree, rows: Rows, forward: Forward, dropout: Dropout | None = None
) -> jax.Array:
    """[rows, owners] in float32, with 0 for those that are absent. `by_slot` sorts them out."""
    model = assemble(frozen, trained, forward.precision)
    hidden, _ = model(rows.tokens, _view(rows, forward.shared, model.architecture.window), dropout)
    hidden = jnp.take_along_axis(hidden, rows.sources[..., None], axis=1)
    tokens = _token_logprobs(model, hidden, rows.targets)
    # A masked sum, as a scatter's order of addition is not fixed on a GPU.
    owned = rows.owners[:, None, :] == jnp.arange(SLOTS * _MOST_ANSWERS)[:, None]
    return jnp.where(owned, tokens[:, None, :], 0).sum(axis=-1)


def by_slot(logprobs: Any, answers: int) -> Any:
    """[rows, SLOTS, answers]. It is a step of its own so that one program scores both pairs and text."""
    return logprobs[:, : SLOTS * answers].reshape(-1, SLOTS, answers)


def score_set(frozen: Tree, trained: Tree, examples: Examples, shape: Shape, precision: str) -> np.ndarray:
    """[examples, answers]"""
    logprobs = unscored(examples)
    for _ in score_into(logprobs, frozen, trained, examples, shape, precision):
        pass
    return logprobs


def unscored(examples: Examples) -> np.ndarray:
    return np.full(examples.answer_lengths.shape, UNSCORED, np.float32)


def score_into(
    logprobs: np.ndarray, frozen: Tree, trained: Tree, examples: Examples, shape: Shape, precision: str
) -> Iterator[int]:
    """Fills in what is unscored, and yields each pass's count. No pass depends on where it resumes."""
    forward = Forward(precision, shape.shared)
    for first in range(0, len(examples), SCORING_BATCH):
        part = logprobs[first : first + SCORING_BATCH]
        if UNSCORED not in part:
            continue
        for each in pack([examples[first + n] for n in range(len(part))], shape):
            members = each.members[each.members >= 0]
            if UNSCORED in part[members]:
                found = np.asarray(_score(frozen, trained, by_rows(each.rows), forward))
                each.scatter(by_slot(found, examples.answers), part)
                yield len(members)


@eqx.filter_jit
def _score(frozen: Tree, trained: Tree, rows: Rows, forward: Forward) -> jax.Array:
    return replicated(answer_logprobs(frozen, trained, rows, forward))


def _view(rows: Any, shared: bool, window: int | None) -> View:
    if not shared:
        mask = AttentionMask.causal().with_segment_ids(hax.named(rows.reach, AXES))
        return View(rows.positions, mask, mask.with_sliding_window(window))
    key = jnp.arange(rows.reach.shape[1])
    query = key[:, None]
    visible = (key <= query) & (query < rows.reach[:, None, :])
    return View.explicit(rows.positions, rows.positions, visible, window)


def _token_logprobs(model: Tree, hidden: jax.Array, targets: np.ndarray) -> jax.Array:
    """Logits exist for one chunk of places at a time, in the backward pass too."""

    def of_chunk(chunk: tuple) -> jax.Array:
        hidden, targets = chunk
        logits = model.logits(hidden)
        hit = targets[..., None] == jnp.arange(model.architecture.vocabulary)
        return jnp.where(hit, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)

    rows, scored = targets.shape
    most = max(1, _LOGITS_AT_ONCE // model.architecture.vocabulary)
    if scored <= most:
        return of_chunk((hidden, targets))
    size = max(size for size in range(1, most + 1) if scored % size == 0)
    chunks = tuple(x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, targets))
    return jax.lax.map(jax.checkpoint(of_chunk), chunks).swapaxes(0, 1).reshape(rows, scored)
