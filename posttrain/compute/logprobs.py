"""The log-probability of each answer in packed rows: the one forward pass that all steps share."""

from collections.abc import Iterable, Sequence
from itertools import batched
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
from posttrain.data.cache import Example, Examples
from posttrain.packing import SLOTS, Pass, Rows, Shape, pack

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


def score(
    frozen: Tree, trained: Tree, examples: Sequence[Example], shape: Shape, precision: str
) -> np.ndarray:
    """[examples, answers]"""
    forward = Forward(precision, shape.shared, len(examples[0].answers))
    passes = [(each, _score(frozen, trained, by_rows(each.rows), forward)) for each in pack(examples, shape)]
    return collect(passes, len(examples), forward.answers)


def score_set(frozen: Tree, trained: Tree, examples: Examples, shape: Shape, precision: str) -> np.ndarray:
    batches = ([examples[n] for n in numbers] for numbers in batched(range(len(examples)), SCORING_BATCH))
    return np.concatenate([score(frozen, trained, batch, shape, precision) for batch in batches])


def collect(passes: Iterable[tuple[Pass, jax.Array]], examples: int, answers: int) -> np.ndarray:
    """Puts what the passes computed back in the order of their examples."""
    logprobs = np.empty((examples, answers), np.float32)
    for each, values in passes:
        present = each.members >= 0
        logprobs[each.members[present]] = np.asarray(values)[present]
    return logprobs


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
