"""The hashes that the first release gave. If one of these fails, users' finished work is about to rerun."""

import shutil

import pytest


def test_every_built_in_step_keeps_its_released_hash(lab):
    lab.write("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    lab.write("b.jsonl", '{"prompt": "d", "chosen": "b", "rejected": "c"}\n')
    lab.write("train.py", "print(1)\n")
    shutil.rmtree(lab.folder / "model")
    lab.write("model/config.json", '{"model_type":"llama"}\n')
    # That model has no sizes, so the launch is refused, but only once every step is hashed.
    steps = lab.run("--dry-run", script="every_step.py", status=2).json["steps"]
    pinned = (lab.folder / "hashes.txt").read_text().splitlines()
    assert {f"{step['function']} {step['hash'][:16]}" for step in steps} == set(pinned)


@pytest.mark.parametrize(
    ("overrides", "loss"), [([], 0.6820), (["adapter=null"], 0.6405)], ids=["lora", "full"]
)
def test_a_finished_run_stays_cached(lab, overrides, loss):
    finished = lab.run("--store", "finished", *overrides)
    assert list(finished.column("state").values()) == ["cached"] * 6
    assert finished.steps["evaluate"]["result"]["eval/val/loss"] == pytest.approx(loss, abs=1e-4)
