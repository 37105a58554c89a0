"""GRPO on a tiny model: whole runs, and its loss against a plain one with no packing."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from posttrain.nn import attention, devices, models  # isort: skip  (it keeps JAX off the network)

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from analysis.runs.metric_names import guess_rule
from executor import UsageError
from executor.identity.graph import Graph
from posttrain import GrpoConfig, Lora, Sampling, grpo
from posttrain.train import update
from posttrain.train.on_policy import RolloutBatches
from tests.posttrain_tests import on_policy
from tests.posttrain_tests.histories import curve, history, results
from tests.posttrain_tests.on_policy import MAX_TOKENS, Echo, low_ids
from tests.posttrain_tests.stand_in import Context
from tests.posttrain_tests.test_resume import contents, on_two_hosts
from tests.posttrain_tests.tiny import write_rows
from tests.project import ROOT

# With these, a run uses every term of the loss.
EVERYTHING = {"beta": 0.3, "iterations": 2, "temperature": 0.7, "epsilon": 0.05, "epsilon_high": 0.1}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return on_policy.grpo_config(tmp_path_factory.mktemp("grpo"))


def values(run, name):
    return [value for _, value in curve(run.history, name)]


def rerun(bench, config, folder, **options):
    step = grpo(config).train
    return Context(folder, **options).run(step.function, bench.arguments(step))


def test_held_out_reward_rises_and_is_reported(bench, config):
    run = bench(grpo(replace(config, keep_best="eval/val/reward", steps=40)))
    result, rewards = run.eval.result, values(run.train, "eval/val/reward")
    assert (result["before"]["eval/val/reward"], result["eval/val/reward"]) == (rewards[0], rewards[-1])
    assert rewards[-1] > rewards[0] + 3 * result["eval/val/reward_stderr"]
    assert run.train.result["best_step"] == 10 * np.argmax(rewards)
    assert guess_rule(results(run.train.history)).goal.metric == "eval/val/reward"
    assert values(run.train, "train/reward") == values(run.train, "train/rewards/low_ids/mean")
    assert max(values(run.train, "train/sampling/sampling_logp_difference/max")) < 1e-4
    assert 0 < values(run.train, "train/completions/clipped_ratio")[0] < 0.9  # So every stop id counts.
    rows = list(map(json.loads, (run.eval.path / "per_example.jsonl").read_text().splitlines()))
    assert np.mean([row["eval/val/reward"] for row in rows]) == pytest.approx(rewards[-1])
    samples = json.loads((run.train.path / "samples.json").read_text())
    assert len(samples) == 6
    assert samples[0]["tuned_score"].startswith("reward ")
    assert (run.export.path / "adapter" / "adapter_model.safetensors").exists()


def test_a_run_stopped_after_every_step_ends_with_the_same_bits(bench, config, tmp_path):
    config = replace(config, steps=3, keep_every=2, eval_every=3, **EVERYTHING)
    alone, stopped = bench(grpo(config).train), rerun(bench, config, tmp_path, restless=True)
    assert stopped.attempts == 3
    assert contents(stopped.path) == contents(alone.path)
    assert results(stopped.history) == results(alone.history)


@eqx.filter_jit
def plain_logprobs(frozen, trained, tokens, temperature):
    model, positions = models.assemble(frozen, trained, "float32"), jnp.indices(tokens.shape)[1]
    causal = positions[:, :, None] >= positions[:, None, :]
    hidden, _ = model(tokens, attention.explicit(positions, positions, causal, model.architecture))
    every = jax.nn.log_softmax(model.logits(hidden[:, :-1]) / temperature)
    return jnp.take_along_axis(every, tokens[:, 1:, None], axis=-1)[..., 0]


@eqx.filter_jit
def plain_gradient(frozen, trained, tokens, weights, advantages, old, reference):
    def loss(trained):
        logprobs = plain_logprobs(frozen, trained, tokens, 0.7)
        ratio, distance = jnp.exp(logprobs - old), reference - logprobs
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.95, 1.1) * advantages)
        return (weights * (0.3 * ratio * (jnp.exp(distance) - distance - 1) - gain)).sum()

    return jax.value_and_grad(loss)(trained)


@pytest.fixture
def recorded(monkeypatch):
    """Lists the episodes of each step, and the weights and gradient of each update."""
    steps, updates = [], []
    batch_of, accumulate = RolloutBatches.batch_of, update.accumulate_gradients

    def record_step(self, episodes, *rest):
        steps.append(episodes)
        return batch_of(self, episodes, *rest)

    def record_update(frozen, trained, inputs, plan):
        gradient = accumulate(frozen, trained, inputs, plan)
        updates.append((frozen, jax.tree.map(jnp.copy, trained), gradient.grads, inputs))
        return gradient

    monkeypatch.setattr(RolloutBatches, "batch_of", record_step)
    monkeypatch.setattr(update, "accumulate_gradients", record_update)
    return steps, updates


@pytest.mark.parametrize(("loss", "masked"), [("dapo", True), ("dr_grpo", False), ("grpo", True)])
def test_loss_and_gradients_match_plain_ones(bench, config, tmp_path, recorded, loss, masked):
    """The run continues another, whose adapter the reference must include."""
    earlier = grpo(config).train
    bench(earlier)
    steps, updates = recorded
    del steps[:], updates[:]
    changes = {"loss": loss, "mask_truncated": masked, "scale_rewards": "group", "continue_from": earlier}
    run = rerun(bench, replace(config, steps=1, **EVERYTHING, **changes), tmp_path)
    [episodes], (frozen, start, *_) = steps, updates[0]
    assert len(updates[0][3].micro_batches) > 1

    tokens, mask = np.zeros((32, 64), int), np.zeros((32, 63))
    for n, episode in enumerate(episodes):
        tokens[n, : len(episode.tokens)] = episode.tokens
        mask[n, len(episode.question.tokens) - 1 : len(episode.tokens) - 1] = not (
            masked and episode.truncated
        )
    rewards = np.reshape(low_ids([each.turns[0].answer.tokens for each in episodes], [160] * 32), (4, 8))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    divisors = {
        "dapo": mask.sum(),
        "dr_grpo": 32 * MAX_TOKENS,
        "grpo": 32 * mask.sum(1, keepdims=True).clip(1),
    }
    losses = []
    with devices.use_mesh():
        old = plain_logprobs(frozen, start, tokens, 0.7)
        for _, trained, ours, _ in updates:
            given = mask / divisors[loss], advantages.reshape(-1, 1), old, old
            value, theirs = plain_gradient(frozen, trained, tokens, *given)
            losses.append(float(value))
            for our, their in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
                np.testing.assert_allclose(our, their, atol=1e-3 * np.abs(their).max())
    assert values(run, "train/loss") == [pytest.approx(np.mean(losses), abs=1e-5)]
    assert values(run, "train/clip_ratio/region_mean")[0] > 0
    assert values(run, "train/sampling/sampling_logp_difference/max")[0] < 1e-4


def test_flat_groups_cost_no_pass_and_a_flat_start_is_reported(bench, config, tmp_path, recorded, capsys):
    def late(completion_ids, trainer_state):
        return [(n % 2 if n < 8 else 0.1) * trainer_state.global_step for n in range(len(completion_ids))]

    run = rerun(bench, replace(config, rewards=[late], steps=2), tmp_path)
    (_, episodes), (first, second) = recorded[0], (each[3] for each in recorded[1])
    assert first.micro_batches == []
    said = [each.turns[0].answer.tokens for each in episodes]
    assert len(second.loss_inputs["above"]) == len(
        {(*s[:n],) for s in said[:8] for n in range(1, len(s) + 1)}
    )
    assert second.loss_inputs["above"].sum() == pytest.approx(
        sum(map(len, said[1:8:2])) / 2 / sum(map(len, said))
    )
    assert values(run, "train/frac_reward_zero_std") == [1, 0.75]
    printed = capsys.readouterr().out
    assert printed.count("the rewards are flat") == 1
    assert (
        f"reward 0{', truncated' * recorded[0][0][0].truncated}: {recorded[0][0][0].transcript()!r}"
        in printed
    )


@pytest.mark.slow
def test_a_batch_that_is_all_masked_changes_nothing(bench, config, tmp_path, capsys):
    model = on_policy.build_tiny_model(tmp_path / "model")
    config = replace(config, model=model, mask_truncated=True, steps=1, seed=3, batch_size=1, group_size=2)
    run = rerun(bench, config, tmp_path)
    assert values(run, "train/completions/clipped_ratio") == [1]
    assert values(run, "train/loss") == values(run, "train/grad_norm") == [0]
    assert "every answer was truncated" in capsys.readouterr().out


def test_an_episode_trains_only_the_models_own_tokens(bench, config, tmp_path, recorded):
    config = replace(config, environment=Echo, rewards=[], max_turns=3, max_tokens=12, steps=1)
    run = rerun(bench, config, tmp_path)
    [episodes], [(*_, inputs)] = recorded
    whole = [each for each in episodes if not each.truncated]
    assert {len(each.turns) for each in whole} == {2, 3}
    for episode in whole:
        example = episode.example()
        own = [token for turn in episode.turns for token in turn.answer.tokens]
        assert example.answers[0][example.is_scored].tolist() == own
        assert episode.question.chat.prompt[0]["content"].endswith(
            f"?\n\nYou have {len(episode.turns)} turns."
        )
        assert episode.completion[1] == {"role": "user", "content": f"That was {len(episode.turns[0].text)}."}
    lengths = np.reshape([each.length for each in episodes], (4, 8))
    rewards = np.reshape([each.environment.score() for each in episodes], (4, 8))
    above = (rewards - rewards.mean(axis=1, keepdims=True)).clip(0)
    assert inputs.loss_inputs["above"].sum() == pytest.approx((above * lengths).sum() / lengths.sum())
    assert values(run, "train/sampling/sampling_logp_difference/max")[0] < 1e-4
    assert values(run, "train/reward") == [
        np.mean([len("".join(each.environment.said)) for each in episodes])
    ]


@pytest.mark.slow
def test_a_kept_checkpoint_and_a_final_set_are_evaluated_like_training_does(bench, config, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", on_policy.prompt_rows(5, seed=1))
    config = replace(config, keep_every=2, lm_eval=GrpoConfig().lm_eval, adapter=None, lr=1e-3, beta=0.1)
    late = bench(
        grpo(replace(config, eval_every=8, checkpoint="step-2", final_evals={"test": test})).eval
    ).result
    during = bench(grpo(replace(config, val_data={"test": test})).train)
    at_once = bench(grpo(replace(config, checkpoint="step-2")).eval).result
    assert {name: late[name] for name in at_once if name != "before"} == pytest.approx(
        {name: value for name, value in at_once.items() if name != "before"}, abs=1e-4
    )
    assert late["before"]["eval/test/reward"] == values(during, "eval/test/reward")[0]
    assert late["eval/test/reward"] != late["before"]["eval/test/reward"]


SCRIPT = """
from executor import main
from posttrain import GrpoConfig, Holdout, Lora, grpo
from tests.posttrain_tests.on_policy import low_ids

main(grpo, GrpoConfig(rewards=[low_ids], **{fields!r}))
"""


@pytest.mark.slow
def test_a_killed_run_ends_like_one_left_alone(bench, config, tmp_path):
    config, store = replace(config, steps=24), tmp_path / "store"
    names = "model train_data holdout adapter lr batch_size max_tokens steps lm_eval"
    fields = {name: getattr(config, name) for name in names.split()}
    (tmp_path / "experiment.py").write_text(SCRIPT.format(fields=fields))
    command = [sys.executable, "experiment.py", "--store", store, "--json", "--workers", "1"]
    env = os.environ | {"STEPWELL_CHECKPOINT_SECONDS": "0", "PYTHONPATH": str(ROOT)}
    how = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **how) as driver:
        late = tuple(f"-step-{n}" for n in range(6, 24))
        while not any(path.name.endswith(late) for path in store.glob("train_grpo-*/*.work/checkpoints/*")):
            assert driver.poll() is None
            time.sleep(0.02)
        driver.send_signal(signal.SIGKILL)
    steps = json.loads(subprocess.run(command, check=True, **how).stdout)["steps"]
    [train], alone = [step for step in steps if step["function"] == "train_grpo"], bench(grpo(config).train)
    assert train["state"] == "done"
    assert contents(Path(train["path"])) == contents(alone.path)
    assert results(history(store, train["hash"])) == results(alone.history)


@pytest.mark.slow
def test_two_hosts_play_the_episodes_of_one_and_resume_with_the_same_bits(bench, config, tmp_path):
    rewards = [low_ids, on_policy.only_on_the_first_host]
    config = replace(
        config, rewards=rewards, environment=Echo, max_turns=2, episode_tokens=40, steps=2, beta=0.1
    )
    step = grpo(config).train
    one, (two, stopped) = bench(step), on_two_hosts(bench, {"grpo": step}, tmp_path)["grpo"]
    assert (stopped.attempts, contents(stopped.path)) == (2, contents(two.path))
    for name in ("train/reward", "train/grad_norm", "eval/val/reward"):
        assert values(two, name)[0] == pytest.approx(values(one, name)[0], rel=1e-3)


def test_only_what_changes_training_changes_its_hash(config):
    def hashes(**changes):
        pipeline = grpo(replace(config, **changes))
        return Graph().add([pipeline.tokenize, pipeline.train])

    data, train = hashes()
    for same in [{"rewards": (low_ids,)}, {"reward_weights": [1.0]}, {"epsilon": 0.1}, {"max_turns": 9}]:
        assert hashes(**same) == [data, train]
    for other in [{"rewards": [lambda **_: []]}, {"max_tokens": 7}, {"temperature": 0.9}, {"beta": 0.1}]:
        assert [ours == theirs for ours, theirs in zip(hashes(**other), [data, train], strict=True)] == [1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": []}, "rewards is not set"),
        ({"rewards": ["correct"]}, "Each of rewards must be a function"),
        ({"reward_weights": [1, 2]}, "a number for each of rewards"),
        ({"group_size": 1}, "at least 2"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"loss": "bnpo"}, "dapo, dr_grpo or grpo"),
        ({"adapter": Lora(dropout=0.1)}, "adapter.dropout must be 0"),
        ({"keep_best": "eval/val/loss"}, "one of eval/val/reward"),
        ({"num_generations": 4}, "Did you mean 'group_size'"),
        ({"sampling": Sampling(top_p=0.9)}, "shapes only the answers to `prompts`"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_runs(config, changes, message):
    with pytest.raises(UsageError, match=message):
        grpo(GrpoConfig(**vars(config) | changes))
