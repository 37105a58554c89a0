"""The example clusters, as Ray's own launcher and autoscaler read them. None has met a real cloud."""

import os
import re
import runpy
import subprocess
from types import SimpleNamespace

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil

from executor import Resources
from executor.backends.ray.actor_pool import _host_resources, _slice_head
from executor.config.settings import Settings
from executor.hardware.accelerators import demand
from tests.project import ROOT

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
