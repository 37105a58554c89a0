import json
import re
from dataclasses import dataclass

import pytest

from executor import Estimate, Resources, Source, UsageError, run, step
from executor.config.regions import Region
from executor.config.settings import Settings, load_settings
from executor.cost.prices import usd_an_hour
from executor.cost.timings import Timing, calibrated
from executor.driver.budget.report import CostReport
from executor.driver.session import Session
from executor.hardware import machine
from executor.hardware.accelerators import demand
from executor.hardware.chips import hardware_for
from executor.hardware.places import Place
from executor.identity.graph import Graph
from executor.plan.state import State
from executor.schedule.capacity import Task
from executor.schedule.fleet import Fleet, HostSpec, InputData
from executor.schedule.machine import Machine
from executor.store.records import Outcome, Usage
from executor.worker import usage
from tests.executor_tests.test_scheduler import Standalone

GB = 10**9


def shared_out(hardware, gigabytes, rough):
    """An hour of one v5p chip, and memory that is split over the chips."""
    seconds = 3600 * 183.6e12 / (hardware.bfloat16_flops * hardware.chips)
    return Estimate(seconds, memory=gigabytes * GB / hardware.chips, rough=rough)


@step(estimate=shared_out)
def train(ctx, gigabytes: float = 1, rough: bool = False):
    pass


@step
def count(ctx, text, times: int = 1):
    return len(text.path.read_text()) * times


@dataclass(frozen=True)
class Inputs:
    counts: list


@step(
    estimate=lambda inputs: Estimate(inputs.counts[0].result, setup_seconds=60, warm_setup_seconds=1),
    warm=True,
)
def use(ctx, inputs, seed: int = 0):
    pass


@pytest.fixture
def planned(tmp_path):
    def plan(*steps, **settings):
        graph = Graph()
        targets = graph.add(steps)
        session = Session(graph, Settings(str(tmp_path / "store"), **settings))
        session.plan(targets)
        return session

    return plan


def cost_report(session, **options):
    return CostReport(session.quoter, session.steps, **options)


@pytest.mark.parametrize(
    ("estimate", "message"),
    [
        (lambda hardwear: 1, "Did you mean 'hardware'"),
        (lambda sise: 1, "Did you mean 'size'"),
        (lambda *arguments: 1, "by name"),
        (60, "must be a function"),
    ],
)
def test_an_estimate_that_cannot_be_called_is_refused_where_it_is_declared(estimate, message):
    with pytest.raises(UsageError, match=message):
        step(estimate=estimate)(lambda ctx, size: None)


@pytest.mark.parametrize(
    ("estimate", "message"),
    [
        (lambda: "soon", "must return an Estimate"),
        (lambda: Estimate(-1), "seconds must be a number"),
        (lambda: float("nan"), "seconds must be a number"),
        (lambda: Estimate(1, memory="lots"), "not a size"),
        (lambda: 1 / 0, r"test_quote.py, line \d+: ZeroDivisionError"),
    ],
)
def test_a_faulty_estimate_is_named_and_blocks_only_a_budget(estimate, message, planned, capsys):
    faulty = step(version="1", estimate=estimate)(train.body)()
    session = planned(faulty, prices={"cpu": 1})
    session.quoter.check(session.steps.values())
    assert re.search(message, capsys.readouterr().err)
    assert cost_report(session).total.cost.usd is None
    with pytest.raises(UsageError, match=message):
        cost_report(planned(faulty, prices={"cpu": 1}, budget=100)).check()


def test_an_estimate_is_in_no_hash(project):
    project.script("""
        def guess(n): return n
        @step(estimate=guess)
        def work(ctx, n: int): pass
        main(work(1))
    """)
    before = project.run("--dry-run").steps["work"]
    project.edit("experiment.py", "@step(estimate=guess)", "@step")
    after = project.run("--dry-run").steps["work"]
    assert before["hash"] == after["hash"]
    assert (before["quote"]["seconds"], after["quote"]["seconds"], after["quote"]["usd"]) == (1, None, None)


def test_an_estimate_sees_inputs_as_they_stand_and_cannot_change_the_arguments(planned, tmp_path):
    (tmp_path / "text").write_text("x" * 50)
    counted = count(Source(tmp_path / "text"), times=2)

    def from_upstream(inputs):
        (first,) = inputs.counts
        inputs.counts.clear()
        return first.result if first.finished else first.arguments["text"].path.stat().st_size

    careful = step(version="1", estimate=from_upstream)(use.body)(Inputs([counted]))
    steps = [careful, use(Inputs([counted]))]
    _, rough, waiting = cost_report(planned(*steps)).quotes.values()
    assert (rough.seconds, rough.rough, waiting.seconds) == (50, True, None)
    assert "wait for an input" in waiting.problem and careful.arguments["inputs"].counts == [counted]

    run(counted, tmp_path / "store")
    assert [(q.seconds, q.rough) for q in cost_report(planned(*steps)).quotes.values()] == [(100, False)] * 2

    # Two workers each pay for one set-up in full. The cached input costs nothing.
    many = planned(*(use(Inputs([counted]), seed) for seed in range(5)), workers=2, prices={"cpu": 36})
    total = cost_report(many).total.as_json()
    assert (total["setup_seconds"], total["seconds"], total["usd"]) == (123, 500, pytest.approx(6.23))

    clean = step(estimate=lambda: Estimate(1, setup_seconds=60, warm_setup_seconds=1))(use.body)
    many = planned(*(clean(Inputs([counted]), seed) for seed in range(5)), workers=2)
    assert cost_report(many).total.as_json()["setup_seconds"] == 300  # Without warm=True, every call does.

    (other,) = cost_report(planned(count(Source(tmp_path / "text"), times=3))).quotes.values()
    assert other.seconds > 0 and other.rough and other.earlier_runs == 1


def measured(monkeypatch, setup, pace, total, start=0, stop=None):
    now = [0]
    monkeypatch.setattr(usage.time, "monotonic", lambda: now[0])
    tracker = usage.UsageTracker(start)
    for done in range(start + 1, (stop or total) + 1):
        now[0] = setup + pace * (done - start)
        tracker.progress(done)
    return tracker.usage(total, finished=stop is None, warm=False)


@pytest.mark.parametrize("part", [{}, {"start": 4}, {"stop": 3}, {"start": 2, "stop": 7}])
def test_one_short_run_or_part_of_one_corrects_set_up_and_work_apart(monkeypatch, part):
    earlier = Timing(
        measured(monkeypatch, setup=30, pace=2, total=10, **part), Estimate(5, setup_seconds=100)
    )
    later = calibrated(Estimate(500, setup_seconds=100), [earlier])
    assert (later.setup_seconds, later.seconds) == pytest.approx((30, 2000))


def test_a_step_that_reports_no_progress_is_corrected_as_a_whole():
    later = calibrated(
        Estimate(100, setup_seconds=2), [Timing(Usage(36, share=1), Estimate(10, setup_seconds=2))]
    )
    assert (later.setup_seconds, later.seconds) == pytest.approx((6, 300))


def test_the_imports_of_a_smoke_run_are_not_multiplied_into_a_real_one():
    smoke = Timing(Usage(2, share=1), Estimate(0.01))
    assert calibrated(Estimate(3600), [smoke]).seconds == 3600
    assert calibrated(Estimate(0.02), [smoke]).seconds == pytest.approx(4)


def test_a_budget_that_is_copied_from_the_quote_is_enough(planned):
    work = step(version="1", estimate=lambda: 3.234)(train.body)()
    cost_report(planned(work, prices={"cpu": 3600}, budget=3.23)).check()
    with pytest.raises(UsageError, match=r"quoted at \$3.23, above its budget of \$3.22"):
        cost_report(planned(work, prices={"cpu": 3600}, budget=3.22)).check()


@pytest.mark.parametrize(("peak", "quoted"), [(1 * GB, 10 * GB), (3 * GB, 11 * GB), (None, 10 * GB)])
def test_memory_is_corrected_upwards_only(peak, quoted):
    earlier = Timing(Usage(1, share=1, memory=peak), Estimate(1, memory="2GB"))
    assert calibrated(Estimate(1, memory="10GB"), [earlier]).memory == quoted


def test_an_edited_estimate_is_not_corrected_for_the_errors_of_the_old_one(planned):
    def quote(estimate, teach=False):
        session = planned(step(version="1", estimate=estimate)(train.body)())
        (hash,) = session.steps
        if teach:
            session.quoter.learn(hash, *session.quoter.terms(hash, Place()), Usage(10, share=1))
            session.spend.close()
        return session.quoter(hash, Place()).seconds

    assert quote(lambda: 1, teach=True) == quote(lambda: 1) == 10
    assert quote(lambda: 9) == 9


@pytest.mark.parametrize(
    ("accelerator", "hosts", "prices", "usd"),
    [
        ("H100:4", 2, {"h100": 3}, 24),
        ("H100", 1, {"H100:8": 24}, 3),
        ("H100:8", 1, {"H100:8": 24, "H100": 4}, 24),
        ("H100:2", 1, {"H100": 4, "H100:8": 24}, 8),
        ("A100-80G", 1, {"a100-80gb": 2, "A100": 1}, 2),
        ("v5e-8", 1, {"v5litepod": 1}, 8),
        (None, 2, {"CPU:8": 4}, 1),
        ("v5p-32", 1, {"v5p": 4}, 64),
        ("v5e-8", 1, {"v5e": 1, "v5litepod-8": 5}, 5),
        ("v5p-32", 1, {"v5p-8": 16}, None),
        (None, 1, {"cpu": 0}, 0),
    ],
)
def test_several_chips_cost_several_times_one(accelerator, hosts, prices, usd):
    wanted = demand(Resources(hosts=hosts), accelerator)
    assert usd_an_hour(Settings(prices=prices), "local", wanted) == usd


def test_the_settings_file_adds_and_overrides_hardware(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stepwell.toml").write_text(
        'hardware.a100.memory = "80GB"\nhardware.MI300X = {memory = "192GB", bfloat16_tflops = 500}'
    )
    a100, added, unknown = (
        hardware_for(demand(Resources(), name), load_settings().hardware)
        for name in ("A100:2", "mi300x", "X1")
    )
    assert (a100.memory, a100.chips, a100.bfloat16_flops) == (80 * GB, 2, pytest.approx(0.4 * 312e12))
    assert (added.memory, added.device, added.float32_flops, unknown) == (192 * GB, "gpu", 250e12, None)


@pytest.mark.parametrize(
    "line", ["prices = {cpu = -1}", "budget = nan", 'prices = {"H100:0" = 1}', "hardware.H100.memory = 80"]
)
def test_a_wrong_price_or_chip_is_refused(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stepwell.toml").write_text(line)
    with pytest.raises(UsageError, match=r"stepwell\.toml"):
        load_settings()


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/task",
            "sys/fs/cgroup/job/memory.max": "1048576",
            "sys/fs/cgroup/job/task/memory.max": "max",
            "sys/fs/cgroup/job/cpu.max": "max 100000",
            "sys/fs/cgroup/job/task/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n1:name=systemd:/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1048576",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_this_machine_is_no_larger_than_any_group_that_holds_it(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.total_memory(tmp_path), machine.cores(tmp_path)) == (2**20, 0.5)


def test_the_visible_gpus_are_found_without_a_framework(tmp_path, monkeypatch):
    (stand_in := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\n" + "echo NVIDIA A100-SXM4-80GB, 81920\n" * 4
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert machine.gpus() == machine.Devices("A100:2", 80 * 2**30)


def test_a_dry_run_without_regions_quotes_what_was_asked_for(planned):
    session = planned(train(300).options(resources=Resources(accelerator="v5p-8")), prices={"v5p": 4})
    asked = cost_report(session, as_asked=True).total.as_json()
    assert (asked["accelerator"], asked["memory_needed"], asked["memory_available"]) == ("v5p-8", 75e9, 95e9)
    assert (asked["seconds"], asked["usd"]) == pytest.approx((900, 4))
    json.dumps(asked, allow_nan=False)


PRICES = {"L4": 1, "H100": 3, "H200": 6, "v5p-8": 8}
ALTERNATIVES = Resources(accelerator=["L4", "H100", "v5p-8", "H200"])


@pytest.fixture
def fleet_for(planned):
    """By the hour the L4 is the cheapest, and for a whole job the H100, and then the v5p-8."""

    def make(step, inputs=(), prices=PRICES, **settings):
        regions = {name: Region("http://127.0.0.1:1", name) for name in ("one", "two")}
        session = planned(step.options(resources=ALTERNATIVES), prices=prices, **settings)
        fleet = Fleet(Settings(regions=regions, **settings), lambda _: list(inputs), session.quoter)
        fleet.observe("one", [HostSpec(8, 2**37, "L4", 1), HostSpec(8, 2**37, "v5p-8", 4)])
        fleet.observe("two", [HostSpec(8, 2**37, "H100", 1), HostSpec(8, 2**37, "H200", 1)])
        return fleet, Task(next(iter(session.steps)), (), ALTERNATIVES)

    return make


@pytest.mark.parametrize(("gigabytes", "kind"), [(10, "H100"), (100, "v5p-8")])
def test_the_cheapest_for_the_whole_job_that_fits_is_chosen(fleet_for, gigabytes, kind):
    fleet, task = fleet_for(train(gigabytes), [InputData("input", GB, frozenset(["one"]))])
    assert fleet.take(task).demand.kind == kind


def test_moving_the_inputs_counts_towards_the_cheapest(fleet_for):
    fleet, task = fleet_for(train(10), [InputData("input", 50 * GB, frozenset(["one"]))], transfer_price=0.1)
    assert fleet.take(task).demand.kind == "v5p-8"


def test_a_step_that_fits_nothing_is_refused_unless_its_quote_is_rough(fleet_for):
    fleet, task = fleet_for(train(444))
    with pytest.raises(UsageError, match=r"needs 111 GB .* v5p-8 has 95 GB"):
        fleet.take(task)
    fleet, task = fleet_for(train(444, rough=True))
    assert fleet.take(task).demand.kind == "v5p-8"


def places_tried(scheduler):
    while started := scheduler.next_start():
        yield started[1]
        scheduler.ended(started[0], Outcome.OUT_OF_MEMORY)


@pytest.mark.parametrize(
    ("prices", "order"), [(PRICES, ["H100", "v5p-8"]), ({}, ["L4", "H100", "H200", "v5p-8"])]
)
def test_a_job_that_runs_out_of_memory_may_shrink_itself_and_then_moves_up(fleet_for, prices, order):
    fleet, task = fleet_for(train(10), prices=prices)
    scheduler = Standalone([task], fleet)
    kinds = [place.demand.kind for place in places_tried(scheduler)]
    assert kinds == [kind for kind in order for _ in range(4)]
    assert scheduler.steps[task.hash].state is State.FAILED


def test_on_one_machine_moving_up_is_running_alone():
    scheduler = Standalone([Task("neighbour", ()), Task("hungry", ())], Machine(2, 2, GB))
    scheduler.next_start()
    assert len(list(places_tried(scheduler))) == 4 and scheduler.steps["hungry"].state is State.PLANNED
    scheduler.finished("neighbour")
    assert len(list(places_tried(scheduler))) == 4 and scheduler.steps["hungry"].state is State.FAILED


def test_steps_share_this_machine_only_as_far_as_their_quoted_memory_allows():
    here = Machine(4, 4, 10 * GB, quoted=lambda _: 4 * GB)
    assert [bool(here.take(Task(hash, ()))) for hash in "abc"] == [True, True, False]
