"""What the graph's hashes depend on. Nothing here runs a step."""

import json
import os
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest

from executor import Resources, UsageError
from executor.graph import Graph
from posttrain import DpoConfig, Holdout, Lora, dpo

MODEL = "example/model@" + "0" * 40
AFTER_TRAINING = {"train", "eval", "export"}
EVERYTHING = {"tokenize", "stats", "reference", *AFTER_TRAINING}


@pytest.fixture
def base(tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    return DpoConfig(model=MODEL, train_data=str(tmp_path / "pairs.jsonl"))


def hashes(config):
    pipeline = dpo(config)
    return {field.name: Graph().add([getattr(pipeline, field.name)])[0] for field in fields(pipeline)}


def test_an_upgrade_reruns_nothing_by_accident(base):
    """If this fails, every user's results are about to be computed again. See posttrain/steps.py."""
    assert {name: hash[:12] for name, hash in hashes(base).items()} == {
        "tokenize": "489d0031c061",
        "stats": "3c29cf0d7a5a",
        "reference": "7d9d10f1b452",
        "train": "3ef53b3faa5b",
        "eval": "910f2e88e919",
        "export": "e39cf2f9b2e8",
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
    ids=str,
)
def test_a_setting_reruns_exactly_the_steps_that_depend_on_it(base, change, rerun):
    before, after = hashes(base), hashes(replace(base, **change))
    assert {name for name in before if before[name] != after[name]} == rerun


def test_settings_that_another_overrides_are_no_identity(base):
    config = replace(base, steps=5, val_data=base.train_data)
    assert hashes(config) == hashes(replace(config, epochs=3, holdout=Holdout(fraction=0.5)))


@pytest.mark.parametrize(
    "change",
    [{"lr": -1}, {"beta": 0}, {"batch_size": 0}, {"warmup": 100}, {"train_data": None}, {"decay": "exp"}],
    ids=str,
)
def test_an_unsound_setting_is_refused_by_name_when_the_graph_is_built(base, change):
    with pytest.raises(UsageError, match=next(iter(change))):
        dpo(replace(base, **change))


def test_planning_the_shipped_experiment_imports_no_numerical_library(tmp_path):
    script = Path(__file__).parents[2] / "experiments" / "tune_lora" / "lr1e5_seed0.py"
    command = [sys.executable, script, "--dry-run", "--json", f"model={MODEL}"]
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert len(json.loads(done.stdout)["steps"]) == 7
    assert "posttrain" in imported
    assert not imported & {"jax", "numpy", "pandas", "transformers", "levanter"}
