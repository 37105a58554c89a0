"""Run, edit and rerun, through real processes."""

import os
import pty
import subprocess
import sys

import pytest

from tests.keeping import keep_and_check, run_and_edit
from tests.sweep_tests.conftest import EXPERIMENT, Lab, states

SCRIPT = """
def helper(text):
    return text.upper()

@step
def prepare(ctx, text: Artifact):
    note("prepare")
    (ctx.out / "text").write_text(helper(text.path.read_text()))

@step
def train(ctx, data: Artifact, lr: float):
    start = ctx.last_checkpoint.step if ctx.last_checkpoint else 0
    note("train from", start)
    print("training on", (data.path / "text").read_text())
    for n in range(start + 1, 3):
        ctx.log({"loss": 1 / n}, step=n)
        with ctx.checkpoint(n, keep=f"at{n}") as folder:
            (folder / "n").write_text(str(n))
        if os.path.exists("crash"):
            raise RuntimeError("crashed")
    return {"accuracy": 0.5}

@step
def score(ctx, run: Artifact, data: Artifact):
    note("score")
    return (run.path / "checkpoints/at1/n").read_text()

@dataclass
class Config:
    lr: float = 1e-5

def build(config: Config):
    data = prepare(Source("corpus.txt"))
    return score(train(data, config.lr), data)

main(build)
"""


@pytest.fixture
def experiment(project):
    project.write("corpus.txt", "abc")
    project.script(SCRIPT)
    project.env["STEPWELL_ASK_SECONDS"] = "0"
    return project


def test_a_launch_stops_and_says_how_to_keep_and_kept_steps_serve_everything(experiment):
    experiment.run("lr=2e-5")
    experiment.executed()
    experiment.edit("experiment.py", "text.upper()", "str.upper(text)")
    stopped = experiment.run("lr=2e-5", "--detach", status=2)
    assert stopped.err.splitlines()[1:] == [
        "  prepare       helper was edited",
        "  train, score  upstream prepare: helper was edited",
        "Nothing was started.",
        "  If the edit is harmless, keep the results:  stepwell keep experiment.py lr=2e-5",
        "  If it matters, run them again:              python experiment.py --json lr=2e-5 --detach --yes",
    ]
    assert experiment.stepwell("why", "prepare", "--json").steps["prepare"]["changes"] == [
        "helper was edited"
    ]

    experiment.edit("experiment.py", 'note("score")', 'note("score", "anew")')
    kept = experiment.stepwell("keep", "prepare", "--json").json
    assert [step["name"] for step in kept["kept"]] == ["prepare", "train"]
    assert [step["refused"] for step in kept["refused"]] == ["its own code changed, and it was not named"]
    assert experiment.executed() == []

    refused = experiment.stepwell("keep", "experiment.py", "lr=3e-5", status=2)
    assert "train  more than code differs: lr: 2e-05 → 3e-05" in refused.err

    assert experiment.run("lr=2e-5", "--yes").column("result")["score"] == "1"
    assert experiment.executed() == ["score anew"]
    assert "training on ABC" in experiment.stepwell("logs", "train").out
    assert (
        "declared harmless:\n  upstream prepare: helper was edited" in experiment.stepwell("why", "train").out
    )
    assert experiment.stepwell("why", "score", "--json").steps["score"]["why"].startswith("score was edited")
    lineage = experiment.stepwell("show", "score", "--json").json["lineage"]
    assert [(step["name"], "kept_from" in step, list(step["sources"])) for step in lineage] == [
        ("score", False, []),
        ("train", True, []),
        ("prepare", True, ["corpus.txt"]),
    ]


def test_at_a_terminal_a_launch_asks_and_unfinished_work_resumes_over_the_edit(experiment):
    crash = experiment.write("crash", "")
    experiment.run(status=1)
    crash.unlink()
    experiment.executed()
    experiment.edit("experiment.py", '"crashed"', '"it crashed"')
    ours, theirs = pty.openpty()
    os.write(ours, b"k\n")
    subprocess.run(
        [sys.executable, "experiment.py"],
        cwd=experiment.folder,
        env=os.environ | experiment.env,
        stdin=theirs,
        stderr=theirs,
        stdout=subprocess.DEVNULL,
        check=True,
        timeout=60,
    )
    assert b"train  train was edited\r\nRun it again (y), keep" in os.read(ours, 10_000)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert experiment.executed() == ["train from 1", "score"]
    assert experiment.stepwell("show", "train", "--json").json["kept"]["over"] == ["train was edited"]


def test_a_halving_sweep_is_kept_with_its_verdicts_and_ranked_once(project):
    project.script(EXPERIMENT)
    project.env["STEPWELL_ASK_SECONDS"] = "0"
    lab = Lab(project)
    lab.write("matrix: {lr: [1, 5], seed: [1]}\nselect: {maximize: score}\nhalving: {at: [4], keep: 0.5}")
    before = lab.sweep()
    assert sorted(states(before).values()) == ["done", "pruned"]
    project.executed()
    project.edit("experiment.py", "weight * 0.9", "0.9 * weight")
    assert "stepwell keep sweep.yaml\n" in lab.sweep(status=2).err
    assert project.stepwell("keep", "sweep.yaml").out.endswith("That leaves nothing to run.\n")
    assert project.stepwell("keep").out == "There is nothing to keep: nothing has to run.\n"
    assert project.stepwell("why").out == "5 steps: 0 to run, 3 cached, 2 pruned\n"
    ranked = project.stepwell("rank", "outputs", "--maximize", "score", "--json").json["groups"]
    assert [group["runs"] for group in ranked if group["runs"]] == [1]
    assert lab.sweep().json["winner"] == before.json["winner"] == {"lr": 5}
    assert project.executed() == []


def test_a_deleted_intermediate_is_rebuilt_only_once_a_step_that_reads_it_runs(project):
    project.script(EXPERIMENT.replace('note("prepare", size)', 'note("prepare"); (ctx.out / "big").touch()'))
    lab, rules = Lab(project), "select: {maximize: score}\nhalving: {at: [4], keep: 0.5}"
    lab.write("matrix: {lr: [1, 5], seed: [1]}\n" + rules)
    os.unlink(lab.sweep().steps["prepare"]["path"] + "/big")
    project.executed()
    project.edit("experiment.py", "weight * 0.9", "0.9 * weight")
    project.stepwell("keep")
    lab.sweep()
    assert project.executed() == []
    lab.write("matrix: {lr: [1, 2, 5], seed: [1]}\n" + rules)
    assert lab.sweep().json["winner"] == {"lr": 5}
    assert lab.executed("prepare") == [[]]
    lab.sweep()
    assert project.executed() == []


def test_a_kept_output_stays_in_its_region_and_its_copy_elsewhere_still_serves(project):
    """Local workers, which are told to write in regions' stores as a fleet's are."""
    launch = """
        from dataclasses import replace
        from executor.driver.dispatch import Dispatch

        def in_a_region(*args, job=Dispatch.job):
            made = job(*args)
            store = os.path.abspath(f"region-{made.claim.name}")
            return replace(made, claim=replace(made.claim, store=store))

        def launch():
            Dispatch.job = in_a_region
            main(read(make(), n=1))

        launch()
    """
    after = keep_and_check(project, run_and_edit(project, launch))
    assert "/region-make/" in after["make"]["path"]
