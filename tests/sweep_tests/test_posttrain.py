from collections import Counter
from pathlib import Path

import pytest

from tests.posttrain_tests.tiny import tiny_config
from tests.sweep_tests.conftest import Lab, members, states

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    config = tiny_config(tmp_path_factory.mktemp("tiny"))
    return [f"model={config.model}", f"train_data={config.train_data}", "batch_size=4"]


@pytest.mark.parametrize(
    ("name", "count"),
    [("tune_lora", 18), ("full_dpo", 3), ("quick", 3), ("tune_lora_8b", 18), ("full_dpo_8b", 3)],
)
def test_a_shipped_sweep_tokenizes_and_scores_its_reference_once(project, tiny, name, count):
    planned = Lab(project).sweep("--dry-run", *tiny, file=ROOT / f"sweeps/{name}.yaml")
    functions = Counter(planned.column("function").values())
    assert (functions["tokenize"], functions["reference_logprobs"], functions["train_dpo"]) == (1, 1, count)


def test_the_shipped_script_is_a_member_of_the_shipped_sweep(project, tiny):
    member = members(Lab(project).sweep("--dry-run", *tiny, file=ROOT / "sweeps/tune_lora.yaml"))[
        "lora_lr1e5_seed0"
    ]
    script = project.run("--dry-run", *tiny, script=ROOT / "experiments/tune_lora/lr1e5_seed0.py")
    assert member["steps"] == list(script.column("hash").values())


def test_a_survivor_of_halving_is_bit_identical_and_a_smoke_run_stands_apart(project, tiny):
    project.write(
        "sweep.yaml",
        """
        experiment: posttrain:dpo
        base: {adapter.rank: 4, steps: 8}
        matrix: {lr: [1e-5, 1e-2]}
        select: {minimize: eval/val/loss}
    """,
    )
    lab = Lab(project)

    def weights(finished):
        folder = Path(finished.steps["lr0p01/train_dpo"]["path"])
        return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}

    halved = lab.sweep("--halving", *tiny)
    assert states(halved) == {"lr1e5": "pruned", "lr0p01": "done"}
    assert halved.steps["lr0p01/train_dpo"]["attempts"] == 2
    survivor = weights(halved)
    assert survivor
    assert weights(lab.sweep("--only", "lr0p01", "--force", "train_dpo", *tiny)) == survivor

    smoke = lab.sweep("--smoke", *tiny)
    assert set(smoke.column("state").values()) == {"done"}
    assert smoke.steps["lr1e5/train_dpo"]["result"] == {"steps": 5}
    assert Path(smoke.steps["lr1e5/export"]["path"], "merged").is_dir()
