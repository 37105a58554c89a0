"""Names of hardware, kills for memory, and the budget of a launch whose driver has died."""

import time
from types import SimpleNamespace

import pytest

from executor import Resources, UsageError
from executor.config.settings import Settings
from executor.cost.offers import Offers
from executor.declare.steps import Options
from executor.driver.budget.spend import SpendTracker
from executor.hardware.accelerators import demand
from executor.hardware.places import Place
from executor.store.files import Disk
from executor.store.heartbeat import Status
from executor.store.records import Claim
from executor.worker.failures import oom_kills
from executor.worker.jobs import Job, Update
from executor.worker.limits import Allowance


@pytest.mark.parametrize("name", ["tpu7x-8", "v7x-32", "v5p-128", "v4-64", "v6e-1", "v6e-8", "v5litepod-256"])
def test_a_slice_has_the_name_hosts_and_chips_that_ray_gives_it(name):
    from ray._private.accelerators import tpu

    ours = demand(Resources(), name)
    assert ours.is_tpu and tpu.TPUAcceleratorManager.is_valid_tpu_accelerator_type(ours.kind)
    assert ours.kind.partition("-")[0] in tpu.VALID_TPU_TYPES
    assert ours.hosts * ours.chips * tpu.get_tpu_cores_per_chip(ours.kind) == int(name.partition("-")[2])
    assert ours.hosts == -(-ours.hosts * ours.chips // tpu.get_num_tpu_visible_chips_per_host(ours.kind))


@pytest.mark.parametrize("name", ["v5p-9", "v5p-12", "v6e-6", "v5p-0"])
def test_a_slice_that_does_not_exist_is_refused(name):
    with pytest.raises(UsageError, match="Its sizes are"):
        demand(Resources(), name)


def test_only_a_clouds_zones_are_taken_for_zones():
    Resources(regions=["gpu-a100x", "lab-h100s", "us-east5", "eu-west-1"])
    for zone in ("us-east5-a", "europe-west4-b", "eu-west-1b", "asia-northeast1-c"):
        with pytest.raises(UsageError, match="is a zone"):
            Resources(regions=zone)


def test_an_a100_of_unknown_size_refuses_no_step():
    offers = Offers(Settings())
    places = [Place("east", demand(Resources(), name)) for name in ("A100", "A100-40G")]
    assert [offers.at(place, Resources()).memory_is_known for place in places] == [False, True]


def test_kills_for_memory_in_other_cgroups_are_not_counted(tmp_path):
    files = Disk(str(tmp_path))
    files.write("proc/vmstat", b"pgfault 1\noom_kill 70\n")
    files.write("proc/self/cgroup", b"0::/slurm/job_1/step_0\n")
    files.write("sys/fs/cgroup/slurm/memory.events", b"oom 9\noom_kill 9\n")
    files.write("sys/fs/cgroup/slurm/job_1/memory.events", b"oom 3\noom_kill 2\noom_group_kill 0\n")
    assert oom_kills(tmp_path) == 2


def test_jobs_that_outlive_their_driver_stop_when_they_have_spent_what_was_left(tmp_path, monkeypatch):
    now, files, jobs = [0], Disk(str(tmp_path)), []
    settings, place = Settings(budget=30, prices={"v5p-8": 10}), Place("east", demand(Resources(), "v5p-8"))
    quoter = SimpleNamespace(
        settings=settings, terms=lambda *_: (Offers(settings).at(place, Resources()), None)
    )
    backend = SimpleNamespace(submit=jobs.append, poll=lambda _: [Update(name, Status()) for name in "ab"])
    spend = SpendTracker(quoter, {}, files, lambda: now[0]).around(backend)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for name in "ab":
        spend.submit(Job(Claim(name, 1, name, name, name, {}, 60), b"", {}, (), Options(), settings, place))
    allowance = Allowance(files, jobs[0].allowance, 60)
    for now[0] in (0, 1800):  # The driver dies with $20 left, which the two spend in an hour.
        spend.poll(0)
        assert not allowance.is_spent()
    assert [allowance.is_spent() for now[0] in (1800 + 3599, 1800 + 3601)] == [False, True]
