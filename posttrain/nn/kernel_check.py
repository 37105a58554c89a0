"""Runs this machine's attention kernel on packed rows, beside attention as it is defined."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from executor import Hardware
from posttrain.hf.architecture import Architecture
from posttrain.hf.layers import Attention, Layer, Mlp
from posttrain.nn import attention, devices
from posttrain.planning.execution_plan import choose_kernel

_HEADS = Attention(heads=2, kv_heads=1, head_size=128, rope=None)
# A preamble, a prompt with two answers, and another example: the length, first position and end of each.
_TREE = np.array([(32, 0, 512), (96, 32, 304), (120, 128, 248), (56, 128, 304), (208, 32, 512)])
_WINDOW = 150
# Relative to the largest value. bfloat16 rounds to 0.4%, and a wrong mask is off by tens of percent.
_TOLERANCES = {"bfloat16": 0.03, "float32": 1e-4}


def compare(dims: Attention = _HEADS) -> dict:
    """Return the kernel's name, and its worst error in the output and the three gradients.

    The heads are those of `dims`. Attention is tried with and without a sliding window.
    """
    with devices.use_mesh():
        device, rows, length = jax.local_devices()[0], jax.device_count(), int(_TREE[:, 0].sum())
        precision = "float32" if device.platform == "cpu" else "bfloat16"
        hardware = Hardware(device.device_kind, device.platform, rows, 1, 0, 0, 0)
        model = Architecture(1, 1, (Layer(replace(dims, window=_WINDOW, soft_cap=None), Mlp(1)),))
        kernel = choose_kernel(model, hardware, precision, length)
        sizes, firsts, ends = _TREE.T
        if not kernel.shares_prefixes:
            firsts, ends = 0 * firsts, np.cumsum(sizes)
        ends = np.repeat(ends, sizes).astype(np.int32)
        positions = np.concatenate(list(map(np.arange, firsts, firsts + sizes)), dtype=np.int32)
        places, random = np.arange(length), np.random.RandomState(0)
        visible = (places <= places[:, None]) & (places[:, None] < ends)
        near = positions[:, None] - positions < _WINDOW
        heads, tokens = (dims.kv_heads, dims.heads // dims.kv_heads), (length, dims.head_size)
        q, weights = random.normal(size=(2, rows, *heads, *tokens))
        k, v = random.normal(size=(2, rows, dims.kv_heads, *tokens))
        arrays = [each.astype(jnp.dtype(precision)) for each in (q / dims.head_size**0.5, k, v, weights)]

        def plain(mask: np.ndarray, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            scores = jnp.einsum("rhgqd,rhkd->rhgqk", q, k, precision="highest")
            return jnp.einsum("rhgqk,rhkd->rhgqd", jax.nn.softmax(scores, where=mask), v, precision="highest")

        def with_gradients(attend: attention.Attend, arrays: list[jax.Array]) -> list[jax.Array]:
            mixed, pull_back = jax.vjp(attend, *arrays[:3])
            return [each.astype(jnp.float32) for each in (mixed, *pull_back(arrays[3].astype(mixed.dtype)))]

        @jax.jit
        def worst_error(arrays: list[jax.Array], positions: jax.Array, ends: jax.Array) -> jax.Array:
            context, errors = attention.packed(positions, ends, kernel, model), []
            for attend, mask in ((context.full, visible), (context.window, visible & near)):
                assert attend
                ours = with_gradients(attend, arrays)
                exact = with_gradients(partial(plain, mask), [each.astype(jnp.float32) for each in arrays])
                errors += [abs(a - b).max() / abs(b).max() for a, b in zip(ours, exact, strict=True)]
            return devices.replicated(jnp.stack(errors).max())

        inputs = devices.shard_batch((arrays, np.tile(positions, (rows, 1)), np.tile(ends, (rows, 1))))
        error = float(worst_error(*inputs))
    return {
        "kernel": kernel.value,
        "precision": precision,
        "error": error,
        "tolerance": _TOLERANCES[precision],
    }
