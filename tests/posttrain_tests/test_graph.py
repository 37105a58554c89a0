"""What the graph's hashes depend on. Nothing here runs a step."""

import json
import os
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest

from executor import Resources, UsageError
from executor.identity.graph import Graph
from posttrain import DpoConfig, Holdout, Lora, dpo

MODEL = "example/model@" + "0" * 40
AFTER_TRAINING = {"train", "eval", "export"}
EVERYTHING = {"tokenize", "stats", "reference", *AFTER_TRAINING}


@pytest.fixture
def base(tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    return DpoConfig(model=MODEL, train_data=str(tmp_path / "pairs.jsonl"))


def hashes(config):
    pipeline, graph = dpo(config), Graph()
    return {
        field.name: graph.add([getattr(pipeline, field.name)])[0]
        for field in fields(pipeline)
        if getattr(pipeline, field.name)
    }


def test_an_upgrade_reruns_nothing_by_accident(base):
    """If this fails, every user's results are about to be computed again. See posttrain/steps/."""
    assert {name: hash[:12] for name, hash in hashes(base).items()} == {
        "tokenize": "607fef604ad6",
        "stats": "58eb45b3bdc2",
        "reference": "694f417dffe1",
        "train": "3ab0ed918895",
        "eval": "97a4746e0eb9",
        "export": "374ad44e9068",
    }


@pytest.mark.parametrize(
    ("change", "rerun"),
    [
        *(
            ({name: 0.25}, AFTER_TRAINING)
            for name in ("lr", "beta", "warmup", "weight_decay", "max_grad_norm")
        ),
        *(
            ({name: 3}, AFTER_TRAINING)
            for name in ("seed", "data_seed", "batch_size", "epochs", "steps", "eval_every")
        ),
        ({"decay": "linear"}, AFTER_TRAINING),
        ({"adapter": None}, AFTER_TRAINING),
        ({"adapter": Lora(rank=64, alpha=16)}, AFTER_TRAINING),
        ({"adapter": Lora(dropout=0.1)}, AFTER_TRAINING),
        ({"adapter": Lora(target_modules=("q_proj",))}, AFTER_TRAINING),
        ({"lm_eval": None}, AFTER_TRAINING),
        ({"keep_every": 2}, AFTER_TRAINING),
        ({"keep_best": "eval/val/dpo_accuracy"}, AFTER_TRAINING),
        ({"final_evals": {"more": "builtin"}}, {"eval"}),
        ({"prompts": ("Hello",), "profile_steps": (2, 3)}, set()),
        ({"adapter": Lora(target_modules=Lora.target_modules[::-1]), "columns": {}}, set()),
        ({"overlong": "truncate"}, EVERYTHING),
        ({"columns": {"chosen": "good"}}, EVERYTHING),
        ({"precision": "bfloat16"}, {"reference", *AFTER_TRAINING}),
        ({"reference": "example/other@" + "0" * 40}, {"reference", *AFTER_TRAINING}),
        ({"model": "example/model@" + "1" * 40}, EVERYTHING),
        ({"tokenizer": "example/other@" + "0" * 40}, EVERYTHING),
        ({"chat_template": "{{ messages }}"}, EVERYTHING),
        ({"max_length": 100}, EVERYTHING),
        ({"holdout": Holdout(fraction=0.3)}, EVERYTHING),
        ({"smoke": True}, EVERYTHING),
        ({"micro_batch": 128, "resources": Resources(accelerator="v5p-8")}, set()),
        ({"adapter": Lora(rank=64, alpha=64), "data_seed": 0, "epochs": 1}, set()),
        ({"reference": MODEL, "tokenizer": MODEL}, set()),
    ],
    ids=lambda value: "-".join(sorted(value)),
)
def test_a_setting_reruns_exactly_the_steps_that_depend_on_it(base, change, rerun):
    before, after = hashes(base), hashes(replace(base, **change))
    assert {name for name in before if before[name] != after[name]} == rerun


def test_settings_that_another_overrides_are_no_identity(base):
    config = replace(base, steps=5, val_data=base.train_data)
    assert hashes(config) == hashes(replace(config, epochs=3, holdout=Holdout(fraction=0.5)))


@pytest.mark.parametrize(
    "change",
    [
        *(
            {"lr": -1},
            {"beta": 0},
            {"batch_size": 0},
            {"warmup": 100},
            {"train_data": None},
            {"decay": "exp"},
        ),
        {"weight_decay": 10, "lr": 0.1},
        {"precision": "float16"},
        {"overlong": "wrap"},
        {"columns": {"good": "chosen"}},
        {"chat_template": "chatlm"},
        {"keep_best": "eval/test/loss"},
        {"checkpoint": "best"},
        {"checkpoint": "step-3", "keep_every": 2},
        {"profile_steps": (3, 2)},
        {"final_evals": {"val": "more.jsonl"}},
    ],
    ids=lambda value: "-".join(sorted(value)),
)
def test_an_unsound_setting_is_refused_by_name_when_the_graph_is_built(base, change):
    with pytest.raises(UsageError, match=next(iter(change))):
        dpo(replace(base, **change))


@pytest.mark.parametrize(
    "change", [{"dropout": 1}, {"target_modules": ("lm_head",)}, {"target_modules": "q_proj"}]
)
def test_an_unsound_adapter_is_refused_by_name(change):
    with pytest.raises(UsageError, match=next(iter(change))):
        Lora(**change)


def test_a_template_in_a_file_is_hashed_by_its_text(base, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    by_path, by_text = (
        replace(base, chat_template=x) for x in (str(tmp_path / "chat.jinja"), "{{ messages }}")
    )
    assert hashes(by_path) == hashes(by_text)


@pytest.mark.parametrize(
    ("name", "steps"), [("tune_lora/lr1e5_seed0.py", 8), ("sft_then_dpo.py", 15), ("grpo_hints.py", 7)]
)
def test_planning_a_shipped_experiment_imports_no_heavy_library(tmp_path, name, steps):
    script = Path(__file__).parents[2] / "experiments" / name
    command = [sys.executable, script, "--dry-run", "--json", f"model={MODEL}"]
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert len(json.loads(done.stdout)["steps"]) == steps
    assert "posttrain" in imported
    assert not imported & {"jax", "pandas", "transformers", "levanter"}


def test_giving_up_determinism_reaches_the_workers_that_compute(config):
    assert not dpo(config).train.how.variables
    fast = dpo(replace(config, deterministic=False))
    assert fast.train.how.variables == fast.reference.how.variables == {"POSTTRAIN_NONDETERMINISTIC": "1"}
