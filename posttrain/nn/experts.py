"""The mixture of experts. Only the chosen experts are computed, and no token is ever dropped.

A token's result depends on no other token, so packing and the number of devices change it by rounding only.
For the same reason there is no load-balancing loss, which would depend on what a micro-batch holds.
"""

from functools import partial
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax import Axis, NamedArray, nn
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from posttrain.hf import layers
from posttrain.nn.blockwise import SAVEABLE
from posttrain.nn.call import Call
from posttrain.nn.devices import FSDP_AXES
from posttrain.nn.grouped import Matrices, grouped_product
from posttrain.nn.linear import blank_linear
from posttrain.nn.lora import LoraLinear
from posttrain.nn.mlp import ACTIVATIONS, Mlp
from posttrain.nn.unmerged import UnmergedLinear

_map = partial(jax.tree.map, is_leaf=hax.is_named_array)


class Experts(eqx.Module):
    """The weights, [expert, outputs, inputs]. Adapters wrap them as they would a linear layer."""

    gate_up_proj: NamedArray
    down_proj: NamedArray
    spec: layers.Experts = eqx.field(static=True)


class Mixture(eqx.Module):
    gate: nn.Linear  # the router
    experts: Experts
    shared_expert: Mlp | None
    shared_expert_gate: nn.Linear | None
    spec: layers.Experts = eqx.field(static=True)

    @staticmethod
    def blank(spec: layers.Experts, embed: Axis) -> "Mixture":
        each, inner = Axis("expert", spec.count), Axis("mlp", spec.size)
        gate_up, down = hax.zeros((each, inner.resize(2 * spec.size), embed)), hax.zeros((each, embed, inner))
        shared = Mlp.blank(spec.shared, embed) if spec.shared else None
        shared_gate = blank_linear(embed, Axis("gate", 1)) if spec.shared else None
        return Mixture(
            blank_linear(embed, each.alias("logit")), Experts(gate_up, down, spec), shared, shared_gate, spec
        )

    def __call__(self, x: NamedArray, call: Call) -> NamedArray:
        inputs = x.array, *self._route(x)
        if jax.device_count() == 1:

            def in_place(weight: NamedArray, stack: NamedArray) -> Matrices:
                return Matrices(weight.array, stack.array, call.number)

            mixed = self._mix(_map(in_place, self.experts, call.stack.mlp.experts), *inputs)
        else:  # Like any weights, the experts are gathered for one layer. Each device keeps its own tokens.
            by_row = PartitionSpec("data")
            mixed = jax.shard_map(
                lambda shards, *inputs: self._mix(_map(_gathered, shards), *inputs),
                in_specs=(_map(_partition_spec, self.experts), by_row, by_row, by_row),
                out_specs=by_row,
                check_vma=False,
            )(self.experts, *inputs)
        out = hax.named(mixed, x.axes)
        if self.shared_expert and self.shared_expert_gate:
            out += nn.sigmoid(self.shared_expert_gate(x).sum("gate")) * self.shared_expert(x, call)
        return out

    def _route(self, x: NamedArray) -> tuple[jax.Array, jax.Array]:
        """Choose each token's experts, and weigh them. It works in float32, or logits would often tie."""
        logits = checkpoint_name(self.gate(x.astype(jnp.float32)).array, SAVEABLE)
        _, chosen = jax.lax.top_k(jax.lax.stop_gradient(logits), self.spec.chosen)
        # A masked sum, since the gradient of a gather is a scatter, which a GPU is slow to keep in order.
        is_chosen = chosen[..., None] == jnp.arange(self.spec.count)
        shares = jnp.where(is_chosen, jax.nn.softmax(logits)[..., None, :], 0).sum(axis=-1)
        return chosen, shares / shares.sum(axis=-1, keepdims=True) if self.spec.renormalized else shares

    def _mix(self, experts: Any, x: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
        """Sort copies of the tokens by expert, apply the experts, and add up each token's copies."""
        order = jnp.argsort(chosen.ravel())
        back, sizes = jnp.argsort(order), (chosen.reshape(-1, 1) == jnp.arange(self.spec.count)).sum(axis=0)
        copies = _permute(jnp.repeat(x.reshape(-1, x.shape[-1]), self.spec.chosen, axis=0), order, back)
        gate, up = jnp.split(
            checkpoint_name(_project(experts.gate_up_proj, copies, sizes), SAVEABLE), 2, axis=-1
        )
        # Weighed before the last product, so that the backward pass has no need of that product's output.
        inner = ACTIVATIONS[self.spec.activation](gate) * up * _permute(shares.reshape(-1, 1), order, back)
        out = _permute(_project(experts.down_proj, inner.astype(x.dtype), sizes), back, order)
        return out.reshape(*chosen.shape, -1).sum(axis=-2).astype(x.dtype)


def _project(weight: Matrices | LoraLinear | UnmergedLinear, x: jax.Array, sizes: jax.Array) -> jax.Array:
    if isinstance(weight, Matrices):
        return grouped_product(x, weight, sizes)
    narrow = checkpoint_name(_project(weight.lora.lora_A.weight, x, sizes), SAVEABLE)
    change = _project(weight.lora.lora_B.weight, narrow * weight.lora.scale, sizes)
    # Rounded at once, the sum would lose most of an earlier stage's change.
    return _project(weight.wrapped, x, sizes) + change.astype(
        jnp.float32 if isinstance(weight, UnmergedLinear) else x.dtype
    )


def _partition_spec(weight: NamedArray) -> PartitionSpec:
    return hax.partitioning.pspec_for_axis(weight.axes, FSDP_AXES)


def _gathered(shard: NamedArray) -> Matrices:
    if "embed" not in shard.axis_names:
        return Matrices.of(shard.array)
    return Matrices.of(
        jax.lax.all_gather(shard.array, "data", axis=shard.axis_names.index("embed"), tiled=True)
    )


@jax.custom_vjp
def _permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Reorder rows. The gradient is then a gather too."""
    return x[order]


_permute.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, d: (d[inverse], None, None))
