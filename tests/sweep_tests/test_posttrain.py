import html
from collections import Counter
from pathlib import Path

import pytest

from tests.posttrain_tests.tiny import tiny_config, tiny_pairs, write_rows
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
        folder = Path(finished.steps["lr1e2/train_dpo"]["path"])
        return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}

    halved = lab.sweep("--halving", *tiny)
    assert states(halved) == {"lr1e5": "pruned", "lr1e2": "done"}
    assert halved.steps["lr1e2/train_dpo"]["attempts"] == 2
    survivor = weights(halved)
    assert survivor
    assert weights(lab.sweep("--only", "lr1e2", "--force", "train_dpo", *tiny)) == survivor

    smoke = lab.sweep("--smoke", *tiny)
    # These few rows all fit in a smoke run, so what is built on its tokens alone is reused.
    reused = {name: state for name, state in smoke.column("state").items() if state != "done"}
    assert reused == {"cache_stats": "cached", "reference_logprobs": "cached"}
    assert smoke.steps["lr1e5/train_dpo"]["result"] == {"steps": 5}
    assert Path(smoke.steps["lr1e5/export"]["path"], "merged").is_dir()


@pytest.mark.slow  # test_one_verdict.py does the same with toy steps.
def test_the_sweep_rank_and_the_page_agree_and_final_evals_add_to_the_runs(project, tiny, tmp_path):
    project.write(
        "sweep.yaml",
        """
        experiment: posttrain:dpo
        base: {adapter.rank: 4, steps: 2, lm_eval: null}
        matrix: {lr: [1e-5, 1e-2]}
        select: {minimize: eval/val/loss, winner_only: export}
    """,
    )

    def command(*words):
        return project.finish(project.start("-P", "-m", "stepwell", *words, "--json")).json

    first = Lab(project).sweep(*tiny).json
    assert "compared in pairs" in first["verdict"]["detail"]
    assert first["verdict"]["detail"] in html.unescape(Path(first["report"]).read_text())

    test = write_rows(tmp_path / "test", tiny_pairs(7, 1))
    again = Lab(project).sweep(*tiny, f"final_evals.test={test}").json
    ranking = command("rank", "outputs", "--minimize", "eval/val/loss")
    assert ranking["verdict"] == first["verdict"] == again["verdict"]
    assert (len(ranking["used"]), ranking["notices"]) == (2, [])
    compared = command("compare", "lr1e5", "lr1e2", "--examples", "eval/test/loss")
    assert list(compared["config"]) == ["lr"]
    assert compared["examples"]["largest"][0]["text"].startswith("prompt: ")
