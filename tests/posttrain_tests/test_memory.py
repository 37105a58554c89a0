"""Choosing a micro-batch that fits, and halving it when it turns out not to."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from executor import Checkpoint, Hardware, UsageError
from posttrain import Lora, SftConfig, sft
from posttrain.data.token_cache import TokenDataset
from posttrain.hf import folders, peft
from posttrain.hf.families import describe
from posttrain.nn import devices, models
from posttrain.objectives.losses import Preference
from posttrain.planning.bin_packing import Shape
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import ExecutionPlan, Kernel, Workload, candidate_plans, with_overhead
from posttrain.train import update
from posttrain.train.plan_selection import select_plan
from tests.posttrain_tests import tiny
from tests.posttrain_tests.stand_in import Context

LLAMA_8B = describe(tiny.LLAMA_8B)
LORA_8B = CostModel(LLAMA_8B, "bfloat16", trains=True, adapter=Lora(64))
V5P_8 = Hardware("v5p-8", "tpu", 4, 1, int(95.7e9), 1e14, 1e14)


def pairs(count, prompt, answer):
    size = prompt + 2 * answer
    return TokenDataset(
        np.arange(count * size), np.array([[n * size, prompt, answer, answer] for n in range(count)])
    )


def load_of(examples, batch_size):
    return Workload((examples,), examples, batch_size, steps=100)


def test_the_reckoning_agrees_with_a_published_run_that_did_not_fit_and_one_that_did():
    def needed(padded_pairs):
        tokens = 2 * padded_pairs * 4096 // V5P_8.chips
        return LORA_8B.state_bytes(V5P_8) + LORA_8B.micro_batch_bytes(V5P_8, Shape(4, tokens, tokens, False))

    assert needed(128) == pytest.approx(111e9, rel=0.2)
    assert with_overhead(needed(64), V5P_8) < V5P_8.memory < needed(128)


def test_less_memory_first_costs_recomputation_and_then_shorter_rows():
    load = load_of(pairs(512, 300, 200), 128)

    def chosen(memory):
        hardware = replace(V5P_8, memory=memory)
        plan = next(candidate_plans(LORA_8B, load, hardware, micro_batch=None))
        needed = plan.memory(LORA_8B, hardware)
        assert needed <= memory
        return plan.recomputes, max(shape.length for shape in plan.training), needed

    roomy = chosen(V5P_8.memory)
    tight = chosen(roomy[2] - 1)
    tighter = chosen(tight[2] - 1)
    assert (roomy[0], tight[0], tighter[0]) == (False, True, True)
    assert roomy[1] == tight[1] > tighter[1]


def test_where_nothing_fits_the_leanest_profile_is_the_one_that_is_quoted():
    [only] = candidate_plans(LORA_8B, load_of(pairs(64, 300, 200), 32), replace(V5P_8, memory=10**9), None)
    assert (only.recomputes, [shape.length for shape in only.training]) == (True, [1024])


@pytest.mark.parametrize(("adapter", "recomputes"), [(Lora(8), False), (None, True)])
def test_the_reckoning_is_a_little_above_the_compilers_own(adapter, recomputes, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "head_dim": 32}
    folder = Path(tiny.build_tiny_model(tmp_path, **sizes, vocab_size=8192))
    costs = CostModel(folders.read_architecture(folder), "float32", True, adapter)
    shape, objective = Shape(1, 1024, 512, shared=True), Preference(np.ones((2, 2)), np.zeros((2, 2)), 0.1)
    with devices.use_mesh():
        model = models.load(folder, "float32")
        policy = (model, models.init_adapters(model, adapter, np.uint32(0))) if adapter else (None, model)
        like = update.GradientInputs([], objective.loss, objective.loss_inputs(np.arange(2)), answers=2)
        analysed = update.precompile(*policy, like, tiny.execution_plan(shape, recomputes=recomputes))
    assert analysed <= costs.micro_batch_bytes(Context.hardware, shape, recomputes) <= 1.4 * analysed


def test_a_profile_that_the_compiler_finds_too_large_gives_way_to_the_next():
    costs, load = (
        replace(LORA_8B, model=replace(LLAMA_8B, layers=LLAMA_8B.layers[:1])),
        load_of(pairs(64, 20, 10), 32),
    )
    chosen = select_plan(Context(None), costs, load, None, lambda plan: 0 if plan.recomputes else 10**12)
    assert chosen.recomputes


def test_each_retry_halves_the_rows_once_however_often_the_step_resumes(tmp_path):
    costs, load = (
        replace(LORA_8B, model=replace(LLAMA_8B, layers=LLAMA_8B.layers[:1])),
        load_of(pairs(256, 8, 4), 256),
    )

    def length_after(retries, resuming):
        ctx = Context(tmp_path)
        ctx.oom_retries, ctx.last_checkpoint = retries, resuming and Checkpoint(1, tmp_path)
        (plan := select_plan(ctx, costs, load, 512)).save(tmp_path)
        return max(shape.length for shape in plan.training)

    first, second = length_after(0, resuming=None), length_after(1, resuming=True)
    assert first // 4 < second <= first // 2
    assert [length_after(retries, resuming=True) for retries in (1, 0)] == [second, second]
    assert length_after(2, resuming=True) <= second // 2
    assert length_after(4, resuming=None) == first  # on larger hardware


def test_a_saved_plan_is_reused_unless_its_kernel_is_no_longer_the_choice(tmp_path):
    load, ctx = load_of(pairs(8, 8, 4), 8), Context(tmp_path)
    costs = CostModel(
        folders.read_architecture(Path(tiny.build_tiny_model(tmp_path / "model"))), "float32", True
    )
    fresh = select_plan(ctx, costs, load, None)
    saved, ctx.last_checkpoint = replace(fresh, lanes=3), Checkpoint(1, tmp_path)
    saved.save(tmp_path)
    assert select_plan(ctx, costs, load, None) == saved
    replace(saved, attention=Kernel.FUSED).save(tmp_path)  # which 0.1.0 chose in float32 too
    assert select_plan(ctx, costs, load, None) == fresh


def test_a_step_that_was_given_an_accelerator_does_not_use_the_cpu_unasked(monkeypatch):
    ctx = Context(None)
    ctx.hardware = V5P_8
    monkeypatch.setattr(type(jax.config), "jax_platforms", None)
    with pytest.raises(UsageError, match=r"given v5p-8, but JAX sees only the CPU.*jax\[tpu\]"):
        select_plan(ctx, LORA_8B, load_of(pairs(8, 8, 4), 8), None)


SQUEEZED = """
import resource

import psutil

from executor import Context, Resources, main, step
from posttrain import Holdout, Lora, Sampling, SftConfig, sft, train_sft


@step(version="1")
def squeezed(ctx: Context, arguments: dict) -> dict:
    log = ctx.log

    def log_and_squeeze(metrics, step):
        log(metrics, step)
        if "time/eval" in metrics and step == 0:  # The profile is chosen, and training is about to start.
            cap = psutil.Process().memory_info().data + 300 * 10**6
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    ctx.log = log_and_squeeze
    return train_sft.body(ctx, **arguments)


train = sft({config!r}).train
main(squeezed(dict(train.arguments)))
"""


@pytest.mark.slow
def test_under_a_real_memory_cap_a_job_halves_its_micro_batch_and_ends_the_same(bench, tmp_path):
    rows = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in tiny.tiny_pairs(64)]
    config = SftConfig(
        model=tiny.build_tiny_model(tmp_path / "model", intermediate_size=4096, num_hidden_layers=12),
        train_data=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        adapter=Lora(4),
        lr=1e-3,
        batch_size=56,
        steps=2,
        micro_batch=2048,
        lm_eval=None,
    )
    (tmp_path / "experiment.py").write_text(SQUEEZED.format(config=config))
    command = [sys.executable, "experiment.py", "--json", "--workers", "1"]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    capped, free = json.loads(done.stdout)["steps"][-1], bench(sft(config).train)

    assert (capped["state"], capped["attempts"]) == ("done", 2)
    halved, whole = ExecutionPlan.load(Path(capped["path"])), ExecutionPlan.load(free.path)
    assert (halved.oom_retries, whole.oom_retries) == (1, 0)
    assert halved.training[0].length <= whole.training[0].length // 2
    ours, theirs = (load_file(Path(each) / peft.ADAPTER_WEIGHTS) for each in (capped["path"], free.path))
    for name, weight in theirs.items():
        assert np.linalg.norm(ours[name] - weight) < 0.01 * np.linalg.norm(weight), name
