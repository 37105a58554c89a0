"""Rented machines, through a stand-in for `sky` that starts real workers."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import yaml

from tests import fake_sky
from tests.cluster import Cluster
from tests.cluster_tests.conformance import ONE_GPU, SECRET, RemoteConformance, files_that_hold, starts
from tests.cluster_tests.trainer import holding, trainer
from tests.project import until

PARSE = """
import json, sys, sky, yaml
from sky.client.cli.command import cli
from sky.utils import common_utils
for call in map(json.loads, open(sys.argv[1])):
    action, *argv = call["argv"]
    command = cli.commands[action].commands[argv.pop(0)] if action == "api" else cli.commands[action]
    flags = command.make_context(action, argv).params
    if action == "launch":
        common_utils.check_cluster_name_is_valid(flags["cluster"])
        task = sky.Task.from_yaml_config(yaml.safe_load(call["task"]), None, list(flags["secret"]))
        print(json.dumps([task.num_nodes, task.setup, *(each.to_yaml_config() for each in task.resources)]))
"""


@pytest.fixture
def sky(tmp_path):
    yield fake_sky.install(tmp_path / "sky").parent
    for billed in machines(tmp_path / "sky"):
        fake_sky.destroy(billed)


@pytest.fixture
def fleet(sky, flaky, tmp_path):
    options = f'infra = "runpod", command = "{sky}/sky", python = "{sys.executable}"'
    (sky / "stepwell.toml").write_text(f'store = "stores/all"\n[regions.rented]\nskypilot = {{ {options} }}')
    projects = []

    def make(settings="", store=f"flaky://{tmp_path}/stores", **more):
        projects.append(project := Cluster(sky).project(tmp_path / "project", settings, store, **more))
        project.env = flaky
        return project

    yield make
    for project in projects:
        project.close()


def machines(sky):
    return list((sky / "up").iterdir())


def calls(sky, action):
    found = map(json.loads, (sky / "calls").read_text().splitlines())
    return [call for call in found if call["argv"][0] == action]


class TestConformance(RemoteConformance):
    pass


def test_a_result_made_without_a_file_that_was_not_uploaded_is_refused_but_not_lost(fleet):
    project = fleet()
    project.write(".overrides.json", "{}")
    project.script("""
        @step
        def load(ctx): return os.path.exists(".overrides.json")
        @step
        def use(ctx, loaded): pass
        main(use(load()))
    """)
    for _ in range(2):
        steps = project.run(status=1).steps
        assert "It looked for .overrides.json, and rented does not get" in steps["load"]["error"]
        assert (steps["load"]["attempts"], steps["use"]["state"]) == (1, "skipped")
    plan = project.run("--dry-run", STEPWELL_UNTRACKED="[.overrides.json]")
    assert plan.steps["load"]["state"] == "cached"


@pytest.mark.slow
def test_the_cheapest_that_fits_is_rented_reused_and_released_with_only_a_bucket(fleet, sky, bucket):
    project = fleet(store=bucket, region_settings="prices = { H100 = 3, L40S = 1, L4 = 0.5 }")
    project.edit(
        "stepwell.toml", '"runpod"', '"runpod", disk_size = 9, setup = "[ -d ~ ] && echo \'a $b\' > ~/set-up"'
    )
    project.script("""
        @step(estimate=lambda: Estimate(60, memory=30e9))
        def work(ctx, after=None): return [os.environ["HOME"], (Path.home() / "set-up").read_text()]
        big = Resources(accelerator=["H100", "L4", "L40S"], cpus=4, memory="8GiB", disk="1GB")
        main(work(work().options(name="first", resources=big)).options(resources=big))
    """)
    first, second = project.run(AWS_SECRET_ACCESS_KEY=SECRET).column("result").values()
    assert first == second and first[1] == "a $b\n"
    (launch,) = calls(sky, "launch")
    wanted = {"infra": "runpod", "accelerators": "L40S:1", "cpus": "4+", "memory": "8+", "disk_size": 65}
    assert yaml.safe_load(launch["task"])["resources"] == wanted
    assert len(calls(sky, "down")) == 1 and not machines(sky) and not files_that_hold(SECRET, sky)


@pytest.mark.slow
def test_an_idle_machine_is_released_while_others_work_and_the_rest_on_cancel(fleet, sky):
    ending = "@step\ndef quick(ctx): pass\nmain(train(data=quick()).options(resources=GPU))"
    project = trainer(fleet(region_settings="idle_seconds = 1"), ending)
    launch = project.start("experiment.py")
    holding(project)
    until(lambda: len(calls(sky, "down")) == 1 == len(machines(sky)))
    project.stepwell("cancel", "experiment")
    project.finish(launch, status=None)
    assert not machines(sky)


def test_a_launch_that_is_stopped_while_nothing_is_in_stock_rents_nothing_later(fleet, sky):
    project = trainer(fleet(), ONE_GPU)
    project.edit("stepwell.toml", "runpod", "sold-out")
    (unrelated := sky / "requests" / "another-cluster").touch()
    launch = project.start("experiment.py")
    until(lambda: len(list(unrelated.parent.iterdir())) == 2)
    launch.terminate()
    project.finish(launch, status=None)
    assert list(unrelated.parent.iterdir()) == [unrelated]


@pytest.mark.slow
def test_a_machine_ends_by_its_own_timer_when_the_launcher_dies(fleet, sky):
    project = trainer(fleet(region_settings="idle_seconds = 1"), ONE_GPU)
    launch = project.start("experiment.py")
    holding(project)
    launch.kill()
    project.write("go", "")
    until(lambda: not machines(sky), seconds=120)
    assert not calls(sky, "down") and project.run().steps["train"]["state"] == "cached"


@pytest.mark.slow
def test_a_machine_that_is_taken_away_is_replaced(fleet, sky):
    project = trainer(fleet("lease_seconds = 8"), ONE_GPU)
    launch = project.start("experiment.py", "--json")
    holding(project)
    fake_sky.destroy(*machines(sky))
    project.write("go", "")
    assert project.finish(launch).steps["train"]["result"] == 21 and starts(project) == [0, 2]
    assert len(calls(sky, "launch")) == len(calls(sky, "down")) == 2


@pytest.mark.slow
def test_what_cannot_be_rented_is_reported(fleet, sky):
    project = trainer(fleet(store="folder"), ONE_GPU)
    assert "Set store to a bucket" in project.run(status=2).err
    project = fleet()
    project.edit("stepwell.toml", "runpod", "nowhere")
    assert "not a valid cloud" in project.run(status=1).steps["train"]["error"]
    project.edit("stepwell.toml", "/sky/sky", "/sky/missing")
    assert "Install SkyPilot" in project.run(status=None).err
    assert not machines(sky)


@pytest.mark.slow
@pytest.mark.skipif("SKYPILOT_PYTHON" not in os.environ, reason="set it to a Python that has SkyPilot")
def test_skypilots_own_parser_accepts_the_flags_and_task_files(fleet, sky, tmp_path):
    if set(psutil.net_if_addrs()) - {"lo", "lo:1"}:
        pytest.skip("SkyPilot would use the network")
    project = fleet()
    project.edit(
        "stepwell.toml", '"runpod"', '"nowhere", use_spot = true, resources = { disk_tier = "high" }'
    )
    project.edit("stepwell.toml", f', python = "{sys.executable}"', "")
    project.script("""
        @step
        def work(ctx): pass
        main(work().options(resources=Resources(accelerator="A100-80G:8", hosts=2, cpus=8, memory="64GiB")))
    """)
    project.run(status=1)  # No machine is wanted here, only the commands.
    (sky / "calls").write_text((sky / "calls").read_text().replace("nowhere", "lambda"))
    env = {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "STEPWELL_AGENT_KEY": "key"}
    argv = [os.environ["SKYPILOT_PYTHON"], "-c", PARSE, sky / "calls"]
    nodes, setup, resources = json.loads(subprocess.check_output(argv, env=env).splitlines()[-1])
    assert nodes == 2 and "jax[cuda12]" in setup and "stepwell==" not in setup
    assert (resources["accelerators"], resources["use_spot"]) == ({"A100-80GB": 8}, True)
    assert (resources["infra"], resources["cpus"], resources["memory"]) == ("lambda", "8+", "64+")
