"""Logging to W&B through the real client, against a stand-in for its server."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from analysis import read_archive
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome, new_id
from executor.tracking.uploader import run_id
from tests.project import is_gone, until
from tests.wandb_server import API_KEY, WandbServer

TRAINER = """
@dataclass(frozen=True)
class Config:
    lr: float = 0.5

@step
def train(ctx, lr: float):
    last = ctx.last_checkpoint
    for n in range(last.step + 1 if last else 1, 7):
        ctx.log({"loss": lr / n}, step=n)
        ctx.log({"attempt": 2 if last else 1}, step=n)
        if n == 3:
            with ctx.checkpoint(n): pass
        if n == 5 and os.environ.get("HOLD"):
            note("holding")
            wait_for("go")

@step
def silent(ctx, trained): pass

main(lambda config: silent(train(config.lr)), Config())
"""
AFTER_A_RESUME = [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]


@pytest.fixture
def server(project):
    with WandbServer() as server:
        project.script(TRAINER)
        project.env = server.env(project.folder) | {"WANDB_PROJECT": "tuning"}
        yield server


def killed_half_way(project, once):
    driver = project.start("experiment.py", HOLD="1")
    until(lambda: project.notes() and once())
    family = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    until(lambda: all(map(is_gone, family)))


def test_a_step_is_one_run_across_attempts_and_a_new_one_after_force(project, server):
    server.fail("FileStream", 429, 500)
    killed_half_way(project, once=lambda: server.runs)
    project.run()
    (run,) = server.runs.values()
    assert [(row["global_step"], row["attempt"]) for row in run.rows] == AFTER_A_RESUME
    assert (run.name, run.state, run.config["lr"], set(run.tags)) == (
        "train",
        "finished",
        0.5,
        {"local", "cpu"},
    )
    requests = len(server.requests)
    project.run()
    assert len(server.requests) == requests
    project.run("--force", "train")
    assert len(server.runs) == 2
    assert not any(
        API_KEY.encode() in path.read_bytes()
        for path in project.folder.glob("outputs/**/*.*")
        if path.is_file()
    )


def test_an_outage_fails_nothing_and_the_next_launch_sends_the_rest(project, server):
    server.hook = lambda *_: 503
    finished = project.run()
    assert finished.steps["train"]["state"] == "done" and "W&B is missing" in finished.err
    server.hook = lambda *_: None
    assert project.run().steps["train"]["state"] == "cached"
    assert [len(run.rows) for run in server.runs.values()] == [6]


def test_offline_files_import_as_one_run_with_each_step_once(project, server):
    project.env |= {"WANDB_MODE": "offline"}
    killed_half_way(project, once=lambda: list(project.folder.glob("wandb/offline-*/*.wandb")))
    project.run()
    project.stepwell("import", *sorted(project.folder.glob("wandb/offline-*/*.wandb")), "--out", "archive")
    (run,) = read_archive(str(project.folder / "archive"))
    curve = run.curves()["attempt"]
    assert list(zip(curve[0], curve[1], strict=True)) == AFTER_A_RESUME
    assert not server.requests


@pytest.mark.slow
def test_a_deleted_run_blocks_no_other_and_a_pruned_run_has_not_failed(tmp_path):
    ledger, claims = Ledger.open(str(tmp_path / "store")), []
    for digit, outcome in zip("12", (Outcome.DONE, Outcome.PAUSED), strict=True):
        provenance = {"accelerator": None, "config": {"lr": 1}}
        claims.append(Claim(digit * 64, 1, new_id(), "train", "train", {}, 10, provenance=provenance))
        ledger.acquire(claims[-1])
        ledger.files.write(claims[-1].history, b'{"_step": 1, "loss": 0.5}\n')
        ledger.end(claims[-1].ending(outcome))
    gone = run_id(claims[0])
    refusal = json.dumps({"errors": [{"message": f"run {gone} was previously created and deleted"}]}).encode()
    with WandbServer() as server:
        server.hook = lambda name, given: name == "UpsertBucket" and given["name"] == gone and (409, refusal)
        steps = json.dumps([[claim.hash, "train", None] for claim in claims])
        command = [sys.executable, "-c", "from executor.tracking.uploader import main; main()"]
        sent = subprocess.run(
            [*command, ledger.files.root, "tuning"],
            input=steps.encode(),
            env=os.environ | server.env(tmp_path),
            capture_output=True,
            process_group=0,
        )
    (run,) = server.runs.values()
    assert (run.state, "pruned" in run.tags, sent.returncode) == ("killed", True, 0), sent
