"""A real Slurm with two nodes, each with two H100."""

import os
import re
from pathlib import Path

import pytest

from tests.cluster import has_slurm, running_cluster
from tests.cluster_tests.conformance import ONE_GPU, SECRET, RemoteConformance, files_that_hold, starts
from tests.cluster_tests.trainer import holding, trainer
from tests.project import until

pytestmark = pytest.mark.skipif(not has_slurm(), reason="needs root, and Slurm as .ci/run installs it")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("slurm"), "H100:2", flags=["--slurm", "--nodes=2"]) as it:
        yield it


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    cluster.slurm("scancel", "--me")


def jobs(cluster, *flags):
    return cluster.slurm("squeue", "--noheader", "--format=%i", *flags)


class TestConformance(RemoteConformance):
    pass


def test_small_steps_share_a_batch_job_and_options_stay_text(fleet, cluster):
    project = fleet(region_settings="max_jobs = 2")
    comment = f"$(touch {project.folder}/ran) 'a\\n#SBATCH --hold"
    project.edit("stepwell.toml", '"main"', f'"main", mem = "2G", comment = "{comment}"')
    project.write("tool.sh", "#!/bin/sh\n")
    (project.folder / "tool.sh").chmod(0o755)
    (store := project.folder / "stores" / "slurm").mkdir(parents=True)
    store.chmod(0o775)
    project.script("""
        @step
        def where(ctx, n: int):
            assert os.system("./tool.sh") == 0
            names = ["SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "SLURM_MEM_PER_NODE", "SLURM_CPUS_PER_TASK"]
            return [os.environ.get(name) for name in names]
        big = Resources(accelerator="H100:2", cpus=3, memory="1GiB")
        main([*(where(n).options(name=f"small{n}") for n in range(10)), where(-1).options(resources=big)])
    """)
    results = project.run().column("result")
    assert results.pop("where")[1:] == ["0,1", "1024", "3"]
    assert {tuple(each[1:]) for each in results.values()} == {("", "2048", "1")}
    assert len(ids := {each[0] for each in results.values()}) <= 2
    assert "$(touch" in cluster.slurm("squeue", "-h", "--states=all", f"--jobs={ids.pop()}", "--format=%k")
    assert not (project.folder / "ran").exists()
    assert (store / "agents").stat().st_mode & 0o775 == 0o775  # The group's other users can launch too.
    until(lambda: not jobs(cluster) and not list(project.folder.glob("stores/*/agents/*")))


def test_a_step_reads_what_the_copy_leaves_out_and_reruns_when_that_changes(fleet, tmp_path):
    project = fleet()
    project.write(tmp_path / "scratch" / "a.txt", "1")
    (project.folder / "data").symlink_to(tmp_path / "scratch")
    project.write(".scale", "2")
    project.script("""
        @step
        def read(ctx): return [each.read_text() for each in [*Path("data").glob("*"), *Path().glob(".sc*")]]
        main(read())
    """)
    assert project.run().steps["read"]["result"] == ["1", "2"]
    assert project.run().steps["read"]["state"] == "cached"
    project.write(tmp_path / "scratch" / "a.txt", "3")
    assert project.run("--dry-run").steps["read"]["state"] != "cached"
    (project.folder / os.fsdecode(b"caf\xe9.txt")).touch()
    assert "its name is not UTF-8" in project.run(status=2).err


def test_a_preempted_job_checkpoints_and_only_stepwell_starts_it_again(fleet, cluster):
    project = trainer(fleet(), 'main(train().options(resources=GPU, secrets=["DB_PASS"]))')
    launch = project.start("experiment.py", "--json", DB_PASS=SECRET)
    holding(project)
    state = Path(re.search("StateSaveLocation=(.*)", (cluster.folder / "slurm.conf").read_text())[1])
    assert files_that_hold("STEPWELL_AGENT_KEY", state)  # So this is where Slurm has the environment.
    assert not files_that_hold(SECRET, state, project.folder)
    cluster.preempt_slurm("--nodes=2")
    assert project.finish(launch).steps["train"]["result"] == 21 and starts(project) == [0, 3]
    until(lambda: not jobs(cluster))


@pytest.mark.slow
def test_a_requeued_gang_checkpoints_and_resumes(fleet, cluster):
    project = trainer(fleet(), "main(train().options(resources=Resources(accelerator='H100:2', hosts=2)))")
    launch = project.start("experiment.py", "--json")
    holding(project, 2)
    cluster.slurm("scontrol", "requeue", *jobs(cluster, "--states=running"))
    assert project.finish(launch).steps["train"]["result"] == 21 and starts(project) == [0, 3]
    until(lambda: not jobs(cluster))


@pytest.mark.slow
def test_a_time_limit_gives_notice_before_slurm_ends_the_job(fleet, cluster):
    project = trainer(fleet(), ONE_GPU)
    project.edit("stepwell.toml", '"main"', '"main", time = 1')
    assert project.run().steps["train"]["result"] == 21 and starts(project) == [0, 3]
    assert not jobs(cluster, "--states=timeout")


@pytest.mark.slow
def test_a_step_that_outlasts_the_time_limit_with_no_checkpoint_is_not_started_again(fleet):
    project = fleet()
    project.edit("stepwell.toml", '"main"', '"main", time = 1')
    project.script("@step\ndef long(ctx): time.sleep(600)\nmain(long())")
    step = project.finish(project.start("experiment.py", "--json"), status=1).steps["long"]
    assert step["attempts"] == 1 and "time limit without saving a checkpoint" in step["error"]


@pytest.mark.slow
def test_status_gives_slurms_reason_and_the_queue_stays_within_its_cap(fleet, cluster):
    project = fleet(region_settings="max_jobs = 2")
    project.edit("stepwell.toml", '"main"', '"main", begin = "now+1hour"')
    project.script(
        "@step\ndef work(ctx, n: int): pass\nmain([work(n).options(name=f'w{n}') for n in range(3)])"
    )
    launch = project.start("experiment.py")
    until(lambda: len(jobs(cluster, "--states=pending")) == 2)

    def details():
        return project.stepwell("status", "--json").column("detail")

    until(lambda: "is pending: BeginTime" in (details()["w1"] or ""))
    assert "max_jobs" in details()["w2"] and len(jobs(cluster, "--states=pending")) == 2
    project.stepwell("cancel", "experiment")
    project.finish(launch, status=None)
    assert not jobs(cluster)


@pytest.mark.slow
def test_what_slurm_refuses_is_reported_in_its_words(fleet):
    project = trainer(fleet(), ONE_GPU)
    project.edit("stepwell.toml", '"main"', '"main", acount = "lab"')
    assert "unrecognized option '--acount=lab'" in project.run(status=1).steps["train"]["error"]
    project.edit("stepwell.toml", '"main"', '"gpu"')
    assert "no nodes in the partition gpu" in project.run(status=None).err
