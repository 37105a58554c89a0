"""The packed path against one plain forward pass for each sequence."""

from dataclasses import replace
from pathlib import Path

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from posttrain import Lora, dpo
from posttrain.data.token_cache import open_datasets
from posttrain.nn import attention, devices, logprobs, models
from posttrain.objectives.losses import CrossEntropy, Preference
from posttrain.planning.bin_packing import Shape
from posttrain.planning.packing import pack
from posttrain.train import update
from posttrain.train.optimizer import Optimizer
from tests.posttrain_tests.tiny import execution_plan

INDICES = np.arange(6)
OBJECTIVE = Preference(np.ones((6, 2)), np.random.RandomState(0).normal(-40, 3, (6, 2)), beta=0.2)


@pytest.fixture(scope="module", autouse=True)
def mesh():
    with devices.use_mesh():
        yield


@pytest.fixture(scope="module")
def examples(config, bench):
    return open_datasets(bench(dpo(config).tokenize).path)["train"]


@pytest.fixture(scope="module")
def batch(examples):
    return [examples[member] for member in INDICES]


def policy(config, lora):
    model = models.load(Path(config.model), "float32")
    if not lora:
        return None, model
    rng = np.random.RandomState(0)
    adapters = models.init_adapters(model, Lora(6, 9), np.asarray(0, np.uint32))
    return model, jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape).astype(np.float32), adapters)


@pytest.fixture(scope="module", params=[True, False], ids=["lora", "full"])
def plain(request, config, batch):
    """Whether it is LoRA, then the loss, log-probs and gradient from causal attention and whole logits."""
    frozen, trained = policy(config, request.param)
    tokens, scored = np.zeros((12, 64), int), np.zeros((12, 64), bool)
    for row, (prompt, answer) in enumerate(
        (each.prompt, answer) for each in batch for answer in each.answers
    ):
        tokens[row, : len(prompt) + len(answer)] = [*prompt, *answer]
        scored[row, len(prompt) : len(prompt) + len(answer)] = True

    def loss(trained):
        model = models.assemble(frozen, trained, "float32")
        positions, causal = np.indices(tokens.shape)[1], np.tri(64, dtype=bool)[None].repeat(12, axis=0)
        context = attention.explicit(positions, positions, jnp.asarray(causal), model.architecture)
        logits = model.logits(model(tokens, context)[0])
        each = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], axis=-1)[..., 0]
        sums = (each * scored[:, 1:]).sum(axis=1).reshape(6, 2)
        gain = sums - OBJECTIVE.reference
        return jnp.log1p(jnp.exp(-0.2 * (gain[:, 0] - gain[:, 1]))).mean(), sums

    (value, sums), grads = eqx.filter_jit(jax.value_and_grad(loss, has_aux=True))(trained)
    return request.param, value, sums, grads


def gradient(frozen, trained, batch, how, order=INDICES, dropout_seed=None):
    micro_batches = pack([batch[n] for n in order], how.training)
    return update.accumulate_gradients(
        frozen,
        trained,
        update.GradientInputs(micro_batches, OBJECTIVE.loss, OBJECTIVE.loss_inputs(order), 2, dropout_seed),
        how,
    )


@pytest.mark.parametrize(
    "how",
    [execution_plan(lanes=2, recomputes=False), execution_plan(Shape(2, 304, 97, shared=False))],
    ids=["trees in two lanes", "segments, recomputed"],
)
def test_packed_logprobs_loss_and_gradients_match_the_plain_ones(config, batch, plain, how, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", 80 * 330)  # one chunk for the tree, two for segments
    lora, loss, sums, grads = plain
    packed = gradient(*policy(config, lora), batch, how)
    np.testing.assert_allclose(packed.logprobs, sums, atol=1e-4)
    assert OBJECTIVE.metrics(INDICES, packed.logprobs)["loss"] == pytest.approx(float(loss), abs=1e-5)
    for ours, theirs in zip(jax.tree.leaves(packed.grads), jax.tree.leaves(grads), strict=True):
        assert np.abs(theirs).max() > 0
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_dropout_follows_the_seed_and_step_and_not_the_packing(config, batch):
    def found(rate=0.3, seed=0, step=1, order=INDICES):
        return gradient(
            frozen, trained, batch, execution_plan(), order, update.DropoutSeed.of(rate, seed, step)
        ).logprobs

    frozen, trained = policy(config, lora=True)
    together = found()
    np.testing.assert_allclose([found(order=INDICES[n : n + 1])[0] for n in INDICES], together, atol=1e-4)
    for other in (found(rate=0), found(seed=1), found(step=2)):
        assert np.abs(other - together).min() > 1e-4


def test_bfloat16_stays_close_and_gives_float32_logprobs(config, examples):
    frozen, trained = policy(config, lora=True)
    full, half = (
        logprobs.score_set(frozen, trained, examples, execution_plan(precision=dtype))
        for dtype in ("float32", "bfloat16")
    )
    assert 0 < np.abs(full - half).max() < 0.3
    assert (half != half.astype(jnp.bfloat16)).any()


def test_scoring_resumes_after_any_pass_with_the_same_bits_and_no_pass_repeated(
    config, examples, monkeypatch
):
    monkeypatch.setattr(logprobs, "SCORING_BATCH", 16)
    job = *policy(config, lora=True), examples, execution_plan(lanes=2)
    whole, pieced = logprobs.unscored(examples), logprobs.unscored(examples)
    micro_batches = len(list(logprobs.score_into(whole, *job)))
    for _ in range(micro_batches):
        next(logprobs.score_into(pieced, *job))
    assert micro_batches > 3
    assert (whole < 0).all()
    np.testing.assert_array_equal(pieced, whole)


def test_an_update_is_adamw_on_the_clipped_gradient_and_spares_norms_and_biases_from_decay(config):
    def tree(seed):
        rng = np.random.RandomState(seed)
        axes = [("mlp", "embed"), ("layer", "embed"), ("kv_head", "head_size")]
        return [hax.named(jnp.asarray(rng.normal(size=(3, 4)), jnp.float32), each) for each in axes]

    theirs = optax.chain(
        optax.clip_by_global_norm(2),
        optax.adamw(0.1, 0.8, 0.9, 0.01, weight_decay=0.5, mask=[True, False, False]),
    )
    weights = jax.tree.leaves(tree(0))
    changes = {
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 0.01,
        "max_grad_norm": 2,
        "weight_decay": 0.5,
    }
    optimizer = Optimizer(dpo(replace(config, **changes)).train.arguments["training"])
    state, their_state = optimizer.init(tree(0)), theirs.init(weights)
    for seed in (1, 2, 3):
        state, norm = optimizer.apply(state, tree(seed), lr=0.1)
        changes, their_state = theirs.update(jax.tree.leaves(tree(seed)), their_state, weights)
        weights = optax.apply_updates(weights, changes)
        assert norm == pytest.approx(float(optax.tree.norm(tree(seed))))
    for ours, expected in zip(jax.tree.leaves(state.trained), weights, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_adapters_start_as_in_peft_on_all_linear_layers(config):
    base = models.load(Path(config.model), "float32")
    weights = models.to_hf_weights(models.init_adapters(base, Lora(6, 9), np.asarray(0, np.uint32)))
    tensors = {name: weights.read(name) for name in weights.shapes}
    assert len(tensors) == 2 * 7 * 2
    for name, tensor in tensors.items():
        bound = tensor.shape[1] ** -0.5 if "lora_A" in name else 0
        assert 0.9 * bound <= np.abs(tensor).max() <= bound


@pytest.mark.parametrize("at_once", [0, 2**27], ids=["a layer at a time", "whole stacks"])
def test_a_loaded_model_gives_back_the_tensors_of_its_file(config, at_once, monkeypatch):
    monkeypatch.setattr(models, "_MAX_GATHER_BYTES", at_once)
    weights = models.to_hf_weights(models.load(Path(config.model), "float32"))
    found = {name: weights.read(name) for name in weights.shapes}
    np.testing.assert_equal(found, load_file(Path(config.model) / "model.safetensors"))


def test_metrics_follow_their_definitions():
    objective = Preference(np.ones((2, 2)), np.array([[-10.0, -12.0], [-5.0, -5.0]]), beta=0.5)
    losses = np.log1p(np.exp([-2.0, 1.0]))
    assert objective.eval_metrics(np.array([[-9.0, -15.0], [-7.0, -5.0]])) == pytest.approx(
        {
            "loss": losses.mean(),
            "loss_stderr": np.ptp(losses) / 2,
            "dpo_accuracy": 0.5,
            "dpo_chosen_reward": -0.25,
            "dpo_rejected_reward": -0.75,
            "dpo_margin_policy": 2.0,
            "dpo_margin_ref": 1.0,
            "pairs": 2,
        }
    )


def test_likelihood_is_a_mean_over_tokens_and_bits_per_byte_one_over_bytes():
    objective, found = CrossEntropy(np.array([1, 3]), text_bytes=10), np.array([[-2.0], [-4.0]])
    assert objective.eval_metrics(found) == pytest.approx({"loss": 1.5, "bpb": 0.6 / np.log(2)})
    assert objective.loss(found, objective.loss_inputs(np.arange(2))).sum() == 1.5
