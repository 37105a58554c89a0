"""What every backend must do. A subclass's `fleet` fixture makes a project with two hosts of H100s."""

import contextlib
import functools
import json
import os
import signal
import time
import tomllib
from pathlib import Path

import psutil
import pytest

from tests.cluster_tests.trainer import holding, notes, trainer
from tests.project import is_gone, until

SECRET = "hunter2-b8f1c0"
ONE_GPU = "main(train().options(resources=GPU))"
PROGRAM = """
    import json, os, pathlib, signal, sys, time
    rank, go = os.environ["NODE_RANK"], pathlib.Path(sys.argv[1])
    def report(**row):
        if rank == "0":
            print(json.dumps(row), file=open(os.environ["STEPWELL_METRICS"], "a"), flush=True)
    if resume := os.environ["STEPWELL_RESUME"]:
        pathlib.Path(os.environ["STEPWELL_OUT"], rank).touch()
        names = ["PET_NNODES", "PET_NODE_RANK", "WORLD_SIZE", "PET_NPROC_PER_NODE"]
        shards = sorted(os.listdir(f"{resume}/model"))
        report(result={"shards": shards, "env": [os.environ[name] for name in names]})
        sys.exit()
    (saved := pathlib.Path(os.environ["STEPWELL_CHECKPOINTS"], "one/model")).mkdir(parents=True)
    (saved / rank).touch()
    go.with_name(f"hang-{rank}").touch()
    while not go.with_name("hang-1").exists():
        time.sleep(0.05)
    report(step=1, checkpoint="one")
    while saved.exists():
        time.sleep(0.05)
    sys.exit("rank 1 broke") if rank == "1" else time.sleep(600)
"""


def starts(project):
    """The checkpoint from which each attempt started."""
    return [int(note[3]) for note in notes(project, "start") if note[2] == "0"]


def worker(project, rank=0):
    return psutil.Process([int(note[4]) for note in notes(project, "start") if note[2] == str(rank)][-1])


def files_that_hold(text, *folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


class Conformance:
    def test_steps_get_sources_and_secrets_and_a_failure_stays_its_own(self, fleet):
        project = fleet()
        project.write("corpus.txt", "a bb")
        project.script("""
            @step
            def count(ctx, text):
                print("using", os.environ["DB_PASS"])
                (ctx.out / "words").write_text(text.path.read_text())
                return os.environ["DB_PASS"][::-1]
            @step
            def read(ctx, counted): return (counted.path / "words").read_text()
            @step
            def crash(ctx, after): os._exit(7)
            counted = count(Source("corpus.txt")).options(secrets=["DB_PASS"])
            main(crash(read(counted)))
        """)
        steps = project.run(status=1, DB_PASS=SECRET).steps
        assert (steps["count"]["result"], steps["read"]["result"]) == (SECRET[::-1], "a bb")
        assert "status 7" in steps["crash"]["error"] and steps["crash"]["attempts"] == 1
        assert not files_that_hold(SECRET, project.folder.parent)

    @pytest.mark.slow
    def test_a_notice_to_the_worker_is_followed_by_a_checkpoint_and_a_resume(self, fleet):
        project = trainer(fleet(), ONE_GPU)
        launch = project.start("experiment.py", "--json")
        holding(project)
        worker(project).terminate()
        assert project.finish(launch).steps["train"]["result"] == 21 and starts(project) == [0, 3]

    @pytest.mark.slow
    def test_stopping_a_launch_checkpoints_its_steps_and_leaves_no_worker(self, fleet):
        project = trainer(fleet(), ONE_GPU)
        launch = project.start("experiment.py")
        holding(project)
        process = worker(project)
        launch.send_signal(signal.SIGTERM)
        project.finish(launch, status=128 + signal.SIGTERM)
        until(lambda: is_gone(process))
        assert project.run().steps["train"]["result"] == 21 and starts(project) == [0, 3]

    @pytest.mark.slow
    def test_a_step_that_ignores_its_timeout_is_killed(self, fleet):
        project = fleet()
        project.script("""
            @step
            def hang(ctx):
                note(os.getpid())
                time.sleep(600)
            main(hang().options(timeout=5))
        """)
        assert "past its timeout" in project.run(status=1).steps["hang"]["error"]
        with contextlib.suppress(psutil.NoSuchProcess):
            until(functools.partial(is_gone, psutil.Process(int(project.notes()[0]))))


class RemoteConformance(Conformance):
    @pytest.mark.slow
    def test_the_budget_stops_a_job_whose_coordinator_is_dead(self, fleet, tmp_path):
        project = trainer(fleet("prices = { H100 = 3600 }\nlease_seconds = 40"), ONE_GPU)
        launch = project.start("experiment.py", "--budget", 60)
        holding(project)
        coordinators = psutil.Process(launch.pid).children()
        launch.kill()
        until(lambda: all(map(is_gone, coordinators)))
        assert not list(tmp_path.rglob("*.1.end"))
        (ending,) = until(lambda: time.sleep(1) or list(tmp_path.rglob("*.1.end")), seconds=180)
        assert json.loads(ending.read_bytes())["outcome"] == "stopped"
        assert list(tmp_path.rglob("*-step-3.json"))

    @pytest.mark.slow
    def test_the_doctor_passes_and_leaves_nothing(self, fleet):
        project = fleet()
        region, *_ = tomllib.loads((project.folder / "stepwell.toml").read_text())["regions"]
        found = project.stepwell("doctor", region, "--json").json["checks"]
        passed = {each["check"] for each in found if each["status"] == "ok"}
        assert passed >= {"store", "job", "libraries", "secrets", "resume", "attention"}
        assert not list(project.folder.rglob("doctor-*"))

    @pytest.mark.slow
    def test_a_killed_worker_resumes_from_its_last_checkpoint(self, fleet):
        project = trainer(fleet(), ONE_GPU)
        launch = project.start("experiment.py", "--json")
        holding(project)
        worker(project).kill()
        project.write("go", "")
        assert project.finish(launch).steps["train"]["result"] == 21 and starts(project) == [0, 2]

    @pytest.mark.slow
    def test_a_job_outlives_its_coordinator_and_commits(self, fleet):
        project = trainer(fleet(), ONE_GPU)
        launch = project.start("experiment.py")
        holding(project)
        coordinators = psutil.Process(launch.pid).children()
        launch.kill()
        until(lambda: all(map(is_gone, coordinators)))
        project.write("go", "")
        assert project.run().steps["train"]["attempts"] == 1 and starts(project) == [0]

    @pytest.mark.slow
    def test_a_gang_that_loses_a_rank_resumes_and_starts_jax_only_where_it_is_imported(self, fleet):
        ending = """
@step
def with_jax(ctx, after):
    import jax
    return jax.process_count()
@step
def without_jax(ctx, after): return "jax" in sys.modules
two = Resources(hosts=2)
main(with_jax(without_jax(train().options(resources=two)).options(resources=two)).options(resources=two))
"""
        project = trainer(fleet(), ending)
        launch = project.start("experiment.py", "--json")
        holding(project, 2)
        worker(project, rank=1).kill()
        holding(project, 4)
        project.write("go", "")
        assert project.finish(launch).column("result") == {"train": 21, "without_jax": False, "with_jax": 2}
        assert starts(project) == [0, 2]

    @pytest.mark.slow
    def test_a_program_on_two_hosts_fails_as_one_and_resumes_with_every_shard(self, fleet):
        project = fleet()
        project.write("train.py", PROGRAM)
        project.script(f"""
            program = command(["{{python}}", "train.py", "{project.folder}/go"])
            main(program.options(name="train", resources=Resources(hosts=2)))
        """)
        assert "rank 1 broke" in project.run(status=1).steps["train"]["error"]
        step = project.run().steps["train"]
        assert step["result"] == {"shards": ["0", "1"], "env": ["2", "0", "2", "1"]}
        assert sorted(os.listdir(step["path"].removeprefix("flaky://"))) == ["0", "1"]
