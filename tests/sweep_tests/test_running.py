import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.sweep_tests.conftest import members, states

GRID = "base: {steps: 2}\nmatrix: {lr: [4, 5], seed: [0, 2]}\n"


def test_members_share_work_with_each_other_with_scripts_and_with_wider_grids(lab):
    lab.write(GRID)
    script = lab.project.run("lr=5", "seed=2", "steps=2")
    lab.project.executed()
    first = lab.sweep()
    assert members(first)["lr5_seed2"]["steps"] == list(script.column("hash").values())
    assert states(first) == {
        "lr4_seed0": "done",
        "lr4_seed2": "done",
        "lr5_seed0": "done",
        "lr5_seed2": "cached",
    }
    assert not lab.executed("prepare")

    lab.write(GRID.replace("[4, 5]", "[4, 5, 6]"))
    table = lab.project.stepwell("sweep", "sweep.yaml", "--dry-run").out.splitlines()
    assert "lr4_seed0 4 0 cached" in (" ".join(line.split()) for line in table)
    assert "lr6_seed2 6 2 planned train, export" in (" ".join(line.split()) for line in table)
    lab.sweep()
    assert {(lr, seed) for lr, seed, _ in lab.executed("train")} == {("6.0", "0"), ("6.0", "2")}


def test_select_ranks_by_the_mean_and_only_the_winner_goes_on(lab):
    # The tie-break is needed: every export reports 1, and every run's last step is 2.
    lab.project.edit("experiment.py", '"loss": lr', '"loss": -lr, "flat": 1')
    lab.write(GRID + "select: {maximize: flat, then_minimize: loss, mean_over: seed, winner_only: export}")
    finished = lab.sweep()
    ranking = [(group["key"], group["runs"], group["metrics"]["loss"]) for group in finished.json["ranking"]]
    assert ranking == [({"lr": 5}, 2, -5), ({"lr": 4}, 2, -4)]
    assert "1 lr=5 2 1 -5" in (" ".join(line.split()) for line in finished.err.splitlines())
    exports = {name: state for name, state in finished.column("state").items() if "export" in name}
    assert [name for name in exports if exports[name] == "done"] == ["lr5_seed0/export", "lr5_seed2/export"]

    page = Path(finished.json["report"])
    selection = json.loads(page.with_name("sweep_selection.json").read_text())
    assert page.is_file()
    assert [(group["key"], group["runs"]) for group in selection["groups"]] == [
        ({"lr": 5}, 2),
        ({"lr": 4}, 2),
    ]


def test_sweep_and_rank_average_over_the_same_seeds_and_print_the_same_table(lab):
    script = lab.project.folder / "experiment.py"
    script.write_text(re.sub(r"\bseed\b", "rollout_seed", script.read_text()))
    # Alone, the second seed would pick lr 6.
    lab.write("base: {steps: 2}\nmatrix: {lr: [5, 6], rollout_seed: [0, 2]}\nselect: {maximize: score}")
    swept = lab.sweep()
    rank = ("rank", "outputs", "--maximize", "score")
    assert swept.json["winner"] == lab.project.stepwell(*rank, "--json").json["groups"][0]["key"] == {"lr": 5}
    for text in (swept.err, lab.project.stepwell(*rank).out):
        assert "1 lr=5 2 1.800 ± 7.071" in " ".join(text.split())


def test_sweep_rank_and_the_report_settle_an_exact_tie_alike(lab):
    lab.project.edit("experiment.py", '"loss": lr', '"loss": 1')
    axes = "matrix: {lr: [10, 9], adapter: [{rank: 16}, {rank: 8}]}"
    lab.write(f"base: {{steps: 1}}\n{axes}\nselect: {{minimize: loss}}")
    swept = lab.sweep().json
    expected = [(8, 9), (8, 10), (16, 9), (16, 10)]
    assert [(each["key"]["adapter"]["rank"], each["key"]["lr"]) for each in swept["ranking"]] == expected
    ranked = lab.project.stepwell("rank", "outputs", "--minimize", "loss", "--json").json
    assert [(each["key"]["adapter.rank"], each["key"]["lr"]) for each in ranked["groups"]] == expected
    report = json.loads(Path(swept["report"]).with_name("sweep_selection.json").read_text())
    assert [each["key"] for each in report["groups"]] == [each["key"] for each in swept["ranking"]]


def test_a_mistyped_metric_is_named_and_loses_no_work(lab):
    lab.write("base: {steps: 2}\nselect: {maximize: scor}")
    assert "line 3: No run has the metric 'scor'. Did you mean 'score'?" in lab.sweep(status=2).err
    lab.project.edit("sweep.yaml", "scor", "score")
    assert states(lab.sweep()) == {"sweep": "cached"}


def test_one_bug_costs_two_canaries_and_not_the_whole_sweep(lab):
    lab.write("matrix: {lr: [1, 2, 3, 4, 5, 6]}")
    lab.project.write("broken", "")
    finished = lab.sweep("--workers", "4", status=1)
    assert len(lab.executed("crash")) == 2
    assert sorted(states(finished).values()) == ["failed"] * 2 + ["planned"] * 4


def test_a_member_that_fails_alone_stops_nobody_and_alone_is_retried(lab):
    lab.write(GRID + "select: {maximize: score}")
    diverges = lab.project.write("diverge-5.0-0", "")
    finished = lab.sweep(status=1)
    assert [name for name, state in states(finished).items() if state != "done"] == ["lr5_seed0"]
    assert finished.json["winner"] == {"lr": 4}, "the seed that is left would have won"
    diverges.unlink()
    lab.project.executed()
    assert lab.sweep().json["winner"] == {"lr": 5}
    assert {(lr, seed) for lr, seed, _ in lab.executed("train")} == {("5.0", "0")}


def test_a_wrong_file_runs_nothing(lab):
    lab.write("matrix: {lr: [1, fast]}")
    assert lab.sweep(status=2).err == "error: sweep.yaml, line 2: lr: expected a number, but got 'fast'.\n"
    assert not (lab.project.folder / "outputs").exists()


def test_a_project_may_have_its_own_analysis_and_executor_and_may_print(lab):
    lab.project.write("analysis.py", "def tilt(lr):\n    return -lr\n")
    lab.project.write("executor.py", "raise ImportError")
    lab.project.edit("experiment.py", "import os,", "print('importing')\nimport analysis, os,")
    lab.project.edit("experiment.py", '"loss": lr', '"loss": analysis.tilt(lr)')
    lab.write("base: {steps: 2}\nmatrix: {lr: [1, 2]}\nselect: {minimize: loss}")
    finished = lab.sweep()
    assert finished.json["winner"] == {"lr": 2}
    assert Path(finished.json["report"]).is_file()

    # An edit of the same size and time, which Python's bytecode cache cannot see.
    before = (helper := lab.project.folder / "analysis.py").stat()
    lab.project.edit("analysis.py", "-lr", "+lr")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert lab.sweep().json["winner"] == {"lr": 1}


def test_a_sweep_halves_and_reports_on_a_bucket(lab, bucket):
    lab.write("base: {steps: 4}\nmatrix: {lr: [4, 5], seed: 1}\nselect: {maximize: score}\nhalving: true")
    finished = lab.sweep("--store", bucket)
    assert states(finished) == {"lr4": "pruned", "lr5": "done"}
    assert Path(finished.json["report"]) == lab.project.folder / "reports/sweep.html"


def test_help_does_not_import_the_driver():
    check = (
        "import sys, stepwell.cli; assert not {'stepwell.sweep.driver', 'optuna', 'yaml'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", check]).returncode == 0
