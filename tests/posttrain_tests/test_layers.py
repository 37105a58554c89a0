"""The delta rule and grouped products against their definitions, gradients included."""

from unittest import mock

from posttrain.nn import devices, grouped  # isort: skip  (it keeps JAX off the network)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from posttrain.nn.delta_rule import gated_delta_rule


def assert_same_with_gradients(ours, defined, inputs, atol):
    def with_gradients(function, inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(jax.tree.map(lambda x: jnp.cos(jnp.arange(x.size)).reshape(x.shape), out))

    inputs = [each.astype(np.float32) for each in inputs]
    found, expected = (jax.jit(with_gradients, static_argnums=0)(each, inputs) for each in (ours, defined))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=1e-4), found, expected)


def test_the_chunked_delta_rule_restarts_anywhere_and_survives_repeated_keys_and_sharp_decay():
    rng, tokens = np.random.RandomState(0), 100
    q, k = rng.normal(size=(2, 2, tokens, 2, 5))
    g, beta = -rng.exponential(0.05, (2, tokens, 2, 3)), rng.uniform(size=(2, tokens, 2, 3))
    k[1], g[1], beta[1], g[0, 50:55] = k[1, 0], 0, 0.99, -60
    restarts = np.isin(np.arange(2 * tokens).reshape(2, -1), [7, 8, 32, 63, 99])

    def token_by_token(q, k, v, g, beta, state):
        def step(state, token):
            q, k, v, g, beta, restart = token
            state = jnp.where(restart[:, None, None, None, None], 0, jnp.exp(g)[..., None, None] * state)
            update = beta[..., None] * (v - jnp.einsum("rhgkv,rhk->rhgv", state, k))
            state += jnp.einsum("rhk,rhgv->rhgkv", k, update)
            return state, jnp.einsum("rhgkv,rhk->rhgv", state, q)

        state, out = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, g, beta, restarts)])
        return out.swapaxes(0, 1), state

    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    inputs = q, k, rng.normal(size=(2, tokens, 2, 3, 4)), g, beta, rng.normal(size=(2, 2, 3, 5, 4))
    assert_same_with_gradients(
        lambda *each: gated_delta_rule(*each[:5], restarts, each[5]), token_by_token, inputs, atol=1e-3
    )


@pytest.mark.parametrize("backend", ["cpu", "gpu", pytest.param("tpu", marks=pytest.mark.slow)])
def test_each_row_is_multiplied_by_its_own_matrix(backend, monkeypatch):
    # Only for the choice: Haliax still sees a CPU, and interprets the TPU's kernel.
    monkeypatch.setattr(grouped, "jax", mock.Mock(wraps=jax, default_backend=lambda: backend))
    sizes, rng = np.array([0, 300, 1, 0, 33, 8, 0], np.int32), np.random.RandomState(0)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    with devices.use_mesh():
        assert_same_with_gradients(
            lambda x, weights: grouped.grouped_product(x, grouped.Matrices.of(weights), jnp.asarray(sizes)),
            lambda x, weights: jnp.einsum("ri,roi->ro", x, weights[groups]),
            (rng.normal(size=(sizes.sum(), 40)), rng.normal(size=(len(sizes), 33, 40))),
            atol=1e-3,
        )
