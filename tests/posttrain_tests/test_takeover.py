"""A change to the evaluation scores an earlier run's weights, and trains no step again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from executor import Checkpoint, EarlierWork
from posttrain import Holdout, dpo
from tests.posttrain_tests.histories import curve
from tests.posttrain_tests.stand_in import Context
from tests.project import ROOT

ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def configs(variants):
    """The second has another set under one name, the same set under the other, and no suite."""
    before = replace(variants["named_sets"], steps=6, eval_every=1, keep_every=4)
    sets = {"near": before.val_data["near"], "far": before.val_data["near"]}
    return before, replace(before, val_data=sets, lm_eval=None, eval_every=3)


def taken_over(bench, config, earlier, folder, watched=None):
    ctx, step = Context(folder), dpo(config).train
    ctx.earlier = replace(earlier, watched=watched)
    return ctx.run(step.function, bench.arguments(step))


def steps_of(run, metric):
    return [step for step, _ in curve(run.history, metric)]


def trained_steps(run, old):
    return [
        step
        for step, seconds in curve(run.history, "time/step")
        if (step, seconds) not in curve(old.history, "time/step")
    ]


def assert_agrees(run, fresh):
    for metric in ("train/loss", "eval/near/loss", "eval/far/loss"):
        expected = dict(curve(fresh.history, metric))
        assert dict(curve(run.history, metric)) == pytest.approx(
            {n: expected[n] for n in steps_of(run, metric)}, abs=1e-4
        )
    for folder in (".", "checkpoints/step-4"):
        ours, theirs = (load_file(each.path / folder / ADAPTER) for each in (run, fresh))
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)
    assert run.result == fresh.result


def test_a_finished_run_is_scored_at_its_checkpoints_unless_halving_needs_a_new_curve(
    bench, configs, tmp_path
):
    old, fresh = bench([dpo(configs[0]).train, dpo(replace(configs[1], eval_every=1)).train])
    earlier = EarlierWork(old, [], old.history, {}, None)
    run = taken_over(bench, configs[1], earlier, tmp_path / "plain")
    assert_agrees(run, fresh)
    assert (trained_steps(run, old), steps_of(run, "train/loss")) == ([], [1, 2, 3, 4, 5, 6])
    assert (steps_of(run, "eval/near/loss"), steps_of(run, "eval/far/loss")) == ([0, 3, 4, 6], [0, 4, 6])
    assert not steps_of(run, "lm_eval/macro_loss")

    for name, trained in [("near", 0), ("far", 6)]:
        halved = taken_over(bench, configs[1], earlier, tmp_path / name, watched=f"eval/{name}/loss")
        assert (len(trained_steps(halved, old)), steps_of(halved, f"eval/{name}/loss")) == (
            trained,
            [0, 3, 6],
        )


def test_a_stopped_run_goes_on_from_its_checkpoint(bench, configs, tmp_path):
    old, fresh = bench([dpo(configs[0]).train, dpo(replace(configs[1], eval_every=1)).train])
    saved = [("step-4", Checkpoint(4, old.path / "checkpoints/step-4"))]
    earlier = EarlierWork(None, saved, [row for row in old.history if row["_step"] <= 4], {}, None)
    run = taken_over(bench, configs[1], earlier, tmp_path)
    assert_agrees(run, fresh)
    assert trained_steps(run, old) == [5, 6]


def test_a_run_on_other_tokens_is_not_taken_over(bench, config, tmp_path):
    old = bench(dpo(config).train)
    other = replace(config, holdout=Holdout(fraction=0.5))
    run = taken_over(bench, other, EarlierWork(old, [], old.history, {}, None), tmp_path)
    assert trained_steps(run, old) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("keep_best", "matters"),
    [
        (None, set()),
        ("eval/val/loss", {"data.validation.*", "training.eval_every"}),
        ("lm_eval/macro_bpb", {"suites", "training.eval_every"}),
    ],
)
def test_what_chooses_the_best_checkpoint_is_not_incidental(config, keep_best, matters):
    step = dpo(replace(config, keep_best=keep_best)).train
    evaluation = {"data.validation.*", "suites", "training.eval_every"}
    assert evaluation - set(step.function.incidental(step.arguments)) == matters


@pytest.mark.parametrize(("store", "steps"), [("finished", 8), ("stopped", 3)])
def test_a_run_of_the_first_release_is_taken_over(project, store, steps):
    shutil.copytree(ROOT / "tests/fixtures/format-1-posttrain", project.folder, dirs_exist_ok=True)
    project.env = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    run = project.run("--store", store, "lm_eval.text=text.jsonl").steps
    work = Path(run["train_dpo"]["path"] + ".work")
    assert f"Took over {steps} steps" in (work / "log.txt").read_text()
    history = list(map(json.loads, (work / "history.jsonl").read_text().splitlines()))
    assert [step for step, _ in curve(history, "eval/val/loss") if step % 2 == 0] == [0, 2, 4, 6, 8]
    assert run["evaluate"]["result"]["eval/val/loss"] == pytest.approx(0.6820, abs=1e-4)
    assert "lm_eval/text/bpb" in run["evaluate"]["result"]
