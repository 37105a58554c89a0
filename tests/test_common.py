"""What the packages share."""

import json
import math

import pytest

from analysis.archive.redact import REMOVED, redact
from stepwell_common.secrets import MASK, scrub
from stepwell_common.seeds import is_seed
from stepwell_common.strict_json import strict_json
from stepwell_common.text import suggest, table
from stepwell_common.variables import is_placement_variable, is_secret_variable


@pytest.mark.parametrize(
    "name", ["token", "hub.token", "oauth_token", "wandb_key", "secret_key", "aws-access-key-id", "api.key"]
)
def test_records_and_archives_agree_on_the_names_of_secrets(name):
    assert scrub({name: "abc"}) == {name: MASK}
    assert scrub(["go", f"--{name}", "abc", f"{name}=abc"]) == ["go", f"--{name}", MASK, f"{name}={MASK}"]
    assert redact({name: "abc"}) == {name: REMOVED}


@pytest.mark.parametrize("text", ["redis://{}@host", "using {}"])
def test_records_and_archives_agree_on_the_shapes_of_secrets(text):
    leaky = text.format(":hunter2" if "@" in text else "hf_" + "x" * 34)
    assert (scrub(leaky), redact(leaky)) == (text.format(MASK), text.format(REMOVED))


def test_settings_about_tokens_are_not_secrets():
    config = {"eos_token": "</s>", "high_token": "a", "levels": ["token", "sentence"], "unit": "token"}
    assert scrub(config) == redact(config) == config


def test_a_variable_is_secret_by_its_name_or_its_value():
    made_up = "q7Zr2mXw9Lk4Tb8Vn3Hs"
    for name in "HF_TOKEN", "WANDB_KEY", "OPENAI_API_KEY", "DB_PASSWORD", "AWS_SECRET_ACCESS_KEY":
        assert is_secret_variable(name, "x") and is_secret_variable(name, None)
    assert is_secret_variable("ACME_TOKEN", made_up) and is_secret_variable("ACME_KEY", made_up)
    assert is_secret_variable("ANYTHING", "hf_" + "x" * 34)
    for name in "EOS_TOKEN", "PAD_TOKEN", "MAX_TOKENS", "SORT_KEY", "TOKENIZER", "MODEL", "MONKEY":
        assert not is_secret_variable(name, made_up) and not is_secret_variable(name, None)
    assert not is_secret_variable("TURN_TOKEN", "<|start_of_turn_1|>")
    assert not is_secret_variable("REWARD_KEY", "reward_model_v2_score")
    assert not is_secret_variable("CHECKPOINT_KEY", f"runs/{made_up}")
    assert not is_secret_variable("DATA_URL", f"https://host.example/train.jsonl?sig={made_up}")


def test_variables_that_only_place_a_job():
    placing = """CUDA_VISIBLE_DEVICES LOCAL_RANK WORLD_SIZE MASTER_PORT SLURM_JOB_ID RAY_ADDRESS HOSTNAME HOME
        TMPDIR HF_HOME TRITON_CACHE_DIR PYTHONPATH TERM OMP_NUM_THREADS https_proxy STEPWELL_STORE"""
    counting = "LORA_RANK MODEL_PATH DATA_DIR DATA_HOME USE_CACHE XLA_FLAGS SEED SLURM_ARRAY_TASK_ID rank"
    assert all(map(is_placement_variable, placing.split()))
    assert not any(map(is_placement_variable, counting.split()))


def test_a_seed_is_known_by_its_name_unless_it_is_a_switch():
    assert all(is_seed(key, 0) for key in ("seed", "rollout_seed", "trainer.seed", "data-seed"))
    assert not any([is_seed("seed_prompt", 0), is_seed("reseed", 0), is_seed("fix_seed", True)])


def test_json_tells_a_diverged_value_from_a_missing_one():
    assert json.loads(strict_json({"a": (math.nan, -math.inf, None)})) == {"a": ["NaN", "-Infinity", None]}


def test_a_suggestion_completes_a_name_before_it_corrects_one():
    assert suggest("loss", ["lass", "eval/val/loss"]) == "Did you mean 'eval/val/loss'?"
    assert suggest("zzz", ["b", "a"]) == "Choose from: a, b."


def test_a_cell_stays_on_its_line():
    assert table([["a\nb\x1b", 1], ["c", 2]]).splitlines() == ["a\\nb\\x1b  1", "c         2"]
