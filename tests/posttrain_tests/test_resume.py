import json
import os
import signal
import subprocess
import sys
import time

from tests.posttrain_tests.histories import history, results

SCRIPT = """
from executor import main
from posttrain import DpoConfig, Holdout, Lora, dpo

main(dpo, DpoConfig(
    model={model!r}, train_data={data!r}, holdout=Holdout(fraction=0.2), adapter=Lora(6, 9), batch_size=4,
    lr=3e-3, beta=0.3, seed=5, weight_decay=0.1, max_grad_norm=None, steps=24,
))
"""


def test_a_run_killed_again_and_again_ends_like_one_left_alone(runs, config, store, tmp_path):
    script, own_store = tmp_path / "experiment.py", tmp_path / "store"
    script.write_text(SCRIPT.format(model=config.model, data=config.train_data))
    command = [sys.executable, script, "--store", own_store, "--json"]
    how = {
        "cwd": tmp_path,
        "env": os.environ | {"STEPWELL_CHECKPOINT_SECONDS": "0"},
        "stdout": subprocess.PIPE,
    }

    # During the checkpoint of an evaluated step, just after another such, and between evaluations.
    for moment in ("*-step-6", "*-step-12.json", "*-step-15.json"):
        with subprocess.Popen(command, **how) as driver:
            while not any(own_store.glob(f"**/checkpoints/{moment}")):
                assert driver.poll() is None
                time.sleep(0.005)
            driver.send_signal(signal.SIGKILL)

    # A new micro-batch would change the last bits, were the checkpoint's numeric profile not reused.
    printed = subprocess.run([*command, "micro_batch=32"], check=True, **how).stdout
    [train] = [step for step in json.loads(printed)["steps"] if step["function"] == "train_dpo"]
    alone = runs["swept"].train
    assert (train["hash"], train["state"]) == (alone.hash, "done")
    with open(f"{train['path']}/adapter_model.safetensors", "rb") as weights:
        assert weights.read() == (alone.path / "adapter_model.safetensors").read_bytes()
    assert results(history(own_store, alone.hash)) == results(history(store, alone.hash))
