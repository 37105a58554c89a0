"""Runs real trainers, in the environment that `scripts/trainer_env` builds and $TRAINER_ENV names."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import psutil
import pytest

from tests.project import Project, is_gone, until

SECONDS = 1500  # Each start of a program imports PyTorch.


@pytest.fixture
def trainer_env(project):
    if not (env := os.environ.get("TRAINER_ENV")):
        pytest.skip("Run scripts/trainer_env FOLDER, and set TRAINER_ENV to that folder")
    project.env |= {
        "PATH": f"{Path(env).absolute()}/bin:{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def finish(process, status=0):
    out, err = process.communicate(timeout=SECONDS)
    assert process.returncode == status, f"{out}\n{err}"
    return json.loads(out)


def undisturbed(project, *argv):
    """Start a launch in a copy of the project, with a store of its own."""
    copy = Project(
        shutil.copytree(project.folder, project.folder.with_name("undisturbed")), dict(project.env)
    )
    copy.started = project.started
    return copy.start(*argv, "--json")


def checkpoints(project):
    """The steps of the checkpoints that the store has."""
    records = project.folder.glob("outputs/*/*.work/checkpoints/*-step-*.json")
    with contextlib.suppress(FileNotFoundError):
        return sorted(int(record.stem.rpartition("-")[2]) for record in records)
    return []


def await_checkpoint(project, process, after):
    until(lambda: process.poll() is not None or any(step > after for step in checkpoints(project)), SECONDS)
    assert process.poll() is None, process.communicate()


def kill_all(process):
    """`kill -9` a launch and every process that it started."""
    tree = [driver := psutil.Process(process.pid), *driver.children(recursive=True)]
    for each in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    until(lambda: all(map(is_gone, tree)))
    process.communicate()


def finished_step(launch):
    (step,) = (step for step in launch["steps"] if step["state"] == "done")
    return step


def history(step):
    """A finished step's metrics, without times."""
    rows = map(json.loads, Path(f"{step['path']}.work/history.jsonl").read_text().splitlines())
    return list(filter(lambda row: len(row) > 1, map(without_timings, rows)))


def without_timings(metrics):
    varying = re.compile(r"(time|timestamp|per_second)$|^system/")
    return {name: value for name, value in metrics.items() if not varying.search(name)}


def halve_and_kill(project, file, rung):
    """Run a sweep, kill it once the survivor has saved after the rung, and run it again."""
    argv = ("-P", "-m", "stepwell", "sweep", file, "--json", "--no-canary", "--workers=3")
    process = project.start(*argv, STEPWELL_CHECKPOINT_SECONDS="1")
    await_checkpoint(project, process, after=rung)
    kill_all(process)
    saved = checkpoints(project)
    return finish(project.start(*argv)), saved
