import pytest

from executor import Resources, UsageError
from executor.config.regions import Region
from executor.config.settings import Settings
from executor.hardware.accelerators import demand
from executor.schedule.capacity import Task
from executor.schedule.fleet import Fleet, HostSpec, InputData
from tests.simulation import LORA, Simulation, World, prices_alone

SLICE = HostSpec(8, 2**37, "v5p-8", 4)
TPU = Resources(accelerator="v5p-8")


class Clock:
    now = 0

    def __call__(self):
        return self.now


def fleet_of(inputs=(), clock=None, slices=1, quota=None, **settings):
    regions = {
        "dear": Region("http://a", "a", prices={"v5p-8": 9}, accelerators=quota or {}),
        "cheap": Region("http://b", "b", prices={"v5p-8": 4}),
    }
    settings = Settings(regions=regions, **settings)
    fleet = Fleet(settings, lambda _: list(inputs), prices_alone(settings), clock or Clock())
    for name in regions:
        fleet.observe(name, [SLICE] * slices)
    return fleet


def region_for(fleet, hash="a", resources=TPU):
    place = fleet.take(Task(hash, (), resources))
    return place and place.region


@pytest.mark.parametrize(
    ("name", "hosts", "chips"),
    [("v5p-8", 1, 4), ("v5p-32", 4, 4), ("v4-16", 2, 4), ("v6e-8", 1, 8), ("v5e-16", 4, 4), ("h100:4", 1, 4)],
)
def test_an_accelerators_name_gives_its_hosts_and_chips(name, hosts, chips):
    wanted = demand(Resources(), name)
    assert (wanted.hosts, wanted.chips) == (hosts, chips)


def test_room_comes_first_then_the_checkpoint_then_inputs_then_price():
    inputs, checkpoint = (
        InputData("i", 100, frozenset(["dear"])),
        InputData("c", 1, frozenset(["cheap"]), True),
    )
    assert region_for(fleet_of()) == "cheap"
    assert region_for(fleet_of([inputs, checkpoint])) == "cheap"
    fleet = fleet_of([inputs])
    assert [region_for(fleet, hash) for hash in "abc"] == ["dear", "cheap", None]
    assert fleet.moved == 100
    assert fleet.why_not(Task("c", (), TPU)) == "dear has no free v5p-8; cheap has no free v5p-8"


def test_a_job_stays_away_from_the_region_that_lost_it_until_that_has_cooled():
    fleet = fleet_of(clock=(clock := Clock()))
    assert [region_for(fleet, hash) for hash in "ab"] == ["cheap", "dear"]
    fleet.avoid_region("a")
    fleet.release("a")
    assert region_for(fleet) is None
    assert "cheap just failed to run it" in fleet.why_not(Task("a", (), TPU))
    clock.now = 1000
    assert region_for(fleet) == "cheap"


def test_a_region_that_could_not_be_reached_comes_last_for_a_while():
    fleet = fleet_of(slices=2)
    fleet.observe("cheap", [], "refused")
    assert region_for(fleet, "a") == "dear"
    fleet.observe("cheap", [SLICE])
    assert [region_for(fleet, hash) for hash in "bc"] == ["dear", "cheap"]


def test_what_an_autoscaler_may_add_counts_as_room_but_a_machine_that_is_there_is_better():
    fleet = fleet_of(slices=0, quota={"v5p-8": 1, "H100": 8})
    fleet.check("train", Resources(accelerator="H100:8"))
    assert region_for(fleet) == "dear"
    assert not fleet.has_better(Task("a", (), TPU), immediately=True)
    fleet.observe("cheap", [SLICE])
    assert fleet.has_better(Task("a", (), TPU), immediately=True)


def test_the_cap_keeps_a_job_with_its_data_and_fails_one_that_cannot_stay():
    fleet = fleet_of([InputData("i", 2000, frozenset(["dear"]))], max_transfer="1kB")
    assert [region_for(fleet, hash) for hash in "ab"] == ["dear", None]
    with pytest.raises(UsageError, match="Raise max_transfer"):
        region_for(fleet, resources=Resources(accelerator="v5p-8", regions="cheap"))


@pytest.mark.parametrize("seed", range(3))
def test_a_simulated_fleet_commits_every_job_once_and_wastes_little(seed):
    world = World(jobs=80, regions=3, slices_a_region=4, hours_between_driver_deaths=3, seed=seed, **LORA)
    simulation = Simulation(world)
    assert simulation.run() > 0.8
    simulation.check()
    assert simulation.counts["late commits refused"] and simulation.counts["drivers killed"]


def test_the_simulation_counts_a_checkpoint_only_once_it_is_uploaded():
    assert World().timeline(0, 3600, 1400, "death") == ([], 1400, "death")
    assert World().timeline(0, 3600, 1450, "notice") == ([(1464, 600)], 1480, "notice too short")
    assert World(**LORA).timeline(0, 3600, 900, "notice") == ([(911, 300)], 911, "notice")


@pytest.mark.parametrize(("cap", "region"), [(None, "cheap"), ("100GB", None)])
def test_only_a_cap_that_was_asked_for_blocks_a_failover(cap, region):
    there = frozenset(["dear"])
    fleet = fleet_of(
        [InputData("model", 16 * 10**9, there), InputData("c", 96 * 10**9, there, True)], max_transfer=cap
    )
    fleet.observe("dear", [], "refused")
    assert region_for(fleet) == region and fleet.moved == 0
