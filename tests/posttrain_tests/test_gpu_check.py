"""`scripts/check_gpu.py`, at its toy size on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_gpu.py"


def check(tmp_path, *arguments):
    """The exit status, and the rows by name."""
    command = [sys.executable, SCRIPT, *arguments, "--sizes", "toy", "--json", tmp_path / "rows.json"]
    status = subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}).returncode
    return status, {row["name"]: row for row in json.loads((tmp_path / "rows.json").read_bytes())}


def test_it_checks_the_gradient_and_times_the_real_steps(tmp_path):
    status, rows = check(tmp_path, "--only", "numerics", "speed")
    assert status == 0
    assert rows["Attention"]["passed"] and 0 < rows["Gradient"]["error"] < 0.05
    assert rows["DPO"]["plan"]["precision"] == rows["SFT"]["plan"]["precision"] == "bfloat16"
    assert rows["DPO"]["flops_per_second"] > 0 and rows["Sampling"]["tokens_per_second"] > 0
    assert 0.3 < rows["Memory"]["measured"] / rows["Memory"]["quoted"] < 1.5


def test_parts_that_the_time_did_not_allow_fail_by_name(tmp_path):
    status, rows = check(tmp_path, "--minutes", "0")
    assert status == 1
    assert rows.keys() == {"Quote", "Numerics", "Resume", "Speed", "Baseline", "Determinism"}
    assert all(row["passed"] is False and row["text"].startswith("Not run") for row in rows.values())


@pytest.mark.slow
def test_it_resumes_in_another_process_and_times_deterministic_operations(tmp_path):
    status, rows = check(tmp_path, "--only", "resume", "determinism")
    assert status == 0 and rows["Resume"]["passed"] and rows["Deterministic operations"]["ratio"] > 0


@pytest.mark.slow
def test_the_baseline_scores_the_same_tokens_alike(tmp_path):
    if not (env := os.environ.get("TRAINER_ENV")):
        pytest.skip("Run scripts/trainer_env FOLDER, and set TRAINER_ENV to that folder")
    status, rows = check(tmp_path, Path(env, "bin", "python"), "--only", "baseline")
    assert status == 0 and 0 < rows["Log-probs"]["error"] < 0.1
    assert all(rows[f"{name} against the baseline"]["ratio"] > 0 for name in ("DPO", "SFT", "Sampling"))
