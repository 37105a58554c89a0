"""Real Ray clusters, each with a head, a host with two H100 and a v5p-16. The last test takes a host away."""

import dataclasses
import json
import os
import shutil
import signal
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.cluster import CENTRAL, EAST, running_cluster
from tests.cluster_tests.conformance import RemoteConformance
from tests.cluster_tests.trainer import holding, notes, trainer
from tests.executor_tests.test_never_stale import shared_cases
from tests.faults import WEIGHTS, FaultRun
from tests.keeping import keep_and_check, run_and_edit
from tests.project import ROOT, is_gone, until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_server, flaky):
    s3 = {"AWS_ENDPOINT_URL": s3_server, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    env = s3 | flaky | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with running_cluster(tmp_path_factory.mktemp("cluster"), "H100:2", "v5p-16", env=env) as cluster:
        yield cluster


def status(project):
    return project.stepwell("status", "--json").steps


def test_steps_code_sources_and_secrets_travel_and_each_input_crosses_once(fleet, cluster, bucket):
    project = fleet(store=bucket)
    project.write("corpus.txt", "a bb ccc")
    project.write("prompt.txt", "beside the code")
    project.write(".env", "KEY=1")
    project.write("id_rsa", "-----BEGIN " + "OPENSSH PRIVATE KEY-----")
    project.write("helper.py", "from pathlib import Path\nHERE = Path(__file__).parent")
    project.script(f"""
        import helper
        @step
        def count(ctx, text):
            print("using", os.environ["DB_PASS"])
            (ctx.out / "words").write_text(text.path.read_text())
            return [os.getcwd(), sorted(os.listdir(helper.HERE)), os.environ["DB_PASS"][::-1]]
        @step
        def read(ctx, counted, n: int):
            return [(counted.path / "words").read_text(), counted.url, os.getppid()]
        near = Resources(regions=["{CENTRAL}"])
        first = count(Source("corpus.txt")).options(resources=near, secrets=["DB_PASS"])
        far = Resources(regions=["{EAST}"], accelerator="H100:1")
        main([read(first, n).options(name=f"read{{n}}", resources=far) for n in range(6)])
    """)
    plan = project.run("--dry-run").steps
    assert (plan["count"]["region"], plan["count"]["moved_bytes"], plan["read0"]["region"]) == (
        CENTRAL,
        8,
        EAST,
    )
    # The listing lacks the source, which travels apart from the code.
    steps = project.run(DB_PASS="hunter2-xyz", STEPWELL_UNTRACKED="[corpus.txt]").steps
    folder, shipped, secret = steps.pop("count")["result"]
    assert folder != str(project.folder) and secret == "zyx-2retnuh"
    assert shipped == ["experiment.py", "helper.py", "prompt.txt", "stepwell.toml"]
    texts, urls, workers = map(set, zip(*(step["result"] for step in steps.values()), strict=True))
    assert texts == {"a bb ccc"} and len(workers) <= 2
    assert len(urls) == 1 and urls.pop().startswith(f"{bucket}/{EAST}/")
    assert sum(step["moved_bytes"] for step in steps.values()) == 8
    assert "using [secret]" in project.stepwell("logs", "count").out
    home = cluster.folder / ".cluster" / CENTRAL
    token = {"Authorization": f"Bearer {(home / 'token').read_text()}"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{(home / 'address').read_text()}/api/jobs/", headers=token)
    ) as reply:
        jobs = json.load(reply)
    assert len(jobs) == 1 and "hunter2" not in str(jobs)


def test_attempts_start_clean_with_the_scripts_state_and_the_variables_that_it_names(fleet):
    project = fleet()
    project.write("patches.py", "import statistics\nstatistics.mean = statistics.median\nSEEN = []")
    project.script(f"""
        import random, statistics, yaml, patches
        def set_up():
            random.seed(0)
            yaml.add_constructor("!one", lambda *_: 1, yaml.SafeLoader)
            os.environ.update(dict(SET_HERE="yes"))
        set_up()
        @step
        def work(ctx, after=None):
            patches.SEEN.append(1)
            state = [patches.SEEN, statistics.mean([1, 2, 6]), yaml.safe_load("!one x"), random.random()]
            names = ["MODEL", "set_here".upper(), "ACME_API_KEY", "SLURM_JOB_ID"]
            return [*state, *map(os.environ.get, names)]
        here = Resources(regions=["{CENTRAL}"])
        main(work(work().options(name="first", resources=here)).options(resources=here))
    """)
    for model in ("llama", "qwen"):
        results = project.run("--yes", MODEL=model, ACME_API_KEY="k" * 20, SLURM_JOB_ID="7").column("result")
        assert (
            list(results.values()) == [[[1], 2, 1, pytest.approx(0.8444218515), model, "yes", None, None]] * 2
        )
    assert set(project.run(MODEL="qwen").column("state").values()) == {"cached"}


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "case"), shared_cases(before="pydantic-global"))
def test_the_shared_cases_about_the_process(fleet, fault, case):
    settings = (fleet().folder / "stepwell.toml").read_text()
    assert fault(dataclasses.replace(case, files=case.files | {"stepwell.toml": settings})) is None


def test_a_job_starts_on_the_cheapest_that_fits_and_moves_up_when_it_runs_out(fleet):
    project = fleet(settings="prices = {H100 = 3, v5p = 4}")
    project.script("""
        @step(estimate=lambda hardware: Estimate(3600, memory=70e9 / hardware.chips))
        def train(ctx):
            if ctx.hardware.chips < 2: raise MemoryError
            return [ctx.hardware.kind, ctx.hardware.chips, ctx.oom_retries]
        main(train().options(resources=Resources(accelerator=["v5p-16", "H100:2", "H100:1"])))
    """)
    quote = project.run("--dry-run").json["quote"]
    assert (quote["accelerator"], quote["memory_available"], quote["usd"]) == ("H100", 80e9, 3)
    assert project.run("--budget", "4").steps["train"]["result"] == ["H100", 2, 4]
    assert status(project)["train"]["usd"] > 0


def test_what_can_never_run_is_refused_before_anything_is_submitted(fleet):
    project = fleet('max_transfer = "4B"')
    project.write("big.txt", "12345")
    project.script("""
        @dataclass(frozen=True)
        class Config:
            resources: Resources = Resources()
            data: Source | None = None
        @step
        def work(ctx, data): note("ran")
        main(lambda config: work(config.data).options(resources=config.resources), Config())
    """)
    for override, message in [
        ("resources.accelerator=H100:8", "H100 with 2 chips per host"),
        ("resources.accelerator=v5p-8", "no allowed region has"),
        ("resources.cpus=64", "64 cpus"),
        ("resources.regions=us-central1-a", "is a zone"),
        ("resources.regions=us-east1", "Did you mean 'us-east5'"),
        ("data=big.txt", "Raise max_transfer"),
    ]:
        assert message in project.run(override, status=2).err
    with open(project.folder / "weights.bin", "wb") as file:
        file.truncate(2**27)
    assert "weights.bin (134 MB)" in project.run(status=2).err
    assert project.notes() == []


def test_a_worker_with_other_libraries_is_refused(fleet):
    project = fleet()
    project.write("../newer/jax-99.0.dist-info/METADATA", "")
    project.script(
        "@step\ndef work(ctx): note('ran')\nmain(work().options(resources=Resources(regions='us-east5')))"
    )
    failed = project.run(status=1, PYTHONPATH=f"{project.folder.parent}/newer:{ROOT}")
    assert "and 99.0 here" in failed.err and project.notes() == []


def test_a_new_coordinator_adopts_running_jobs_and_status_says_why_others_wait(fleet):
    project = trainer(
        fleet(),
        f"""whole = Resources(accelerator="H100:2", regions="{EAST}")
main([train(name).options(name=name, resources=whole) for name in "ab"])""",
    )
    first = project.start("experiment.py")
    holding(project)
    assert until(lambda: status(project)["b"].get("detail")) == f"{EAST} has no free H100:2"
    coordinators = psutil.Process(first.pid).children()
    first.kill()
    until(lambda: all(map(is_gone, coordinators)))
    second = project.start("experiment.py", "--json")
    until(lambda: "waiting  a" in second.stderr.readline())
    project.write("go", "")
    assert project.finish(second).column("attempts") == {"a": 1, "b": 1}
    assert len(notes(project, "start")) == 2


def test_ctrl_c_detaches_and_cancel_stops_with_a_checkpoint(fleet):
    project = trainer(fleet(), "main(train().options(resources=GPU))")
    launch = project.start("experiment.py")
    holding(project)
    (coordinator,) = psutil.Process(launch.pid).children()
    launch.send_signal(signal.SIGINT)
    assert "stepwell cancel experiment" in project.finish(launch).out
    assert status(project)["train"]["state"] == "running"
    project.stepwell("cancel", "experiment")
    until(lambda: is_gone(coordinator))
    assert status(project)["train"]["state"] == "stopped"
    project.write("go", "")
    project.write(
        "stepwell.toml", f'coordinator = "{EAST}"\n' + (project.folder / "stepwell.toml").read_text()
    )
    assert EAST in project.run("--detach").json["detached"]["where"]
    until(lambda: status(project)["train"]["state"] == "done", seconds=180)
    assert [start[3] for start in notes(project, "start")] == ["0", "3"]


def test_a_gang_has_jax_set_up_and_fails_with_the_error_of_the_rank_that_had_one(fleet):
    project = fleet()
    project.script("""
        @step
        def gang(ctx, fail: bool):
            import jax
            from jax.experimental import multihost_utils
            ranks = multihost_utils.process_allgather(jax.numpy.array(ctx.rank))
            (ctx.out / f"rank{ctx.rank}").touch()
            assert not (fail and ctx.rank), "only on rank 1"
            return ranks.tolist()
        main([gang(False).options(name="good", resources=Resources(accelerator="v5p-16")),
              gang(True).options(name="bad", resources=Resources(hosts=2))])
    """)
    good, bad = project.run(status=1).steps.values()
    assert good["result"] == [0, 1] and sorted(os.listdir(good["path"])) == ["rank0", "rank1"]
    assert "only on rank 1" in bad["error"] and bad["attempts"] == 1


def test_dpo_trains_on_a_cluster_to_the_loss_that_it_reaches_locally(fleet):
    project, tiny = fleet(), ROOT / "tests/fixtures/format-1-posttrain"
    shutil.copytree(tiny / "model", project.folder / "model")
    for name in ("experiment.py", "pairs.jsonl"):
        shutil.copy(tiny / name, project.folder)
    steps = project.run("resources.accelerator=H100:1").steps
    assert steps["train_dpo"]["region"] in (CENTRAL, EAST)
    assert steps["evaluate"]["result"]["eval/val/loss"] == pytest.approx(0.6820, abs=1e-3)
    assert Path(steps["export"]["path"], "adapter/adapter_model.safetensors").stat().st_size


@pytest.mark.slow
def test_a_job_that_others_keep_from_starting_moves_on(fleet, cluster, tmp_path):
    whole = 'Resources(accelerator="H100:2", regions={})'
    other_team = trainer(
        cluster.project(tmp_path / "other"), f"main(train().options(resources={whole.format([CENTRAL])}))"
    )
    occupier = other_team.start("experiment.py")
    try:
        holding(other_team)
        project = trainer(fleet(), f"main(train().options(resources={whole.format([])}))")
        project.write("go", "")
        step = project.run().steps["train"]
        assert (step["region"], step["attempts"]) == (EAST, 1)
    finally:
        other_team.write("go", "")
        other_team.finish(occupier)


@pytest.mark.slow
def test_where_slices_come_and_go_steps_without_an_accelerator_stay_off_them(fleet):
    project = fleet(region_settings="accelerators = { v5p-16 = 1 }")
    project.script(f"""
        @step
        def where(ctx, number):
            return "TPU_NAME" in list(os.environ)
        main([where(n).options(name=str(n), resources=Resources(regions="{CENTRAL}")) for n in range(6)])
    """)
    assert set(project.run().column("result").values()) == {False}


@pytest.mark.slow
class TestConformance(RemoteConformance):
    pass


@pytest.mark.slow
def test_a_short_run_of_faults_loses_and_doubles_nothing(cluster, flaky, tmp_path):
    quick = {fault: weight for fault, weight in WEIGHTS.items() if not fault.endswith(("node", "head"))}
    run = FaultRun(cluster, tmp_path, flaky)
    run.run(len(quick), quick)
    assert set(run.made) == set(quick)


def test_a_preemption_notice_loses_nothing(fleet, cluster):
    project = trainer(fleet(), "main(train().options(resources=GPU))")
    launch = project.start("experiment.py", "--json")
    holding(project)
    cluster.command("--preempt", CENTRAL, "--node", "H100", "--notice", 20)
    until(lambda: len(notes(project, "start")) == 2, seconds=180)
    step = project.finish(launch).steps["train"]
    assert (step["region"], step["result"], notes(project, "start")[1][3]) == (EAST, 21, "3")
    assert step["moved_bytes"] == 1


@pytest.mark.slow
def test_gc_leaves_a_running_job_its_checkpoint_and_its_copy_of_an_input(fleet):
    ending = f"""
@step
def make(ctx):
    (ctx.out / "data").write_text("abc")
made = make().options(resources=Resources(regions=["{CENTRAL}"]))
main(train(data=made).options(resources=Resources(regions=["{EAST}"])))
"""
    project = trainer(fleet(), ending)
    launch = project.start("experiment.py", "--json")
    holding(project)
    copy = Path(notes(project, "start")[0][-1], "data")
    assert project.stepwell("gc", "--yes", "--json").json["removed_bytes"] == 0 and copy.exists()
    project.write("go", "")
    assert project.finish(launch).steps["train"]["result"] == 21
    removed = project.stepwell("gc", "--yes", "--json").json["garbage"]
    assert {each["kind"] for each in removed} == {"spent checkpoints", "extra regional copies"}
    assert not copy.exists() and set(project.run().column("state").values()) == {"cached"}


@pytest.mark.slow
def test_a_kept_output_stays_in_its_region_and_its_copy_elsewhere_still_serves(fleet):
    project = fleet("ask_seconds = 0")
    launch = f"""
        made = make().options(resources=Resources(regions=["{CENTRAL}"]))
        main(read(made, n=1).options(resources=Resources(regions=["{EAST}"])))
    """
    before = run_and_edit(project, launch)
    assert "stepwell keep experiment.py" in project.run(status=2).err
    keep_and_check(project, before)
