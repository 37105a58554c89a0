"""Logging to W&B through the real client, against a stand-in for its server."""

import psutil
import pytest

from analysis import read_archive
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
