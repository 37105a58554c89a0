import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from analysis import Run
from analysis.runs.examples import example_metrics, read_examples
from executor import Source, UsageError
from posttrain import Lora, Sampling, SftConfig, dpo, evaluate, export, generate, sft
from posttrain.data.token_cache import open_datasets, read_metadata
from posttrain.hf import folders, weights
from tests.posttrain_tests.histories import curve
from tests.posttrain_tests.stand_in import Context, Finished
from tests.posttrain_tests.tiny import CHATML, EOS, TURN_END, build_tiny_model, tiny_pairs, write_rows


def read(file):
    return json.loads(file.read_text())


def after(step):
    return {name: value for name, value in step.result.items() if name != "before"}


def at_step(run, step, prefixes=("eval/", "lm_eval/")):
    rows = [row for row in run.history if row["_step"] == step]
    return {name: value for row in rows for name, value in row.items() if name.startswith(prefixes)}


@pytest.mark.parametrize("name", ["lora", "full"])
def test_training_starts_at_ln_2_and_learns(finished, name):
    run = finished(name)
    rows = run.train.history
    assert curve(rows, "train/loss")[0] == (1, pytest.approx(math.log(2), abs=1e-5))
    assert [step for step, _ in curve(rows, "train/loss")] == list(range(1, 9))
    assert curve(rows, "eval/val/pairs") == [(step, 8) for step in (0, 2, 4, 6, 8)]
    assert run.train.result == {"steps": 8}

    final = run.eval.result
    assert final["before"]["eval/val/loss"] == pytest.approx(math.log(2))
    assert final["eval/val/loss"] == curve(rows, "eval/val/loss")[-1][1] < 0.65
    assert final["eval/val/dpo_accuracy"] > 0.7


def test_a_run_logs_the_promised_metrics(finished):
    logged = {name for row in finished("lora").train.history for name in row}
    rewards = ("accuracy", "chosen_reward", "rejected_reward", "margin_policy", "margin_ref")
    both = ["loss", *(f"dpo_{name}" for name in rewards)]
    assert logged >= {f"train/{name}" for name in (*both, "lr", "grad_norm")}
    assert logged >= {f"eval/val/{name}" for name in (*both, "loss_stderr", "pairs")}
    assert logged >= {"time/load", "time/compile", "time/eval", "throughput/tokens_per_second"}
    assert {name for name in logged if "words" in name} == {"lm_eval/words/loss", "lm_eval/words/bpb"}


def test_another_learning_rate_beta_or_seed_compiles_nothing(finished):
    runs = [finished("lora"), finished("swept")]
    assert min(curve(run.train.history, "time/compile")[0][1] for run in runs) == 0
    fewest, most = sorted(curve(run.train.history, "time/compilations")[0][1] for run in runs)
    assert fewest == 0 and most <= 3


def test_suites_are_scored_whenever_pairs_are_and_change_nothing_else(finished):
    with_suite, without = finished("lora").train, finished("lora", lm_eval=None).train
    steps, values = zip(*curve(with_suite.history, "lm_eval/macro_bpb"), strict=True)
    assert (steps, len(set(values))) == ((0, 2, 4, 6, 8), 5)
    assert at_step(with_suite, 8, ("eval/", "train/")) == at_step(without, 8, ("eval/", "train/", "lm_eval/"))


def test_each_named_validation_set_is_evaluated_whole(finished):
    run = finished("named_sets")
    assert (run.eval.result["eval/near/pairs"], run.eval.result["eval/far/pairs"]) == (7, 3)
    assert run.tokenize.result["fingerprints"].keys() == {"near", "far"}


def test_a_named_reference_replaces_the_starting_model_as_reference_only(finished, tmp_path):
    named = finished("lora", reference=build_tiny_model(tmp_path, seed=1), steps=2)
    own, other = (run.eval.result["before"] for run in (finished("lora"), named))
    assert other["eval/val/dpo_margin_policy"] == pytest.approx(own["eval/val/dpo_margin_policy"], abs=1e-4)
    assert other["eval/val/dpo_margin_ref"] != pytest.approx(own["eval/val/dpo_margin_ref"], abs=0.01)


def test_a_smoke_run_takes_five_steps_and_exports(finished):
    run = finished("lora", smoke=True)
    assert run.train.result["steps"] == 5
    assert (run.export.path / "merged" / "model.safetensors").exists()


def test_the_merged_model_is_the_base_plus_the_adapter_in_float32(finished, config):
    out = finished("lora").export.path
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
def test_an_export_can_be_served_as_a_chat_model(finished, name, written):
    out = finished(name).export.path
    assert sorted(folder.name for folder in out.iterdir()) == written
    for folder in out.iterdir():
        assert read(folder / "tokenizer_config.json")["chat_template"] == CHATML
        assert read(folder / "generation_config.json")["eos_token_id"] == [TURN_END, EOS]
        assert (folder / "tokenizer.json").exists()


@pytest.mark.parametrize("name", ["lora", "full"])
def test_evaluating_an_export_afresh_agrees_with_the_last_validation(bench, variants, name):
    run = dpo(variants[name])
    data = run.eval.arguments["data"]
    fresh = bench(evaluate(model=run.export, data=data, reference=run.reference))
    assert after(fresh) == pytest.approx(after(bench(run.eval)), abs=1e-4)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_final_evals_score_more_pairs_and_text_without_training_again(
    bench, finished, variants, name, tmp_path
):
    (tmp_path / "story").write_text("sun and star")
    seen = json.loads(Path(variants[name].train_data).read_text().splitlines()[0])
    test = write_rows(tmp_path / "test", [*tiny_pairs(7, 1), seen])
    more = dpo(replace(variants[name], final_evals={"test": test, "story": str(tmp_path / "story")}))
    result = bench(more.eval).result
    assert bench(more.train) is finished(name).train
    assert result["eval/val/loss"] == finished(name).eval.result["eval/val/loss"]
    assert (result["eval/test/pairs"], result["before"]["eval/test/loss"]) == (7, pytest.approx(math.log(2)))
    assert result["lm_eval/macro_bpb"] == (result["lm_eval/story/bpb"] + result["lm_eval/words/bpb"]) / 2

    lines = (bench(more.eval).path / "per_example.jsonl").read_text().splitlines()
    run = Run("", "", summary=result, examples=list(map(json.loads, lines)).copy)
    assert {"eval/test/loss", "eval/val/dpo_accuracy", "lm_eval/story/bpb"} <= example_metrics(run)
    for metric in example_metrics(run):
        assert read_examples(run, metric).mean == pytest.approx(result[metric], abs=1e-5)
    texts = [row["text"] for row in run.examples() if "eval/test/loss" in row]
    assert all(any(f"chosen: {pair['chosen']}" in text for text in texts) for pair in tiny_pairs(7, 1))

    exported = evaluate(more.export, more.eval.arguments["data"], more.eval.arguments["reference"])
    assert after(bench(exported)) == pytest.approx(after(bench(more.eval)), abs=1e-4)


def test_kept_checkpoints_can_be_evaluated_and_exported(bench, finished, variants):
    run, pipeline = finished("keeping").train, dpo(variants["keeping"])
    best, _ = min(curve(run.history, "lm_eval/words/bpb")[1:], key=lambda point: point[1])
    assert run.result["best_step"] == best < 8
    assert {folder.name for folder in (run.path / "checkpoints").iterdir()} == {"best", "step-4", "step-8"}

    for label, step in [("best", best), ("step-4", 4)]:
        chosen = dpo(replace(variants["keeping"], checkpoint=label))
        assert bench(chosen.train) is run
        assert after(bench(chosen.eval)) == at_step(run, step)
        fresh = evaluate(chosen.export, chosen.eval.arguments["data"], chosen.reference)
        assert after(bench(fresh)) == pytest.approx(at_step(run, step), abs=1e-4)
    with pytest.raises(UsageError, match="It kept best, step-4, step-8"):
        bench(export(Source(variants["keeping"].model), pipeline.train, "step-5"))


def test_a_range_of_steps_is_traced_and_trains_as_it_would_have(bench, finished, variants, tmp_path):
    step = dpo(replace(variants["lora"], profile_steps=(2, 3))).train
    traced = Context(tmp_path).run(step.function, bench.arguments(step))
    [trace] = traced.path.glob("trace/host-0/**/*.xplane.pb")
    assert b"step_num" in trace.read_bytes()
    assert at_step(traced, 8) == at_step(finished("lora").train, 8)


def test_in_bfloat16_with_dropout_on_some_layers_the_first_loss_is_still_ln_2(bench, config, tmp_path):
    adapter = Lora(6, 9, dropout=0.3, target_modules=("v_proj", "q_proj"))
    pipeline = dpo(replace(config, adapter=adapter, precision="bfloat16"))
    run = bench(pipeline)
    described = read(run.export.path / "adapter" / "adapter_config.json")
    assert (described["lora_dropout"], described["target_modules"]) == (0.3, ["q_proj", "v_proj"])
    assert run.eval.result["eval/val/loss"] < 0.69

    # A deep model's reference is off by about this much, and a tiny one's is not.
    rounded = shutil.copytree(run.reference.path, tmp_path / "reference")
    for file in (rounded / "scores").iterdir():
        np.save(file, np.load(file) + np.float32([0.1, 0]))
    arguments = bench.arguments(pipeline.train) | {"reference": Finished(rounded)}
    losses = curve(Context(tmp_path).run(pipeline.train.function, arguments).history, "train/loss")
    assert (
        losses[0][1] == curve(run.train.history, "train/loss")[0][1] == pytest.approx(math.log(2), abs=1e-9)
    )


def test_fine_tuning_raises_the_likelihood_of_answers_and_dpo_starts_from_its_export(bench, config):
    shared = {
        name: getattr(config, name) for name in ("model", "train_data", "holdout", "adapter", "lr", "lm_eval")
    }
    tuned = sft(SftConfig(**shared, batch_size=4))
    first, second = bench([tuned, dpo(replace(config, model=tuned.export, steps=1))])
    result = first.eval.result
    assert result["eval/val/loss"] < result["before"]["eval/val/loss"] - 0.3

    # The chosen side is what was imitated, so DPO's reference must give it the loss that SFT ended with.
    val = open_datasets(second.tokenize.path)["val"]
    logprobs = np.load(second.reference.path / "scores" / f"reference-{val.digest[:32]}.npy")
    assert -logprobs[:, 0].sum() / val.answer_lengths[:, 0].sum() == pytest.approx(
        result["eval/val/loss"], abs=1e-4
    )


def test_samples_show_each_prompt_with_both_answers(bench, finished, variants, tmp_path):
    prompts, sampling = ("red cat?", "月 and the sun, one two three?"), Sampling(max_tokens=6)
    samples = read(finished("swept", prompts=prompts, sampling=sampling).generate.path / "samples.json")
    assert [list(sample) for sample in samples] == [["prompt", "base", "tuned"]] * 2
    assert tuple(sample["prompt"] for sample in samples) == prompts
    assert any(sample["base"] != sample["tuned"] for sample in samples)

    (tmp_path / "prompts").write_text("\r\n\r\n".join(prompts), encoding="utf-8-sig")
    untrained = dpo(replace(variants["lora"], lr=0, steps=1)).train
    again = generate(
        Source(variants["lora"].model), untrained, Source(tmp_path / "prompts"), sampling=sampling
    )
    assert read(bench(again).path / "samples.json") == [each | {"tuned": each["base"]} for each in samples]

    merged = dpo(variants["swept"]).export
    from_merged = generate(merged, untrained, list(prompts), sampling=sampling)
    assert read(bench(from_merged).path / "samples.json") == [
        each | {"base": each["tuned"]} for each in samples
    ]


def test_a_loss_that_is_not_finite_fails_the_run_and_names_the_step(finished):
    with pytest.raises(FloatingPointError, match=r"train/\w+ is (nan|inf) at step 2"):
        finished("lora", lr=1e38)


def test_large_models_are_written_in_shards_that_read_back(config, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_SHARD_BYTES", 30_000)
    folders.write_merged(tmp_path, Path(config.model), None)
    assert len(weights.weight_files(tmp_path)) > 1
    with weights.open_weights(tmp_path) as written:
        found = {name: written.read(name) for name in written.shapes}
    np.testing.assert_equal(found, load_file(Path(config.model) / "model.safetensors"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"rope_scaling": {"type": "dynamic"}}, "'dynamic' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"vocab_size": 50}, "different vocabulary"),
        ({"max_position_embeddings": 16}, "Set max_length=16"),
    ],
)
def test_a_model_that_would_give_wrong_results_is_refused(bench, config, tmp_path, change, message):
    folder = shutil.copytree(config.model, tmp_path / "model")
    folders.write_json(folder / "config.json", read(folder / "config.json") | change)
    with pytest.raises(UsageError, match=message):
        folders.check_model(folder, read_metadata(bench(dpo(config).tokenize).path))


def test_an_adapter_that_is_not_plain_lora_or_is_for_another_model_is_refused(
    bench, finished, config, tmp_path
):
    adapter = shutil.copytree(finished("lora").export.path / "adapter", tmp_path / "adapter")
    with pytest.raises(UsageError, match="for another model"):
        bench(export(Source(build_tiny_model(tmp_path / "wide", intermediate_size=64)), Source(adapter)))
    folders.write_json(
        adapter / "adapter_config.json", read(adapter / "adapter_config.json") | {"use_dora": True}
    )
    with pytest.raises(UsageError, match="use_dora"):
        bench(export(Source(config.model), Source(adapter)))
