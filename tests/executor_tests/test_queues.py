"""Regions with queues: their settings, what Slurm is asked and says, and where jobs go."""

import errno
import io
import math
import os

import pytest

from executor import Resources, UsageError
from executor.backends.allocations.provider import Refused, Size
from executor.backends.slurm.commands import seconds_in
from executor.backends.slurm.nodes import parse_nodes
from executor.backends.slurm.provider import sbatch_flags
from executor.config.overrides import override
from executor.config.regions import Region
from executor.config.settings import Settings
from executor.hardware.accelerators import demand
from executor.schedule.capacity import Task
from executor.schedule.fleet import Fleet, HostSpec
from executor.store.files import Disk
from tests.simulation import prices_alone

SINFO = """\
gpu*|a1|mix|8/56/0/64|512000|gpu:nvidia_h100_80gb_hbm3:8(S:0-1),tmp:1T|gpu:nvidia_h100_80gb_hbm3:3(IDX:0,4-5)|ib
gpu*|b1|idle~|0/32/0/32|256000|gpu:4(S:0)|gpu:(null):0(IDX:N/A)|ib,a100
gpu*|c1|drain|0/0/32/32|256000|gpu:a100_1g.5gb:7,gpu:v100:1|gpu:0|(null)
gpu*|d1|idle|0/8/0/8|1000|gpu:2|gpu:0|(null)
gpu*|e1|idle*|0/8/0/8|1000|(null)|(null)|(null)
cpu|f1|idle|0/8/0/8|1000|(null)|(null)|(null)
"""
GPU = Resources(accelerator="H100:1")


def test_gpus_are_recognised_by_type_by_feature_or_by_the_regions_settings():
    hosts = [node.host for node in parse_nodes(SINFO, True, ["l40s"])]
    assert [(host.kind, host.chips, host.used_chips, host.alive) for host in hosts] == [
        ("H100", 8, 3, True),
        ("A100", 4, 0, True),
        ("A100_1G.5GB", 7, 0, False),
        ("V100", 1, 0, False),
        ("L40S", 2, 0, True),
        ("cpu", 0, 0, False),
    ]


@pytest.mark.parametrize(
    ("given", "wanted", "flags"),
    [
        (
            {"account": "007", "exclusive": True, "cpus_per_gpu": 6, "mem-per-cpu": "1G"},
            Resources(accelerator="H100:2", memory="2GiB"),
            "--account=007 --exclusive --gres=gpu:nvidia_h100_80gb_hbm3:2 --cpus-per-task=12 --mem=2048M",
        ),
        (
            {"constraint": "ib|eth", "gres": "tmp:1G"},
            Resources(accelerator="A100:4"),
            "--constraint=a100&(ib|eth) --gres=tmp:1G,gpu:4 --cpus-per-task=1",
        ),
        (
            {"mem-per-gpu": "9G", "time": 90, "requeue": False},
            Resources(cpus=2.5),
            "--time=90 --cpus-per-task=3",
        ),
    ],
)
def test_a_steps_resources_join_the_regions_options(given, wanted, flags):
    options = override(Region, {"slurm": given}).sbatch_options
    found = sbatch_flags(options, Size(demand(wanted, wanted.accelerator), 0), parse_nodes(SINFO, True, []))
    assert set(found) == {*flags.split(), "--nodes=1", "--ntasks-per-node=1"}


def test_a_step_gets_the_gpu_that_it_asked_for_or_is_refused():
    types = [
        ("v100", "idle"),
        ("h100_pcie", "drain"),
        ("h100", "mix"),
        ("a100_40gb", "idle"),
        ("a100-80", "mix"),
    ]
    sinfo = "\n".join(f"gpu*|{type}|{state}|0/8/0/8|1000|gpu:{type}:2|gpu:0|ib" for type, state in types)
    listed = {"A100-80G": 8, "B200": 8, "H100": 8}
    nodes, settings = (
        parse_nodes(sinfo, True, listed),
        Settings(regions={"lab": Region(slurm={}, accelerators=listed)}),
    )
    fleet = Fleet(settings, lambda _: [], prices_alone(settings))
    fleet.observe("lab", [node.host for node in nodes])

    def flags(wanted):
        return sbatch_flags({}, Size(demand(wanted, wanted.accelerator), 0), nodes)

    for name, type in {"A100-80G": "a100-80", "A100": "a100_40gb", "H100": "h100"}.items():
        fleet.check("train", wanted := Resources(accelerator=name))
        assert f"--gres=gpu:{type}:1" in flags(wanted)
    for wanted in Resources(accelerator="B200"), Resources(accelerator="H100:4"):
        with pytest.raises(UsageError, match="which no allowed region has"):
            fleet.check("train", wanted)
        with pytest.raises(Refused, match="No node"):
            flags(wanted)


def test_slurms_times_are_read():
    assert list(map(seconds_in, ["0:59", "1:00:01", "2-00:00:00", "UNLIMITED"])) == [
        59,
        3601,
        172800,
        math.inf,
    ]


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ({"store": "a"}, "exactly one of"),
        ({"slurm": {}, "ray": "http://a"}, "exactly one of"),
        ({"slurm": {"p": "gpu"}}, "long options"),
        ({"slurm": {"gres": "gpu:8"}}, "Leave slurm.gres to Stepwell"),
        ({"slurm": {}, "max_jobs": 0}, "max_jobs must be"),
        ({"skypilot": {"infr": "vast"}}, "Did you mean 'infra'"),
    ],
)
def test_a_region_that_cannot_work_is_refused(region, message):
    with pytest.raises(UsageError, match=message):
        override(Settings(), {"regions": {"lab": region}})


def test_a_queue_takes_jobs_up_to_its_cap_and_one_leaves_it_only_for_free_hardware():
    regions = {name: Region(slurm={}, max_jobs=2) for name in ("one", "two")}
    settings, busy = Settings(regions=regions), HostSpec(8, 2**37, "H100", 8, used_chips=8)
    fleet = Fleet(settings, lambda _: [], prices_alone(settings))
    for name in regions:
        fleet.observe(name, [busy])
    tasks = [Task(hash, (), GPU) for hash in "abcde"]
    assert [(place := fleet.take(task)) and place.region for task in tasks] == [
        *["one"] * 2,
        *["two"] * 2,
        None,
    ]
    fleet.release("d")
    assert not fleet.has_better(tasks[0], immediately=False)
    fleet.observe("two", [HostSpec(8, 2**37, "H100", 8, used_chips=7)])
    assert fleet.has_better(tasks[0], immediately=True)


def test_a_heartbeat_is_seen_through_the_caches_of_nfs(tmp_path, monkeypatch):
    """As nfs(5) has it: a failed look-up is remembered until its folder is opened."""
    missing, errors, real_open, real_file = set(), [], os.open, io.FileIO

    def look_up(call, path, *args):
        if any(f"{path}/".startswith(f"{name}/") for name in missing):
            raise FileNotFoundError(path)
        parts = [path, os.path.dirname(path)]
        missing.update([name for name in parts if not os.path.exists(name)][-1:])
        return call(path, *args)

    def open_folder(path, *args):
        descriptor = look_up(real_open, path, *args)
        missing.difference_update([name for name in missing if os.path.dirname(name) == path])
        return descriptor

    def open_file(path):
        if errors:
            raise OSError(errors.pop(), "")
        return look_up(real_file, path)

    def read():
        with monkeypatch.context() as nfs:
            nfs.setattr(os, "open", open_folder)
            nfs.setattr(io, "FileIO", open_file)
            return disk.read("work/heartbeat")

    disk = Disk(str(tmp_path))
    assert read() is None and missing
    disk.write("work/other", b"")
    assert read() is None and missing
    disk.write("work/heartbeat", b"1")
    errors.append(errno.ESTALE)
    assert read() == b"1"
