import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from executor import RunFailed, Source, UsageError, run
from posttrain import dpo, evaluate, folders
from tests.posttrain_tests.histories import curve, history, results
from tests.posttrain_tests.tiny import CHATML, EOS, TURN_END


def read(file):
    return json.loads(file.read_text())


@pytest.mark.parametrize("name", ["lora", "full"])
def test_training_starts_at_ln_2_and_learns(runs, store, name):
    rows = history(store, runs[name].train.hash)
    assert curve(rows, "train/loss")[0] == (1, pytest.approx(math.log(2), abs=1e-5))
    assert [step for step, _ in curve(rows, "train/loss")] == list(range(1, 9))
    assert curve(rows, "eval/val/pairs") == [(step, 8) for step in (0, 2, 4, 6, 8)]
    assert runs[name].train.result == {"steps": 8}

    final = runs[name].eval.result
    assert final["before"]["eval/val/loss"] == pytest.approx(math.log(2))
    assert final["eval/val/loss"] == curve(rows, "eval/val/loss")[-1][1] < 0.65
    assert final["eval/val/dpo_accuracy"] > 0.7


def test_a_run_logs_the_promised_metrics(runs, store):
    logged = {name for row in history(store, runs["lora"].train.hash) for name in row}
    both = [
        "loss",
        *(
            f"dpo_{x}"
            for x in ("accuracy", "chosen_reward", "rejected_reward", "margin_policy", "margin_ref")
        ),
    ]
    assert logged >= {f"train/{name}" for name in (*both, "lr", "grad_norm")}
    assert logged >= {f"eval/val/{name}" for name in (*both, "loss_stderr", "pairs")}
    assert logged >= {"time/load", "time/compile", "time/eval", "throughput/tokens_per_second"}


def test_another_learning_rate_beta_or_seed_compiles_nothing(runs, store):
    seconds = [
        curve(history(store, runs[name].train.hash), "time/compile")[0][1] for name in ("lora", "swept")
    ]
    assert min(seconds) == 0


def test_each_named_validation_set_is_evaluated_whole(runs):
    result = runs["named_sets"].eval.result
    assert (result["eval/near/pairs"], result["eval/far/pairs"]) == (7, 3)
    assert runs["named_sets"].tokenize.result["fingerprints"].keys() == {"near", "far"}


def test_a_named_reference_replaces_the_starting_model_as_reference_only(runs):
    own, other = (runs[name].eval.result["before"] for name in ("lora", "other_reference"))
    assert other["eval/val/dpo_margin_policy"] == pytest.approx(own["eval/val/dpo_margin_policy"], abs=1e-4)
    assert other["eval/val/dpo_margin_ref"] != pytest.approx(own["eval/val/dpo_margin_ref"], abs=0.01)


def test_a_smoke_run_takes_five_steps_and_exports(runs):
    assert runs["smoke"].train.result["steps"] == 5
    assert (runs["smoke"].export.path / "merged" / "model.safetensors").exists()


def test_the_merged_model_is_the_base_plus_the_adapter_in_float32(runs, config):
    out = runs["lora"].export.path
    base, merged = (
        load_file(folder / "model.safetensors") for folder in (Path(config.model), out / "merged")
    )
    adapter = load_file(out / "adapter" / "adapter_model.safetensors")
    assert merged.keys() == base.keys()
    for name, weight in merged.items():
        expected = base[name]
        if "_proj" in name:
            a, b = (adapter[f"base_model.model.{name[:-7]}.lora_{side}.weight"] for side in "AB")
            assert np.abs(b).max() > 0
            expected = expected + 9 / 6 * b @ a
        assert weight.dtype == np.float32
        np.testing.assert_allclose(weight, expected, atol=1e-6)
    described = read(out / "adapter" / "adapter_config.json")
    assert (described["r"], described["lora_alpha"], len(described["target_modules"])) == (6, 9, 7)


@pytest.mark.parametrize(("name", "written"), [("lora", ["adapter", "merged"]), ("full", ["merged"])])
def test_an_export_can_be_served_as_a_chat_model(runs, name, written):
    out = runs[name].export.path
    assert sorted(folder.name for folder in out.iterdir()) == written
    for folder in out.iterdir():
        assert read(folder / "tokenizer_config.json")["chat_template"] == CHATML
        assert read(folder / "generation_config.json")["eos_token_id"] == [TURN_END, EOS]
        assert (folder / "tokenizer.json").exists()


def test_evaluating_afresh_agrees_with_the_last_validation(runs, config, store):
    lora, full, named = runs["lora"], runs["full"], runs["named_sets"]
    on_val = {"data": lora.tokenize, "reference": lora.reference}
    on_new = {"data": named.tokenize, "reference": named.reference}
    of_lora, of_full, new_by_export, new_by_run = run(
        [
            evaluate(model=lora.export, **on_val).options(resources=config.resources),
            evaluate(model=full.export, **on_val).options(resources=config.resources),
            evaluate(model=lora.export, **on_new).options(resources=config.resources),
            evaluate(model=Source(config.model), run=lora.train, **on_new).options(
                resources=config.resources
            ),
        ],
        store=store,
    )
    for fresh, known in [(of_lora, lora.eval), (of_full, full.eval), (new_by_run, new_by_export)]:
        ours, theirs = (step.result | {"before": 0} for step in (fresh, known))
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_devices_and_micro_batches_change_the_result_by_rounding_only(runs, config, store, tmp_path):
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    shutil.copytree(store, tmp_path / "store")
    train = dpo(replace(config, micro_batch=32)).train.options(env=env)
    train = run(train, store=tmp_path / "store", force=["train_dpo"])
    shapes = [read(step.path / "profile.json")["training"] for step in (train, runs["lora"].train)]
    assert (shapes[0]["rows"], shapes[1]["rows"]) == (4, 1)
    assert shapes[0]["length"] < shapes[1]["length"]

    ours, theirs = (results(history(each, train.hash)) for each in (tmp_path / "store", store))
    for values in (ours, theirs):
        del values["train/dpo_accuracy"][0]  # the first batch is a tie, which rounding decides
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-3, err_msg=name)


def test_a_loss_that_is_not_finite_fails_the_run_and_names_the_step(runs, config, store):
    with pytest.raises(RunFailed, match=r"train/\w+ is (nan|inf) at step 2"):
        run(dpo(replace(config, lr=1e38)).train, store=store)


def test_large_models_are_written_in_shards_that_read_back(config, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_SHARD_BYTES", 30_000)
    folders.write_merged(tmp_path, Path(config.model), None)
    files = folders.weight_files(tmp_path)
    found = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 1
    np.testing.assert_equal(found, load_file(Path(config.model) / "model.safetensors"))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "mamba"}, "'mamba' is not supported"), ({"vocab_size": 50}, "another vocabulary")],
)
def test_a_model_that_would_give_wrong_results_is_refused(runs, config, tmp_path, change, message):
    folder = shutil.copytree(config.model, tmp_path / "model")
    folders.write_json(folder / "config.json", read(folder / "config.json") | change)
    with pytest.raises(UsageError, match=message):
        folders.check_model(folder, runs["lora"].tokenize.path)
