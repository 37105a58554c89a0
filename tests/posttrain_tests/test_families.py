"""Each family of model against transformers, whose numbers `scripts/check_models.py --record` noted."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from executor import CannotRun, Source, UsageError
from posttrain import Lora, Sampling, SftConfig, custom_model, distill, dpo, grpo, sft
from posttrain.hf import folders
from posttrain.hf.families import describe
from posttrain.hf.families.llama import llama
from posttrain.nn import attention, devices, logprobs, models
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import ExecutionPlan, Workload, candidate_plans
from posttrain.rollouts import teachers
from posttrain.sampling.sampler import Prompt, Sampler
from tests.posttrain_tests import on_policy, probes, tiny
from tests.posttrain_tests.histories import curve
from tests.posttrain_tests.stand_in import Context
from tests.posttrain_tests.tiny import FAMILIES, build_tiny_model, plan_for, probe_pairs
from tests.project import ROOT

RECORDED = json.loads(Path(__file__).with_name("transformers.json").read_text())
HYBRID = "qwen3_5_moe_multimodal"  # It has every new kind of layer.
# By transformers, for the text model alone.
PARAMETERS = {
    "Meta-Llama-3.1-8B": 8_030_261_248,
    "Mixtral-8x7B-v0.1": 46_702_792_704,
    "Qwen3-30B-A3B": 30_532_122_624,
    "Qwen3-8B": 8_190_735_360,
    "Qwen3.5-27B": 26_895_998_464,
    "Qwen3.5-35B-A3B": 34_660_610_688,
}
DRY_RUN = """
from executor import main
from posttrain import SftConfig, sft
main(sft, SftConfig(model="model", train_data="rows.jsonl", lm_eval=None))
"""


def families(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]


def built(family, folder):
    return Path(build_tiny_model(folder, **FAMILIES[family]))


def write_examples(file):
    return tiny.write_rows(
        file, [{"prompt": x["prompt"], "completion": x["chosen"]} for x in tiny.tiny_pairs()]
    )


def real_model(public_data, name, folder):
    """A real config.json, with a tiny tokenizer and no weights."""
    Path(build_tiny_model(folder), "model.safetensors").unlink()
    shutil.copyfile(public_data / "configs" / f"{name}.json", folder / "config.json")
    return folder


def assert_scores_as_recorded(folder, name):
    with devices.use_mesh():
        model = models.load(folder, "float32")
        found = logprobs.score_set(None, model, probe_pairs(), plan_for(model))
    np.testing.assert_allclose(found, RECORDED[name]["logprobs"], atol=1e-3)
    assert models.to_hf_weights(model).shapes == model.architecture.weights()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("qwen3_5", "mixtral")])
def test_logprobs_are_those_of_transformers(family, tmp_path):
    assert_scores_as_recorded(built(family, tmp_path), family)


@pytest.mark.parametrize("family", families("qwen3_5", "mixtral"))
def test_packed_rows_have_the_gradients_that_transformers_gives_separate_ones(family, tmp_path):
    with devices.use_mesh():
        found, gradients = probes.logprobs_and_gradients(
            None, models.load(built(family, tmp_path), "float32")
        )
    np.testing.assert_allclose(found, RECORDED[family]["logprobs"], atol=1e-3)
    expected = RECORDED[family]["gradient"]
    np.testing.assert_allclose(probes.sketch(gradients), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("family", families("gemma3", "phi3", "qwen3_5"))
def test_greedy_answers_are_those_of_transformers(family, tmp_path):
    assert probes.greedy_answers(built(family, tmp_path)) == RECORDED[family]["greedy"]


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_real_config_has_as_many_parameters_as_in_transformers(public_data, name):
    assert (
        describe(folders.read_json(public_data / "configs" / f"{name}.json")).parameters == PARAMETERS[name]
    )


@pytest.mark.parametrize(
    ("family", "changes", "shared"),
    [
        ("mixtral", {}, True),
        ("qwen3_5", {}, False),
        ("phi3", {}, False),
        ("phi3", {"original_max_position_embeddings": 20}, True),
    ],
)
def test_the_layers_have_a_say_in_whether_rows_share_prompts(family, changes, shared, tmp_path):
    model = folders.read_architecture(Path(build_tiny_model(tmp_path, **FAMILIES[family] | changes)))
    workload = Workload((probe_pairs(),), probe_pairs())
    plan = next(candidate_plans(CostModel(model, "float32", True), workload, Context.hardware, None))
    assert {shape.shared for shape in (plan.scoring, plan.text, *plan.training)} == {shared}


def test_loras_default_covers_each_familys_own_projections(tmp_path):
    def targets(family, **given):
        model = folders.read_architecture(built(family, tmp_path / family))
        return set(model.resolve(Lora(**given)).target_modules)

    usual = set(Lora().target_modules)
    assert targets("llama") == usual
    assert targets("phi3") == {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
    assert targets("mixtral") == {"q_proj", "k_proj", "v_proj", "o_proj", "experts"}
    assert targets(HYBRID) == usual | {"in_proj_qkv", "in_proj_z", "out_proj", "experts"}
    with pytest.raises(CannotRun, match=r"no q_proj .* among qkv_proj"):
        targets("phi3", target_modules=("q_proj", "o_proj"))


@pytest.mark.parametrize("flags", [["--dry-run"], []], ids=["dry", "real"])
def test_an_unsupported_model_is_refused_before_any_step_runs(project, flags):
    folder = Path(build_tiny_model(project.folder / "model"))
    folders.write_json(folder / "config.json", {"model_type": "gpt_oss"})
    write_examples(project.folder / "rows.jsonl")
    project.write("experiment.py", DRY_RUN)
    refused = project.finish(project.start("experiment.py", *flags), 2)
    assert "'gpt_oss' is not supported" in refused.err and "TRL" in refused.err and "`command`" in refused.err
    assert not list(project.folder.rglob("tokens.bin"))


def test_a_users_family_gives_the_logprobs_of_transformers_and_must_name_every_weight(bench, tmp_path):
    source = Source(build_tiny_model(tmp_path / "granite", **tiny.GRANITE))
    assert_scores_as_recorded(bench(custom_model(source, tiny.granite)).path, "granite")
    with pytest.raises(UsageError, match=r"k_norm.weight is missing in the description, and \(12,\)"):
        bench(custom_model(Source(built("qwen3", tmp_path / "qwen3")), llama))


@pytest.mark.slow
def test_a_users_family_reaches_workers_and_is_hashed_as_code(project):
    build_tiny_model(project.folder / "model", **tiny.GRANITE)
    write_examples(project.folder / "rows.jsonl")
    script = """
        from dataclasses import replace
        from executor import main
        from posttrain import SftConfig, custom_model, sft
        from posttrain.hf.families.llama import llama

        def variant(config):
            return replace(llama(config), residual_scale={})

        model = custom_model("model", variant)
        main(sft(SftConfig(model=model, train_data="rows.jsonl", lm_eval=None, steps=1)).export)
    """
    project.write("experiment.py", script.format(0.7))
    assert (
        folders.read_architecture(Path(project.run().steps["export_sft"]["path"], "merged")).residual_scale
        == 0.7
    )
    assert project.run("--dry-run").steps["train_sft"]["state"] == "cached"
    project.write("experiment.py", script.format(0.8))
    assert project.run("--dry-run").steps["train_sft"]["state"] != "cached"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B"])
def test_a_real_hybrid_gets_a_quote_and_lowers_for_four_accelerators(public_data, project, name):
    folder = real_model(public_data, name, project.folder / "model")
    write_examples(project.folder / "rows.jsonl")
    project.write("experiment.py", DRY_RUN)
    assert project.run("--dry-run").steps["train_sft"]["quote"]["memory_needed"] > 4 * PARAMETERS[name]

    command = [
        sys.executable,
        "-m",
        "tests.posttrain_tests.lowering",
        folder,
        folder,
        "splash",
        "large blocks",
    ]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    tpu, gpu = ((folder / kernel).read_text() for kernel in command[-2:])
    assert "tpu_custom_call" in tpu
    assert ("stablehlo.all_gather" in gpu) == ("A3B" in name)  # the experts
    assert "stablehlo.scatter" not in gpu


@pytest.mark.slow
def test_sharded_over_four_devices_a_hybrid_has_the_same_gradients():
    test = f"{__file__}::test_packed_rows_have_the_gradients_that_transformers_gives_separate_ones[{HYBRID}]"
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "-m", "slow", test]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})


@pytest.mark.slow
def test_a_hybrid_goes_through_two_stages_and_continues(bench, config, tmp_path):
    model, rows = str(built(HYBRID, tmp_path / "model")), write_examples(tmp_path / "rows.jsonl")
    adapter = Lora(6, 9, dropout=0.1)
    taught = SftConfig(model=model, train_data=rows, adapter=adapter, lr=1e-2, lm_eval=None)
    first, longer = bench([sft(taught).eval, sft(replace(taught, continue_from=sft(taught).train)).eval])
    assert (
        longer.result["eval/val/loss"]
        < first.result["eval/val/loss"]
        < first.result["before"]["eval/val/loss"]
    )

    more = {"precision": "bfloat16", "prompts": ("red cat?",), "sampling": Sampling(4, 0), "lm_eval": None}
    second = bench(dpo(replace(config, model=sft(taught).export, adapter=None, lr=1e-3, steps=48, **more)))
    assert second.eval.result["eval/val/loss"] < 0.6
    assert tiny.VISION_WEIGHT in load_file(second.export.path / "merged" / "model.safetensors")


@pytest.mark.slow
def test_grpo_samples_and_trains_the_same_hybrid(bench, tmp_path):
    model = on_policy.stopping_model(tmp_path / "hybrid", **FAMILIES[HYBRID])
    run = bench(grpo(replace(on_policy.grpo_config(tmp_path), model=model, steps=3)).train)
    assert max(gap for _, gap in curve(run.history, "train/sampling/sampling_logp_difference/max")) < 1e-4


@pytest.mark.slow
def test_a_recurrent_state_is_forked_after_a_shared_prefix_and_after_each_prompt(tmp_path):
    folder, rng, length = built("qwen3_5", tmp_path), np.random.RandomState(0), 200
    system = rng.randint(4, 300, 141).tolist()
    tails = [rng.randint(4, 300, size).tolist() for size in (1, 2, 3, 40)]  # around the convolution's width
    prompts = [Prompt.group(system + tail, 4, (n,)) for n, tail in enumerate(tails)]

    @eqx.filter_jit
    def plain_logprobs(model, tokens):
        at = np.arange(length)[None]
        context = attention.explicit(at, at, np.tri(length, dtype=bool)[None], model.architecture)
        return jax.nn.log_softmax(model.logits(model(tokens[None], context)[0])[0])

    with devices.use_mesh():
        sizes = {"longest_prompt": 181, "prompts": 2, "group_size": 4}  # so that rows are used again
        sampler = Sampler(folder, Sampling(9, temperature=1), "float32", range(200, 250), str, **sizes)
        policy = models.load_policy(folder, None, "float32")
        with mock.patch.object(sampler, "_prefill", wraps=sampler._prefill) as prefill:
            groups = sampler.sample(policy, prompts)
        assert prefill.call_args.args[3] == len(system)
        for prompt, group in zip(prompts, groups, strict=True):
            for answer in group:
                tokens = np.array([*prompt.tokens, *answer.tokens])
                plain = np.asarray(plain_logprobs(policy[0], np.pad(tokens, (0, length - len(tokens)))))
                at = np.arange(len(prompt.tokens), len(tokens))
                np.testing.assert_allclose(answer.logprobs, plain[at - 1, tokens[at]], atol=1e-4)


@pytest.mark.slow
def test_a_recurrent_teacher_does_not_share_prompts_as_its_student_does(bench, tmp_path):
    config = replace(
        on_policy.distill_config(tmp_path), teacher=str(built("qwen3_5", tmp_path / "t")), steps=1
    )
    with mock.patch.object(teachers, "pack_by_token", wraps=teachers.pack_by_token) as packing:
        assert ExecutionPlan.load(bench(distill(config).train).path).scoring.shared
    assert {call.args[1][0].shared for call in packing.call_args_list} == {False}
