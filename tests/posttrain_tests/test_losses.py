"""The preference losses, users' functions and optimizers. scripts/check_losses.py compares with TRL."""

import math
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from executor import Source, UsageError
from executor.config.overrides import override
from executor.identity.graph import Graph
from posttrain import DpoConfig, Lora, SftConfig, dpo, evaluate
from posttrain.objectives.losses import CrossEntropy, Preference
from posttrain.objectives.preferences import FORMULAS
from posttrain.settings import LOSSES
from tests.posttrain_tests.histories import curve
from tests.posttrain_tests.stand_in import Context
from tests.posttrain_tests.tiny import build_tiny_model

# The first pair's log-ratios are 1 and -3, over 2 and 4 tokens.
LENGTHS, REFERENCE = np.array([[2, 4], [6, 1]]), np.array([[-3.0, -5.0], [-9.0, -2.0]])
LOGPROBS = np.array([[-2.0, -8.0], [-10.0, -1.0]])


def logistic(x):
    return math.log1p(math.exp(-x))


def log_odds(logprob):
    return logprob - math.log(1 - math.exp(logprob))


def squared(pair):
    return (pair.chosen - pair.ref_chosen - pair.rejected + pair.ref_rejected - 1) ** 2


def longer(pair):
    return pair.chosen_length > pair.rejected_length


def objective(reference=REFERENCE, metrics=(), **settings):
    return Preference(LENGTHS, reference, 0.2, DpoConfig(**settings).loss_settings(), metrics)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss": "sigmoid"}, logistic(0.8)),
        ({"label_smoothing": 0.1}, 0.9 * logistic(0.8) + 0.1 * logistic(-0.8)),
        ({"loss": "robust", "label_smoothing": 0.1}, (0.9 * logistic(0.8) - 0.1 * logistic(-0.8)) / 0.8),
        ({"loss": "hinge"}, 0.2),
        ({"loss": "ipo"}, (1.25 - 2.5) ** 2),
        ({"loss": "sigmoid_norm"}, logistic(0.25)),
        ({"loss": "apo_zero"}, 1 / (1 + math.exp(0.2)) + 1 / (1 + math.exp(0.6))),
        ({"loss": "simpo", "simpo_gamma": 1}, logistic(0.2 - 1)),
        ({"loss": "orpo"}, 2 / 4 + 0.2 * logistic(log_odds(-1) - log_odds(-2))),
        ({"loss": ["sigmoid", "sft"], "loss_weights": [1, 3]}, logistic(0.8) + 3 * 2 / 4),
        ({"loss": {squared: 2, "hinge": 1}}, 2 * 9 + 0.2),
    ],
)
def test_a_loss_follows_its_formula_in_training_and_in_metrics(settings, expected):
    given = objective(**settings)
    shares = jax.jit(given.loss)(LOGPROBS, given.loss_inputs(np.arange(2)))
    assert 2 * shares[0] == pytest.approx(expected, abs=1e-5)
    assert given.eval_metrics(LOGPROBS)["loss"] == pytest.approx(float(shares.sum()), abs=1e-5)


def test_every_named_loss_has_a_formula():
    assert tuple(FORMULAS) == LOSSES


def test_orpo_stays_finite_for_a_certain_answer():
    given = objective(None, loss="orpo")
    value, grads = jax.value_and_grad(lambda x: given.loss(x, given.loss_inputs(np.arange(2))).sum())(
        0 * LOGPROBS
    )
    assert np.isfinite([value, *grads.ravel()]).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda pair: pair.chosen.mean(), "Leave out the mean"),
        (lambda pair: pair.chosen - pair.chosen.mean(), "depends on the other pairs"),
        (squared, "no reference"),
    ],
)
def test_a_function_that_cannot_be_trained_is_refused(function, message):
    with pytest.raises(UsageError, match=message):
        objective(None, loss=function).eval_metrics(LOGPROBS)


def test_functions_add_metrics_but_replace_none():
    found = objective(metrics=[longer, lambda pair: {"worst": pair.chosen.min()}]).eval_metrics(LOGPROBS)
    assert (found["longer"], found["worst"]) == (0.5, -10)
    per_token = CrossEntropy(LENGTHS[:, 0], user_metrics=[lambda each: {"nll": -each.logprob / each.length}])
    assert per_token.eval_metrics(LOGPROBS[:, :1])["nll"] == pytest.approx((1 + 10 / 6) / 2)
    with pytest.raises(UsageError, match="cannot be called 'loss'"):
        objective(metrics=[lambda pair: {"loss": 0}]).eval_metrics(LOGPROBS)


def test_spellings_of_one_loss_hash_alike(config):
    def hash(*texts, **changes):
        return Graph().add([dpo(override(replace(config, **changes), *texts)).train])[0]

    assert hash() == hash(loss=["sigmoid"], simpo_gamma=2, decay_fraction=0.5) != hash(loss="ipo")
    listed = hash({"loss": "[sigmoid, sft]", "loss_weights": "[1, 0.5]"})
    assert listed == hash({"loss": "{sft: 0.5, sigmoid: 1}"}) == hash(loss={"sigmoid": 1, "sft": 0.5})
    assert hash({"loss": f"{__name__}:squared", "optimizer": "optax:lion"}) == hash(
        loss=squared, optimizer=optax.lion
    )
    with pytest.raises(UsageError, match="cannot import the function optax:loin"):
        hash({"loss": "optax:loin"})


@pytest.mark.parametrize(
    "change",
    [
        {"loss": "kto"},
        {"loss": []},
        {"loss_weights": [1, 2]},
        {"label_smoothing": 0.5},
        {"label_smoothing": 0.1, "loss": "ipo"},
        {"reference_free": True},
        {"optimizer": optax.sgd(0.1)},
        {"adam_beta2": 0.95, "optimizer": optax.lion},
        {"adam_beta1": 1},
        {"min_lr_ratio": 2},
        {"metrics": longer},
        {"continue_checkpoint": "best"},
    ],
    ids="-".join,
)
def test_an_unsound_setting_is_refused_by_name(config, change):
    with pytest.raises(UsageError, match=next(iter(change))):
        dpo(replace(config, **change))


@pytest.mark.parametrize(
    ("kind", "theirs", "ours"),
    [(DpoConfig, "learning_rate", "lr"), (SftConfig, "lora_r", "adapter.rank"), (Lora, "r", "rank")],
)
def test_another_tools_name_for_a_field_gets_ours(kind, theirs, ours):
    for build in (lambda: kind(**{theirs: 1}), lambda: override(kind, {theirs: "1"})):
        with pytest.raises(UsageError, match=f"Did you mean '{ours}'"):
            build()


def test_a_loss_with_no_reference_schedules_none_and_is_what_evaluation_reports(bench, config):
    pipeline = dpo(replace(config, loss="simpo", beta=2, metrics=[longer], lm_eval=None))
    assert "reference_logprobs" not in str(pipeline.eval.arguments) + str(pipeline.train.arguments)
    run = bench(pipeline)
    result = run.eval.result
    margin = result["eval/val/dpo_chosen_reward"] - result["eval/val/dpo_rejected_reward"]
    assert logistic(margin - 0.5) <= result["eval/val/loss"] < result["before"]["eval/val/loss"] - 0.1
    assert result["eval/val/loss"] == curve(run.train.history, "eval/val/loss")[-1][1]
    assert result["eval/val/longer"] == curve(run.train.history, "eval/val/longer")[-1][1]

    direct = evaluate(Source(config.model), pipeline.tokenize, run=pipeline.train, beta=2)
    assert bench(direct).result["eval/val/loss"] == result["eval/val/loss"]


def adam_on_matrices(lr):
    def check(weights):
        assert weights["model.layers.1.self_attn.q_proj.lora_B.weight"].shape == (48, 6)
        return True

    return optax.masked(optax.adam(lr), check)


def test_a_users_loss_and_optimizer_train_and_resume_like_the_built_in_ones(
    bench, config, finished, tmp_path
):
    def own(pair):
        return -jax.nn.log_sigmoid(
            pair.beta * (pair.chosen - pair.ref_chosen - pair.rejected + pair.ref_rejected)
        )

    constant = {"steps": 3, "weight_decay": 0.1}
    step = dpo(replace(config, loss=own, optimizer=adam_on_matrices, **constant)).train
    ours = Context(tmp_path, restless=True).run(step.function, bench.arguments(step))
    theirs = finished("lora", **constant).train
    for metric in ("train/loss", "eval/val/loss"):
        np.testing.assert_allclose(curve(ours.history, metric), curve(theirs.history, metric), atol=1e-4)


def test_an_optimizer_with_a_prng_key_and_labelled_groups_resumes_exactly(bench, config, tmp_path):
    def noisy(lr):
        groups = {"every weight": optax.chain(optax.add_noise(0.01, 0.5, key=1), optax.sgd(lr, 0.9))}
        return optax.partition(groups, lambda weights: dict.fromkeys(weights, "every weight"))

    step = dpo(replace(config, optimizer=noisy, steps=2)).train
    resumed = Context(tmp_path, restless=True).run(step.function, bench.arguments(step))
    assert resumed.attempts == 2
    assert curve(resumed.history, "eval/val/loss") == curve(bench(step).history, "eval/val/loss")


@pytest.mark.parametrize("adapter", [Lora(6, 9, dropout=0.1), None], ids=["lora", "full"])
def test_a_continued_run_ends_like_one_that_never_stopped(bench, config, adapter):
    whole = replace(config, adapter=adapter, lr=1e-3, warmup=0, decay="constant", steps=8, keep_every=5)
    first = dpo(replace(whole, steps=3))
    from_end = replace(whole, steps=5, continue_from=first.train)
    from_kept = replace(whole, steps=3, continue_from=dpo(whole).train, continue_checkpoint="step-5")
    name = "adapter_model.safetensors" if adapter else "model.safetensors"
    expected = bench(dpo(whole))
    for rest in bench([dpo(from_end), dpo(from_kept)]):
        weights = load_file(rest.train.path / name)
        for key, tensor in load_file(expected.train.path / name).items():
            np.testing.assert_allclose(weights[key], tensor, atol=2e-5)
        assert rest.eval.result["before"] == pytest.approx(expected.eval.result["before"], abs=1e-4)


def test_a_run_cannot_be_continued_with_other_weights_or_another_optimizer(bench, config, tmp_path):
    earlier = dpo(config)
    for change, message in [
        ({"adapter": Lora(6, 12)}, "alpha 9"),
        ({"model": build_tiny_model(tmp_path, seed=1)}, "from another model"),
        ({"optimizer": optax.lion}, "another kind of optimizer"),
        ({"continue_from": earlier.export}, "no optimizer state"),
    ]:
        with pytest.raises(UsageError, match=message):
            bench(dpo(replace(config, **{"continue_from": earlier.train} | change)).train)
