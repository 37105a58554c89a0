"""Today's code against the tokens, checkpoints and weights that the first release wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

LORA, FULL = [], ["adapter=null"]


def released(lab, *argv, script="experiment.py"):
    finished = lab.run("--store", "finished", *argv, script=script)
    assert set(finished.column("state").values()) == {"cached"}
    return finished.steps


def tokens(step):
    """For each set, the tokens of each example's prompt and answers."""
    folder = Path(step["path"])
    everything = np.fromfile(folder / "tokens.bin", np.int32)
    return {
        file.stem: [
            [part.tolist() for part in np.split(everything[offset:], np.cumsum(lengths))[:-1]]
            for offset, *lengths in np.load(file)
        ]
        for file in folder.glob("sets/*.npy")
    }


def curves(step):
    rows = map(json.loads, Path(step["path"] + ".work/history.jsonl").read_text().splitlines())
    names = ("train/loss", "train/lr", "train/grad_norm", "eval/val/loss")
    return [(row["_step"], name, row[name]) for row in rows for name in names if name in row]


def assert_same_to_rounding(ours, theirs):
    assert ours["train_dpo"]["result"] == theirs["train_dpo"]["result"]
    assert curves(ours["train_dpo"]) == [
        (step, name, pytest.approx(value, abs=1e-4)) for step, name, value in curves(theirs["train_dpo"])
    ]
    for name, value in theirs["evaluate"]["result"].items():
        assert ours["evaluate"]["result"][name] == pytest.approx(value, abs=1e-3), name
    exported = Path(theirs["export"]["path"])
    files = list(exported.glob("*/*.safetensors"))
    assert files
    for file in files:
        weights, expected = load_file(ours["export"]["path"] / file.relative_to(exported)), load_file(file)
        assert weights.keys() == expected.keys()
        for name in expected:  # One update moves a weight by about 1e-2.
            np.testing.assert_allclose(weights[name], expected[name], atol=5e-4, err_msg=name)


def test_tokenizing_gives_the_released_tokens(lab):
    theirs, ours = released(lab, script="tokenizing.py"), lab.run(script="tokenizing.py").steps
    assert theirs.keys() == {"dpo", "sft", "evals"}
    for name, step in theirs.items():
        assert ours[name]["state"] == "done" and len(tokens(step)) == 2
        assert tokens(ours[name]) == tokens(step)
        assert ours[name]["result"].items() >= step["result"].items()


@pytest.mark.parametrize(("overrides", "stopped_at"), [(LORA, 3), (FULL, 4)], ids=["lora", "full"])
def test_a_stopped_run_resumes_and_ends_like_an_unbroken_one(lab, overrides, stopped_at):
    resumed = lab.run("--store", "stopped", *overrides).steps
    ran = {name for name, step in resumed.items() if step["state"] != "cached"}
    assert ran == {"train_dpo", "evaluate", "export"}
    shown = lab.stepwell("show", resumed["train_dpo"]["hash"], "--store", "stopped", "--json").json
    assert [attempt["resumed_from"] for attempt in shown["history"][1:]] == [stopped_at]
    assert_same_to_rounding(resumed, released(lab, *overrides))


def test_an_empty_store_gives_the_cached_result(lab):
    """If this fails, cached results are stale, and the step that changed needs a new version."""
    assert_same_to_rounding(lab.run().steps, released(lab))
