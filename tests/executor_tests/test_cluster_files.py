"""The example clusters, as Ray's own launcher and autoscaler read them. None has met a real cloud."""

import os
import re
import runpy
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
import yaml
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.label_utils import validate_label_selector
from ray._raylet import RAY_NODE_ACCELERATOR_TYPE_KEY
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import ClusterStatus, LaunchRequest, NodeInfo
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.util.accelerators.accelerators import GOOGLE_TPU_V5LITEPOD, GOOGLE_TPU_V5P, GOOGLE_TPU_V7X

from executor import Resources, UsageError, step
from executor.backends.ray import actor_pool
from executor.backends.ray.actor_pool import _host_resources, _slice_head
from executor.backends.ray.autoscaler import describe, gpu_resource
from executor.backends.ray.job_runner import JobRunner
from executor.backends.remote.messages import StartJob, decode, encode
from executor.config.regions import Region
from executor.config.settings import Settings
from executor.declare.steps import Options
from executor.driver.supervisor import Submission
from executor.hardware.accelerators import demand
from executor.hardware.places import Place
from executor.identity.graph import Graph
from executor.plan.planner import make_plan
from executor.plan.quoter import Quoter
from executor.plan.state import StepTable
from executor.plan.variants import ReadsChecker
from executor.schedule.capacity import Task
from executor.schedule.fleet import Fleet, HostSpec
from executor.store.ledger import Ledger
from executor.store.records import Claim
from executor.worker.jobs import Died, Job, Queued
from tests.project import ROOT, until

FOLDER = ROOT / "docs/clusters"
SLICES = {"v5p-8": 8, "v5p-16": 3, "v5p-32": 1}


@pytest.fixture(scope="module")
def gcp():
    """The file merged with Ray's defaults, as `ray up` runs it."""
    config = prepare_config(yaml.safe_load((FOLDER / "gcp-tpu.yaml").read_text()))
    validate_config(config)
    return config


def test_every_node_installs_one_exact_python_and_uses_no_system_pip(gcp):
    for commands in (gcp["head_setup_commands"], gcp["worker_setup_commands"]):
        assert sum(bool(re.search(r"--managed-python --python 3\.12\.\d+ ", it)) for it in commands) == 1
        assert not any(command.startswith("pip ") for command in commands)
    assert all((ROOT / file).exists() for file in gcp["file_mounts"].values() if file[0] != "~")


def test_limits_count_hosts(gcp):
    types = gcp["available_node_types"]
    for name, slices in SLICES.items():
        assert types[name]["max_workers"] == slices * demand(Resources(), name).hosts
        assert types[name]["node_config"]["acceleratorType"] == name
    assert gcp["max_workers"] == sum(each["max_workers"] for each in types.values())


@pytest.mark.parametrize("accelerator", [*SLICES, None])
def test_rays_autoscaler_starts_the_right_node_for_a_job_that_asks_for_memory(gcp, accelerator):
    wanted = demand(Resources(cpus=8, memory="32GB"), accelerator)
    resources = _host_resources(wanted) | ({_slice_head(wanted): 1} if accelerator else {})
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={
            name: NodeTypeConfig(name, 0, it["max_workers"], resources=it["resources"])
            for name, it in gcp["available_node_types"].items()
        },
        max_num_nodes=gcp["max_workers"],
        resource_requests=ResourceRequestUtil.group_by_count([ResourceRequestUtil.make(resources)]),
    )
    launches = ResourceDemandScheduler().schedule(request).to_launch
    assert [(each.instance_type, each.count) for each in launches] == [(accelerator or "cpu", 1)]


def test_a_worker_blocks_in_a_service_with_the_variables_that_the_autoscaler_gave_it(gcp, tmp_path):
    stand_ins = {
        "sudo": '[ "$1" = systemd-run ] || exit 1; shift\n'
        'while [ "${1#-}" != "$1" ]; do [ "$1" = -p ] && shift; echo "$1"; shift; done\n'
        'exec env -i HOME="$HOME" "$@"',  # A service inherits nothing.
        "ray": 'echo "$* $RAY_OVERRIDE_RESOURCES $RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.defpath}", "USER": "ubuntu"}
    env |= {"RAY_HEAD_IP": "head", "RAY_OVERRIDE_RESOURCES": '{"TPU": 4}'}
    script = "\n".join(gcp["worker_start_ray_commands"])
    *properties, started = subprocess.check_output(["bash", "-ec", script], env=env, text=True).splitlines()
    assert "KillMode=mixed" in properties
    assert started == 'start --block --address=head:6379 --object-manager-port=8076 {"TPU": 4} 120'


def test_only_this_clusters_preempted_tpus_are_deleted(gcp):
    def node(name, state, cluster=gcp["cluster_name"]):
        return {"name": name, "state": state, "labels": {TAG_RAY_CLUSTER_NAME: cluster}}

    def page(*nodes):
        return SimpleNamespace(execute=lambda: {"nodes": nodes})

    later, deleted = [None, page(node("d", "PREEMPTED"), {"name": "unlabelled", "state": "PREEMPTED"})], []
    api = SimpleNamespace(
        list=lambda parent: page(node("a", "PREEMPTED"), node("b", "READY"), node("c", "PREEMPTED", "other")),
        list_next=lambda *_: later.pop(),
        delete=lambda name: SimpleNamespace(execute=lambda: deleted.append(name)),
    )
    runpy.run_path(str(FOLDER / "delete_preempted_tpus.py"))["delete_preempted"](api, gcp)
    assert deleted == ["a", "d"]


def test_a_pod_outlasts_its_drain_which_outlasts_a_jobs_grace():
    account, cluster = yaml.safe_load_all((FOLDER / "kuberay-gpu.yaml").read_text())
    pod = cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]
    env = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
    drain = int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert pod["terminationGracePeriodSeconds"] > drain > Settings().grace_seconds
    assert pod["serviceAccountName"] == account["metadata"]["name"]


@pytest.mark.parametrize(
    "card", ["NVIDIA GeForce RTX 4090", "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"]
)
def test_a_gpu_is_asked_for_as_ray_spells_it(card):
    name = NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(card)
    resource = f"accelerator_type:{name}"
    kind = demand(Resources(), "a100-80g" if "A100" in card else name.lower()).kind
    assert gpu_resource(kind, [resource], []) == gpu_resource(kind, [], [name]) == resource
    assert gpu_resource("AMD-INSTINCT-MI300X-OAM", [], []) == "accelerator_type:AMD-Instinct-MI300X-OAM"
    assert gpu_resource("A100-80G", [resource, "accelerator_type:A100-80G"], []).endswith("80G")


def test_the_autoscalers_failure_is_shown_and_a_machine_that_is_being_set_up_is_waited_for():
    failed = LaunchRequest(
        "", "v5p-8", 1, LaunchRequest.Status.FAILED, 0, int(time.time()), "Quota\nexceeded"
    )
    assert describe(ClusterStatus(failed_launches=[failed])) == (
        "the autoscaler could not start a v5p-8: Quota exceeded",
        False,
    )
    assert "max_workers" in describe(ClusterStatus())[0]
    _, is_starting = describe(ClusterStatus(pending_nodes=[NodeInfo("", "v5p-8", "id", "")]))
    job = SimpleNamespace(settings=Settings())
    assert Submission(job, 0).is_late_to_begin(700)
    assert not Submission(job, 0, is_starting=is_starting).is_late_to_begin(700)


def test_a_gang_whose_slice_is_lost_while_it_gathers_gives_up(monkeypatch):
    ready = SimpleNamespace(labels={"ray.io/tpu-slice-name": "lost"})
    answers = iter([ready, None])
    actor = SimpleNamespace(node_info=SimpleNamespace(remote=lambda: next(answers)))
    actors = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda _: actor))
    stand_in = SimpleNamespace(
        put=id, get=list, wait=lambda futures, **_: ([], [it for it in futures if not it])
    )
    monkeypatch.setattr(actor_pool, "ray", stand_in)
    monkeypatch.setattr(actor_pool, "_HOST_ACTOR", actors)
    settings = Settings(regions={"east": Region("http://head", "east")}, start_seconds=0.01)
    pool = actor_pool.ActorPool(SimpleNamespace(settings=settings, region="east"))
    with pytest.raises(TimeoutError, match="did not join"):
        pool._start_actors(actor_pool.ActorGroup(()), demand(Resources(), "v5p-16"), {}, threading.Event())


def test_a_step_that_needs_more_disk_than_its_region_has_is_refused(tmp_path):
    graph, ledger = Graph(), Ledger.open(str(tmp_path))
    (hash,) = graph.add([step(version="1")(lambda ctx: None)().options(resources=Resources(disk="200GB"))])
    (steps := StepTable(graph, ledger)).apply(make_plan(graph, [hash], ledger, {}, ReadsChecker(ledger)))
    regions = {"small": Region("http://a", "a", disk="80GB"), "large": Region("http://b", "b", disk="1TB")}
    settings = Settings(regions=regions)
    quoter, resources = Quoter(graph, settings, ledger, steps), Resources(disk="200GB")
    fleet = Fleet(settings, lambda _: [], quoter)
    for name in regions:
        fleet.observe(name, [HostSpec(8, 2**35)])
    assert fleet.preview(Task(hash, (), resources)).region == "large"
    steps.set_place(hash, Place("small", demand(resources, None)), 0)
    with pytest.raises(UsageError, match="200 GB of disk on each host"):
        quoter.check([steps[hash]])


def test_ray_keeps_a_step_without_an_accelerator_off_the_slices():
    assert validate_label_selector(actor_pool._NO_TPU) is None
    ((label, rule),) = actor_pool._NO_TPU.items()
    assert label == RAY_NODE_ACCELERATOR_TYPE_KEY and rule.startswith("!in(")
    assert {GOOGLE_TPU_V5P, GOOGLE_TPU_V5LITEPOD, GOOGLE_TPU_V7X} <= set(rule[4:-1].split(","))


def test_a_waiting_job_keeps_reporting_the_autoscalers_status_until_it_starts(monkeypatch):
    statuses, events = iter([("no quota", False), *[("starting", True)] * 10**4]), []
    monkeypatch.setattr("executor.backends.ray.autoscaler.status", lambda: next(statuses))

    def acquire(demand, runtime_env, aborted, on_queued):
        on_queued()
        until(lambda: len(events) > 1)
        raise actor_pool.JobAborted

    regions = {"east": Region("http://head", "east", accelerators={"v5p-8": 1})}
    settings, place = (
        Settings(regions=regions, start_seconds=0.02),
        Place("east", demand(Resources(), "v5p-8")),
    )
    job = Job(Claim("a", 1, "id", "a", "a", {}, 60), b"", {}, (), Options(), settings, place)
    JobRunner(StartJob(job, {}), None, SimpleNamespace(acquire=acquire), events.append).thread.join()
    first, second, *_, last = (decode(encode(*each))[1] for each in events)
    assert (first, second) == (Queued("a", "no quota"), Queued("a", "starting", True))
    assert isinstance(last, Died)
