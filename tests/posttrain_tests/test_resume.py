"""Runs that are stopped, killed or spread over hosts, against one that is left alone."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from posttrain import dpo
from tests.posttrain_tests.histories import history, results
from tests.posttrain_tests.stand_in import Context

SCRIPT = """
from executor import Resources, main
from posttrain import DpoConfig, Holdout, Lora, Sampling, dpo

main(dpo, {config!r})
"""


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_killed_run_ends_like_one_left_alone(finished, variants, tmp_path):
    script, store = tmp_path / "experiment.py", tmp_path / "store"
    script.write_text(SCRIPT.format(config=variants["swept"]))
    command = [sys.executable, script, "--store", store, "--json", "--workers", "1"]
    how = {
        "cwd": tmp_path,
        "env": os.environ | {"STEPWELL_CHECKPOINT_SECONDS": "0"},
        "stdout": subprocess.PIPE,
    }
    alone = finished("swept").train

    with subprocess.Popen(command, **how) as driver:
        # During the checkpoint of an evaluated step. Each is soon removed, so a later one will do.
        late = tuple(f"-step-{n}" for n in range(6, 24))
        while not any(path.name.endswith(late) for path in store.glob("train_dpo-*/*.work/checkpoints/*")):
            assert driver.poll() is None
            time.sleep(0.02)
        driver.send_signal(signal.SIGKILL)

    # A new micro-batch would change the last bits, were the checkpoint's execution plan not reused.
    steps = json.loads(subprocess.run([*command, "micro_batch=32"], check=True, **how).stdout)["steps"]
    [train] = [step for step in steps if step["function"] == "train_dpo"]
    assert (train["hash"], train["state"]) == (alone.hash, "done")
    assert {step["state"] for step in steps} == {"done", "cached"}
    assert contents(Path(train["path"])) == contents(alone.path)
    assert results(history(store, alone.hash)) == results(alone.history)


def test_a_run_stopped_after_every_step_and_every_save_keeps_the_same_checkpoints(bench, variants, tmp_path):
    step = dpo(replace(variants["keeping"], keep_best="eval/val/loss")).train
    alone, stopped = bench(step), Context(tmp_path, restless=True).run(step.function, bench.arguments(step))
    assert stopped.result == alone.result == {"steps": 8, "best_step": 8}  # which earned two labels
    assert stopped.attempts == 11
    assert contents(stopped.path) == contents(alone.path)
    assert results(stopped.history) == results(alone.history)


def on_two_hosts(bench, steps, folder):
    """For each step: how two hosts finished it left alone, and stopped at every chance."""
    calls = {name: (step.function, bench.arguments(step)) for name, step in steps.items()}
    (folder / "calls.pickle").write_bytes(pickle.dumps(calls))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        command = [sys.executable, "-m", "tests.posttrain_tests.gang_host", folder]
        hosts = [
            subprocess.Popen([*command, rank, str(port)], cwd=Path(__file__).parents[2]) for rank in "01"
        ]
        for host in hosts:
            stack.callback(host.kill)
        assert [host.wait(500) for host in hosts] == [0, 0]
    return pickle.loads((folder / "finished.pickle").read_bytes())


@pytest.fixture(scope="module")
def gang(bench, variants, tmp_path_factory):
    """For each step: how one host finished it, then two left alone, then two that were stopped."""
    folder = tmp_path_factory.mktemp("gang")
    lora, full = (dpo(replace(variants[name], micro_batch=32)) for name in ("keeping", "full"))
    steps = {"reference": lora.reference, "lora": lora.train, "full": full.train}
    single = bench(
        {
            "reference": dpo(variants["lora"]).reference,
            "lora": dpo(variants["keeping"]).train,
            "full": dpo(variants["full"]).train,
        }
    )
    ours = on_two_hosts(bench, steps, folder)
    return {name: (single[name], *ours[name]) for name in steps}


@pytest.mark.parametrize("name", ["reference", "lora", "full"])
def test_two_hosts_that_share_no_folder_resume_with_the_same_bits(gang, name):
    _, alone, stopped = gang[name]
    assert (alone.attempts, stopped.attempts > 3) == (1, True)
    assert contents(stopped.path) == contents(alone.path)
    assert results(stopped.history) == results(alone.history)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_hosts_and_micro_batches_change_the_result_by_rounding_only(gang, name):
    one, two, _ = gang[name]
    shapes = [json.loads((step.path / "profile.json").read_text())["training"][0] for step in (two, one)]
    assert (shapes[0]["rows"], shapes[1]["rows"]) == (2, 1)
    assert shapes[0]["length"] < shapes[1]["length"]

    ours, theirs = results(two.history), results(one.history)
    for values in (ours, theirs):
        del values["train/dpo_accuracy"][0]  # the first batch is a tie, which rounding decides
    assert ours.keys() == theirs.keys()
    for metric in ours:
        np.testing.assert_allclose(ours[metric], theirs[metric], atol=2e-3, err_msg=metric)


def test_two_hosts_score_a_reference_as_one_does(gang):
    one, two, _ = gang["reference"]
    files = sorted((one.path / "scores").iterdir())
    assert len(files) == 2
    for file in files:
        np.testing.assert_allclose(np.load(two.path / "scores" / file.name), np.load(file), atol=1e-4)
