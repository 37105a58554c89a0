"""Real training on real clusters that lose machines."""

import gzip
import json
import time
from pathlib import Path

import psutil
import pytest

from tests.cluster import CENTRAL, EAST, has_slurm, running_cluster
from tests.posttrain_tests.tiny import tiny_config
from tests.project import is_gone, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(tmp_path_factory, flaky):
    env = flaky | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with running_cluster(tmp_path_factory.mktemp("cluster"), "v5p-16", "H100", env=env) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.command("--revive", CENTRAL)
    return running


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    config = tiny_config(tmp_path_factory.mktemp("tiny"))
    return [
        f"model={config.model}",
        f"train_data={config.train_data}",
        "batch_size=4",
        "adapter.rank=4",
        "steps=24",
    ]


def weights(step):
    found = {
        file.name: file.read_bytes()
        for file in Path(step["path"].removeprefix("flaky://")).glob("*.safetensors")
    }
    assert found
    return found


def has_checkpointed(project, region):
    claims = [
        json.loads(path.read_text()) for path in project.folder.glob("stores/records/records/*/*.claim")
    ]
    folders = [
        f"*-{c['hash'][:12]}" for c in claims if c["region"] == region and c["function"] == "train_dpo"
    ]
    return any(
        list(project.folder.glob(f"stores/records/{folder}/*.work/checkpoints/*.json")) for folder in folders
    )


def test_a_dpo_gang_that_loses_a_host_ends_with_the_weights_of_one_left_alone(
    fleet, cluster, tiny, flaky, tmp_path
):
    project = fleet("checkpoint_seconds = 0", f"flaky://{tmp_path}/project/stores")  # As on a bucket.
    project.env = flaky
    project.script(
        "from posttrain import DpoConfig, dpo\nmain(lambda config: dpo(config).train, DpoConfig())"
    )
    launch = project.start("experiment.py", "--json", *tiny, "resources.accelerator=v5p-16")
    until(
        lambda: has_checkpointed(project, CENTRAL) or (launch.poll() is not None and project.finish(launch)),
        300,
    )
    claims = [
        json.loads(path.read_text()) for path in project.folder.glob("stores/records/records/*/*.claim")
    ]
    leader = psutil.Process(
        next(claim["holder"]["pid"] for claim in claims if claim["function"] == "train_dpo")
    )
    cluster.command("--preempt", CENTRAL, "--node", "v5p-16/1")
    until(lambda: is_gone(leader))
    disturbed = project.finish(launch).steps["train_dpo"]
    assert (disturbed["region"], disturbed["attempts"]) == (EAST, 2)
    assert project.stepwell("show", "train_dpo", "--json").json["history"][1]["resumed_from"]
    alone = project.run(*tiny, "resources.accelerator=v5p-16", "--force", "train_dpo").steps["train_dpo"]
    assert weights(disturbed) == weights(alone)


def test_a_dpo_sweep_outlives_a_region_with_the_same_weights_and_each_input_crosses_once(
    fleet, cluster, tiny
):
    project = fleet("checkpoint_seconds = 0")
    project.write(
        "sweep.yaml",
        "experiment: posttrain:dpo\nbase: {resources.accelerator: H100}\nmatrix: {seed: [0, 1, 2]}",
    )
    launch = project.start("-P", "-m", "stepwell", "sweep", "sweep.yaml", "--json", *tiny)
    until(
        lambda: has_checkpointed(project, CENTRAL) or (launch.poll() is not None and project.finish(launch)),
        300,
    )
    cluster.command("--kill", CENTRAL)
    runs = [step for step in project.finish(launch).steps.values() if step["function"] == "train_dpo"]
    (moved,) = [step for step in runs if step["attempts"] > 1]
    assert moved["region"] == EAST
    copies = [json.loads(path.read_text()) for path in project.folder.glob("stores/*/copies/*/*.end")]
    assert copies and all((copy["attempt"], copy["outcome"]) == (1, "done") for copy in copies)
    again = project.stepwell("sweep", "sweep.yaml", "--json", "--force", moved["name"], *tiny).steps[
        moved["name"]
    ]
    assert again["path"] != moved["path"] and weights(again) == weights(moved)
    for history in project.folder.glob("stores/records/runs/*/history.jsonl.gz"):
        rows = map(json.loads, gzip.decompress(history.read_bytes()).splitlines())
        assert [row["_step"] for row in rows if "train/loss" in row] == list(range(1, 25))


@pytest.mark.skipif(not has_slurm(), reason="needs root, and Slurm as .ci/run installs it")
@pytest.mark.timeout(1200)
def test_a_dpo_sweep_over_slurm_and_ray_is_preempted_in_each_and_ends_as_a_local_one(
    fleet, cluster, tiny, tmp_path
):
    project = fleet("checkpoint_seconds = 1")
    project.env = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # As on the Ray clusters.
    project.write(
        "sweep.yaml", "experiment: posttrain:dpo\nbase: {resources.accelerator: H100}\nmatrix: {seed: [0, 1]}"
    )
    sweep = ["sweep", "sweep.yaml", "--json", *tiny[:-1], "steps=300"]
    ray_only = (project.folder / "stepwell.toml").read_text().partition(f"[regions.{EAST}]")[0]
    with running_cluster(tmp_path / "slurm", "H100", flags=["--slurm"]) as slurm:
        region = f'slurm = {{}}\nslurm_conf = "{slurm.folder}/slurm.conf"\nstore = "stores/slurm"'
        project.write("stepwell.toml", f"{ray_only}[regions.slurm]\n{region}\naccelerators = {{ H100 = 1 }}")
        launch = project.start("-P", "-m", "stepwell", *sweep)
        preempt = {
            "slurm": slurm.preempt_slurm,
            CENTRAL: lambda: cluster.command("--preempt", CENTRAL, "--node", "H100", "--notice", 60),
        }
        while preempt and launch.poll() is None:
            for name in [name for name in preempt if has_checkpointed(project, name)]:
                preempt.pop(name)()
            time.sleep(0.1)
        disturbed = project.finish(launch).steps
    endings = [json.loads(path.read_text()) for path in project.folder.glob("stores/records/records/*/*.end")]
    assert {each["region"] for each in endings if each["outcome"] == "stopped"} == {"slurm", CENTRAL}
    local = project.stepwell(*sweep, "--local", "--store", tmp_path / "local").steps
    runs = [name for name, step in local.items() if step["function"] == "train_dpo"]
    assert len(runs) == 2 and all(weights(local[name]) == weights(disturbed[name]) for name in runs)
