"""The sampler's compiled programs. Their shapes depend on the plan alone."""

from typing import Any, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from posttrain.nn import attention, devices, kv_cache, models
from posttrain.nn.decoder import Decoder
from posttrain.nn.lora import LowRankLinear
from posttrain.nn.models import PyTree
from posttrain.nn.unmerged import UnmergedLinear
from posttrain.sampling import noise
from posttrain.sampling.draw import Distribution, Draw, draw

BURST = 8  # the most tokens that a row decodes before the host looks at them
_BY_ROW = PartitionSpec("data")

type Policy = tuple[PyTree, PyTree]  # frozen and trained
type Cache = PyTree


class Rows(NamedTuple):
    """The state of each row of the batch."""

    token: Any  # the next input
    position: Any  # that token's
    remaining: Any  # how many more tokens it may sample; 0 if the row is free
    prompt: Any  # the number of the prompt that its cache begins with
    key: Any

    @staticmethod
    def free(count: int) -> "Rows":
        token, position, remaining, prompt = np.zeros((4, count), np.int32)
        return Rows(token, position, remaining, prompt, np.zeros((count, 2), np.uint32))


class Decoding(NamedTuple):
    """The inputs of `decode` that it leaves as they are."""

    policy: Policy
    rows: Rows
    distribution: Distribution
    stops: np.ndarray
    fewest_busy: np.ndarray  # It returns as soon as fewer rows than this are busy.
    shared: np.ndarray | None  # as for `kv_cache.in_groups`


@eqx.filter_jit
def empty_cache(policy: Policy, rows: int, length: int, precision: str) -> Cache:
    return _by_row(models.assemble(*policy, precision).empty_cache(rows, length, precision))


@eqx.filter_jit(donate="all-except-first")
def prefill(fixed: tuple[Policy, Any, Any], cache: Cache, precision: str) -> Cache:
    """Add a chunk of prompts to the cache. `fixed` is the policy, the tokens and their positions."""
    policy, tokens, positions = fixed
    return _by_row(_model(policy, precision)(tokens, attention.cached(positions), cache=cache)[1])


@eqx.filter_jit(donate="all-except-first")
def copy_rows(fixed: tuple[Cache, np.ndarray], cache: Cache) -> Cache:
    """Overwrite rows of `cache`. `fixed` is another cache, and each row's source in it, or -1 for none."""
    other, sources = fixed
    targets = jnp.argsort(sources < 0)

    def copy_row(number: jax.Array, cache: Cache) -> Cache:
        row = targets[number]
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new[sources[row]], row, 0), cache, other
        )

    return _by_row(jax.lax.fori_loop(0, (sources >= 0).sum(), copy_row, cache))


@eqx.filter_jit
def take_rows(cache: Cache, rows: jax.Array) -> Cache:
    """Make a cache of some rows of another. Each chip takes its own, and `rows` counts from its first."""

    def on_chip(cache: Cache, rows: jax.Array) -> Cache:
        return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), cache)

    return jax.shard_map(on_chip, in_specs=_BY_ROW, out_specs=_BY_ROW)(cache, rows)


@eqx.filter_jit(donate="all-except-first")
def decode(fixed: Decoding, cache: Cache, precision: str) -> tuple[Draw, Cache]:
    """Sample up to `BURST` tokens in each busy row. The draws are [rows, BURST], padded with -1."""
    model = _model(fixed.policy, precision)

    def goes_on(state: tuple) -> jax.Array:
        number, rows, *_ = state
        return (number < BURST) & ((rows.remaining > 0).sum() >= fixed.fewest_busy)

    def next_token(state: tuple) -> tuple:
        number, rows, draws, cache = state
        busy = rows.remaining > 0
        context = attention.cached(jnp.where(busy, rows.position, -1)[:, None])
        hidden, cache = model(rows.token[:, None], context, cache=kv_cache.in_groups(cache, fixed.shared))
        logits = _logits(model, hidden[:, 0])
        drawn = draw(logits, noise.gumbel(rows.key, rows.position, logits.shape[-1]), fixed.distribution)
        draws = jax.tree.map(lambda old, new: old.at[:, number].set(jnp.where(busy, new, -1)), draws, drawn)
        remaining = jnp.where(busy & ~jnp.isin(drawn.token, fixed.stops), rows.remaining - 1, 0)
        rows = rows._replace(token=drawn.token, position=rows.position + 1, remaining=remaining)
        return number + 1, rows, draws, _by_row(kv_cache.in_groups(cache, None))

    blank = Draw(*(jnp.full((len(fixed.rows.token), BURST), -1, kind) for kind in (int, float, float)))
    *_, draws, cache = jax.lax.while_loop(goes_on, next_token, (0, fixed.rows, blank, cache))
    return jax.tree.map(devices.replicated, draws), _by_row(cache)


class _WeightsFirst(eqx.Module):
    """A linear layer computed as W·xᵀ. A CPU repacks a product's right side, which should be the smaller."""

    linear: hax.nn.Linear

    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        inputs, outputs = hax.axis_spec_to_tuple(self.linear.In), hax.axis_spec_to_tuple(self.linear.Out)
        weight = self.linear.weight.rearrange((*outputs, *inputs)).array.reshape(hax.axis_size(outputs), -1)
        x = x.rearrange((*attention.AXES, *inputs))
        columns = jax.lax.optimization_barrier(x.array.reshape(-1, weight.shape[1]).T)
        product = jax.lax.optimization_barrier(weight @ columns).T
        axes = (*x.axes[:2], *outputs)
        out = hax.named(product.reshape([axis.size for axis in axes]), axes)
        return out if self.linear.bias is None else out + self.linear.bias


def _logits(model: Decoder, hidden: jax.Array) -> jax.Array:
    if jax.default_backend() != "cpu":
        return model.logits(hidden)
    return jax.lax.optimization_barrier(model.logits(model.head, hidden)).T  # as in `_WeightsFirst`


def _model(policy: Policy, precision: str) -> Decoder:
    model = models.assemble(*policy, precision)
    if jax.default_backend() != "cpu":
        return model
    layers = jax.tree.map(
        lambda node: _WeightsFirst(node) if isinstance(node, hax.nn.Linear) else node,
        model.model.layers,
        is_leaf=lambda node: isinstance(
            node, hax.nn.Linear | hax.NamedArray | LowRankLinear | UnmergedLinear
        ),
    )
    return eqx.tree_at(lambda model: model.model.layers, model, layers)


def _by_row(cache: Cache) -> Cache:
    return jax.lax.with_sharding_constraint(cache, _BY_ROW)
