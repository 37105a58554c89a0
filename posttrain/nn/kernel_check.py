"""Runs this machine's attention kernel on packed rows, beside attention as it is defined."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from executor import Hardware
from posttrain.hf.dimensions import ModelDims
from posttrain.nn import attention, devices
from posttrain.planning.execution_plan import choose_kernel

_MODEL = ModelDims(1, 256, 256, heads=2, kv_heads=1, head_size=128, vocab_size=1, tied=False)
_SEGMENTS = (200, 56, 256)
# Relative to the largest value. bfloat16 rounds to 0.4%, and a wrong mask is off by tens of percent.
_TOLERANCES = {"bfloat16": 0.03, "float32": 1e-4}


def compare() -> dict:
    """Return the kernel's name, and its worst error in the output and the three gradients."""
    with devices.use_mesh():
        device, rows, length = jax.local_devices()[0], jax.device_count(), sum(_SEGMENTS)
        kernel = choose_kernel(
            _MODEL, Hardware(device.device_kind, device.platform, rows, 1, 0, 0, 0), length
        )
        precision = "float32" if device.platform == "cpu" else "bfloat16"
        ends = np.repeat(np.cumsum(_SEGMENTS), _SEGMENTS).astype(np.int32)
        positions = np.concatenate([np.arange(n, dtype=np.int32) for n in _SEGMENTS])
        places, random = np.arange(length), np.random.RandomState(0)
        visible = (places <= places[:, None]) & (places[:, None] < ends)
        q, weights = random.normal(size=(2, rows, 1, _MODEL.heads, length, _MODEL.head_size))
        k, v = random.normal(size=(2, rows, 1, length, _MODEL.head_size))
        arrays = [each.astype(jnp.dtype(precision)) for each in (q / _MODEL.head_size**0.5, k, v, weights)]
        model: Any = SimpleNamespace(window=None, attention=SimpleNamespace(logits_soft_cap=None))

        def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            scores = jnp.einsum("rhgqd,rhkd->rhgqk", q, k, precision="highest")
            return jnp.einsum(
                "rhgqk,rhkd->rhgqd", jax.nn.softmax(scores, where=visible), v, precision="highest"
            )

        def with_gradients(attend: attention.Attend, arrays: list[jax.Array]) -> list[jax.Array]:
            mixed, pull_back = jax.vjp(attend, *arrays[:3])
            return [each.astype(jnp.float32) for each in (mixed, *pull_back(arrays[3].astype(mixed.dtype)))]

        @jax.jit
        def worst_error(arrays: list[jax.Array], positions: jax.Array, ends: jax.Array) -> jax.Array:
            attend = attention.packed(positions, ends, kernel, model).full
            assert attend
            ours = with_gradients(attend, arrays)
            exact = with_gradients(plain, [each.astype(jnp.float32) for each in arrays])
            errors = [abs(a - b).max() / abs(b).max() for a, b in zip(ours, exact, strict=True)]
            return devices.replicated(jnp.stack(errors).max())

        inputs = devices.shard_batch((arrays, np.tile(positions, (rows, 1)), np.tile(ends, (rows, 1))))
        error = float(worst_error(*inputs))
    return {
        "kernel": kernel.value,
        "precision": precision,
        "error": error,
        "tolerance": _TOLERANCES[precision],
    }
