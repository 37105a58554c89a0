"""The log-probability of each answer in packed rows: the one forward pass that all steps share."""

from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.layers.attention import AttentionMask

from posttrain.compute.devices import by_rows, replicated
from posttrain.compute.models import Tree, assemble
from posttrain.compute.profile import SCORING_BATCH
from posttrain.data.cache import Examples
from posttrain.packing import SLOTS, Rows, Shape, pack

UNSCORED = 1.0  # no log-probability is above 0
_LOGITS_AT_ONCE = 2**25  # on one device: 128 MB in float32


class Forward(NamedTuple):
    """What a forward pass is compiled for, besides the shapes of its arrays."""

    precision: str
    shared: bool
    answers: int


def answer_logprobs(frozen: Tree, trained: Tree, rows: Rows, forward: Forward) -> jax.Array:
    """[rows, SLOTS, answers] in float32. Empty slots hold 0."""
    model = assemble(frozen, trained, forward.precision)
    axes = "batch", "position"
    hidden = model.activations(
        hax.named(rows.tokens, axes),
        _mask(rows.reach, forward.shared),
        pos_ids=hax.named(rows.positions, axes),
    )
    hidden = jnp.take_along_axis(hidden.rearrange((*axes, "embed")).array, rows.sources[..., None], axis=1)
    head = model.get_lm_head().rearrange(("vocab", "embed")).array
    tokens = _token_logprobs(hidden, head, rows.targets)
    # A masked sum, as a scatter's order of addition is not fixed on a GPU.
    owned = rows.owners[:, None, :] == jnp.arange(SLOTS * forward.answers)[:, None]
    return jnp.where(owned, tokens[:, None, :], 0).sum(axis=-1).reshape(-1, SLOTS, forward.answers)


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
) -> Iterator[None]:
    """Fills in what is unscored, and yields after each pass. The passes do not depend on where it resumes."""
    forward = Forward(precision, shape.shared, logprobs.shape[1])
    for first in range(0, len(examples), SCORING_BATCH):
        part = logprobs[first : first + SCORING_BATCH]
        if UNSCORED not in part:
            continue
        for each in pack([examples[first + n] for n in range(len(part))], shape):
            if UNSCORED in part[each.members[each.members >= 0]]:
                each.scatter(np.asarray(_score(frozen, trained, by_rows(each.rows), forward)), part)
                yield


@eqx.filter_jit
def _score(frozen: Tree, trained: Tree, rows: Rows, forward: Forward) -> jax.Array:
    return replicated(answer_logprobs(frozen, trained, rows, forward))


def _mask(reach: np.ndarray, shared: bool) -> AttentionMask:
    if not shared:
        return AttentionMask.causal().with_segment_ids(hax.named(reach, ("batch", "position")))
    key = jnp.arange(reach.shape[1])
    query = key[:, None]
    visible = (key <= query) & (query < reach[:, None, :])
    return AttentionMask.explicit(hax.named(visible, ("batch", "position", "key_position")))


def _token_logprobs(hidden: jax.Array, head: jax.Array, targets: np.ndarray) -> jax.Array:
    """Logits exist for one chunk of places at a time, in the backward pass too."""

    def of_chunk(chunk: tuple) -> jax.Array:
        hidden, targets = chunk
        logits = jnp.einsum("rse,ve->rsv", hidden, head, preferred_element_type=jnp.float32)
        hit = targets[..., None] == jnp.arange(len(head))
        return jnp.where(hit, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)

    rows, scored = targets.shape
    most = max(1, _LOGITS_AT_ONCE // len(head))
    if scored <= most:
        return of_chunk((hidden, targets))
    size = max(size for size in range(1, most + 1) if scored % size == 0)
    chunks = tuple(x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, targets))
    return jax.lax.map(jax.checkpoint(of_chunk), chunks).swapaxes(0, 1).reshape(rows, scored)
