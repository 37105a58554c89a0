import contextlib
import json
import signal
from pathlib import Path

import psutil
import pytest

from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome
from tests.project import is_gone, until

TRAINER = """
import subprocess

@step
def train(ctx, steps: int = 8):
    last = ctx.last_checkpoint
    total = int((last.path / "total").read_text()) if last else 0
    note("start", last.step if last else 0, os.getpid())
    for n in range(last.step + 1 if last else 1, steps + 1):
        total += n
        ctx.log({"total": total}, step=n)
        ctx.progress(n, steps)
        if n == int(os.environ.get("HOLD_AT", 0)):
            ctx.checkpoint_due
            subprocess.Popen(["sleep", "60"])
            note("holding")
            wait_for("go")
        if ctx.checkpoint_due or n % 2 == 0:
            with ctx.checkpoint(n, keep="early" if n == 2 else None) as folder:
                (folder / "total").write_text(str(total))
    (ctx.out / "pid").write_text(str(os.getpid()))
    return total

main(train())
"""


@pytest.fixture
def trainer(project):
    project.script(TRAINER)
    return project


def hold(project, *flags, at=5, **env):
    """Start the trainer, and return its driver and worker once it is waiting at a step."""
    driver = project.start("experiment.py", "--json", *flags, HOLD_AT=str(at), **env)
    until(lambda: "holding" in project.notes())
    return driver, psutil.Process(int(project.executed()[0].split()[2]))


def resumed_from(project):
    return [int(note.split()[1]) for note in project.executed() if note.startswith("start")]


def history(finished):
    path = Path(finished.steps["train"]["path"] + ".work/history.jsonl")
    return [(row["_step"], row["total"]) for row in map(json.loads, path.read_text().splitlines())]


UNDISTURBED = [(n, n * (n + 1) // 2) for n in range(1, 9)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_step_checkpoint_where_it_is(trainer, number):
    driver, _ = hold(trainer)
    driver.send_signal(number)
    assert "Stopping" in until(lambda: (line := driver.stderr.readline()).startswith("Stopping") and line)
    trainer.write("go", "")
    assert trainer.finish(driver, 128 + number).steps["train"]["state"] == "planned"
    assert history(trainer.run()) == UNDISTURBED
    assert resumed_from(trainer) == [5]


def test_a_step_that_ignores_the_notice_is_ended_after_its_grace(trainer):
    driver, worker = hold(trainer, STEPWELL_GRACE_SECONDS="0.2")
    driver.terminate()
    trainer.finish(driver, 143)
    assert is_gone(worker)
    assert trainer.stepwell("status", "--json").steps["train"]["state"] == "stopped"


def test_after_kill_9_nothing_lives_on_and_the_run_resumes_at_once(trainer):
    driver, _ = hold(trainer, STEPWELL_LEASE_SECONDS="3600")
    family = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    until(lambda: all(map(is_gone, family)), seconds=10)
    finished = trainer.run()
    assert resumed_from(trainer) == [4]
    assert history(finished) == UNDISTURBED
    output = Path(finished.steps["train"]["path"])
    assert (output / "checkpoints/early/total").read_text() == "3"
    kept = sorted(
        path.parent.name.partition("-")[2] for path in output.parent.glob("*.work/checkpoints/*/total")
    )
    assert kept == ["step-2", "step-6", "step-8"]


@pytest.mark.parametrize("service", ["bucket", "gcs_bucket"])
def test_a_run_resumes_from_a_bucket_on_another_machine(trainer, service, request):
    bucket = request.getfixturevalue(service)
    driver, worker = hold(trainer, "--store", bucket)
    driver.kill()
    until(lambda: is_gone(worker))
    finished = trainer.run("--store", bucket, XDG_CACHE_HOME=str(trainer.folder / "other cache"))
    assert finished.steps["train"]["result"] == 36
    assert resumed_from(trainer) == [4]


def test_a_damaged_checkpoint_is_passed_over(trainer):
    driver, worker = hold(trainer, at=7)
    driver.kill()
    until(lambda: is_gone(worker))
    next(trainer.folder.glob("outputs/*/*/checkpoints/*step-6/total")).write_text("")
    assert history(trainer.run()) == UNDISTURBED
    assert resumed_from(trainer) == [4]


def test_force_starts_from_nothing(trainer):
    driver, worker = hold(trainer)
    driver.kill()
    until(lambda: is_gone(worker))
    trainer.run("--force", "train")
    assert resumed_from(trainer) == [0]


def test_a_checkpoint_block_that_raises_leaves_no_checkpoint(project):
    project.script("""
        @step
        def train(ctx):
            if ctx.last_checkpoint:
                return ctx.last_checkpoint.step
            with ctx.checkpoint(1) as folder: (folder / "state").touch()
            with ctx.checkpoint(2) as folder: raise OSError
        main(train().options(retries=1))
    """)
    assert project.run().steps["train"]["result"] == 1


def test_a_holder_frozen_past_its_lease_changes_nothing_when_woken(trainer):
    driver, worker = hold(trainer, STEPWELL_LEASE_SECONDS="3")
    frozen = [psutil.Process(driver.pid), worker]
    for process in frozen:
        process.suspend()
    successor = trainer.run()
    assert resumed_from(trainer) == [4]

    def committed():
        output = Path(successor.steps["train"]["path"])
        files = [*trainer.folder.glob("outputs/records/*/*"), *output.parent.glob("2*/**/*")]
        return {path: path.read_bytes() for path in files if path.is_file()}

    before = committed()
    trainer.write("go", "")
    for process in frozen:
        process.resume()
    late = trainer.finish(driver).steps["train"]
    assert (late["state"], late["path"]) == ("cached", successor.steps["train"]["path"])
    assert committed() == before
    assert history(trainer.run()) == UNDISTURBED


def test_a_holder_that_finds_its_attempt_ended_writes_nothing_among_the_records(trainer):
    spy = """
    def spy(event, args):
        opens_to_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens_to_write or event in ("os.link", "os.rename")) and "/records/" in str(args):
            note("wrote", args)
    if not last:
        sys.addaudithook(spy)
    total = """
    trainer.edit("experiment.py", "\n    total = ", spy)
    driver, worker = hold(trainer, STEPWELL_LEASE_SECONDS="3600")
    psutil.Process(driver.pid).suspend()
    [record] = trainer.folder.glob("outputs/records/*/*.claim")
    claim = Claim.from_bytes(record.read_bytes())
    Ledger.open(str(trainer.folder / "outputs")).end(claim.ending(Outcome.LOST))
    trainer.write("go", "")
    with contextlib.suppress(psutil.Error):  # Its heartbeat may be first to notice, and end the process.
        until(lambda: not any(file.path.endswith("log.txt") for file in worker.open_files()))
    psutil.Process(driver.pid).resume()
    assert history(trainer.finish(driver)) == UNDISTURBED
    assert is_gone(worker)
    assert [note for note in trainer.notes() if note.startswith("wrote")] == []  # not even a draft


def test_a_driver_replaces_its_own_frozen_worker(trainer):
    driver, worker = hold(trainer, STEPWELL_LEASE_SECONDS="3")
    worker.suspend()
    trainer.write("go", "")
    assert history(trainer.finish(driver)) == UNDISTURBED
    assert is_gone(worker)


def test_a_step_that_holds_the_gil_keeps_its_lease(project):
    project.script("""
        @step
        def busy(ctx):
            import ctypes
            assert ctypes.PyDLL(None).sleep(7) == 0  # PyDLL keeps the GIL, here for over two leases.
        main(busy())
    """)
    assert project.run(STEPWELL_LEASE_SECONDS="3").steps["busy"]["attempts"] == 1


def test_eight_drivers_run_each_step_once(project):
    project.script("""
        @step
        def work(ctx, n: int, before: list):
            note(n)
            time.sleep(0.2)
            return n + sum(other.result for other in before)
        root = work(1, [])
        main(work(9, [work(n, [root]) for n in (2, 3, 4)]).options(name="last"))
    """)
    drivers = [project.start("experiment.py", "--json", "--workers", "1") for _ in range(8)]
    lasts = [project.finish(driver).steps["last"] for driver in drivers]
    assert sorted(project.executed()) == ["1", "2", "3", "4", "9"]
    assert {(last["result"], last["path"]) for last in lasts} == {(21, lasts[0]["path"])}
    assert sorted(last["state"] for last in lasts) == ["cached"] * 7 + ["done"]


def test_an_input_replaced_mid_run_is_not_built_upon(project):
    steps = """
        @step
        def first(ctx): return os.urandom(4).hex()
        @step
        def second(ctx, value):
            note("second")
            wait_for("go")
            return value.result
    """
    project.script(steps + "\n        main(second(first()))")
    project.script(steps + "\n        main(first())", "first.py")
    driver = project.start("experiment.py", "--json")
    until(project.notes)
    replaced = project.run("--force", "first", script="first.py").steps["first"]["result"]
    project.write("go", "")
    assert project.finish(driver).column("result") == {"first": replaced, "second": replaced}


def test_a_step_that_stops_making_progress_is_started_again(trainer):
    driver, worker = hold(trainer, STEPWELL_STALL_SECONDS="4", STEPWELL_LEASE_SECONDS="4")
    until(lambda: is_gone(worker))
    trainer.write("go", "")
    assert history(trainer.finish(driver)) == UNDISTURBED
    assert "made no progress" in trainer.stepwell("show", "train").out


def test_a_detached_launch_goes_on_and_one_step_of_it_can_be_cancelled(trainer):
    trainer.edit("experiment.py", "main(train())", "main([train(), train(3).options(name='short')])")
    detached = trainer.run("--detach", "--workers", "1", HOLD_AT="5", STEPWELL_GRACE_SECONDS="1").json[
        "detached"
    ]
    driver = psutil.Process(detached["pid"])
    until(lambda: "holding" in trainer.notes())
    trainer.stepwell("cancel", "train")
    until(lambda: is_gone(driver))
    assert trainer.stepwell("status", "--json").column("state") == {"train": "stopped", "short": "done"}
    assert "It was cancelled" in Path(detached["log"]).read_text()
    trainer.executed()
    trainer.run()
    assert resumed_from(trainer) == [4]
