"""Money and memory, with real workers. A processor costs a dollar a second here."""

import json
import sys

import pytest

from executor import RunFailed, UsageError, run, step
from executor.backends.local.pool import LocalBackend
from executor.cost.prices import charges
from executor.store.ledger import Ledger
from executor.store.records import Claim, Ending, Outcome
from executor.worker.failures import is_out_of_memory
from executor.worker.jobs import ContactLost
from tests.billing import spend, stop_the_clock, stop_the_clock_in
from tests.project import until

TRAINER = """
    @step(estimate=lambda units: units / 200)
    def train(ctx, units: int):
        for n in range(ctx.last_checkpoint.step + 1 if ctx.last_checkpoint else 1, units + 1):
            time.sleep(0.02 if os.path.exists("slow") else 0)
            note(n)
            ctx.progress(n, units)
            if n == 50 and os.path.exists("slow"):
                spend(2)
                until(lambda: ctx.stopping)
            if ctx.checkpoint_due:
                with ctx.checkpoint(n): pass
    main(train(200))
"""


def test_a_budget_refuses_then_pauses_and_the_launch_goes_on_where_it_stopped(project):
    project.script(TRAINER)
    stop_the_clock_in(project)
    project.write("stepwell.toml", "prices = {cpu = 3600}")
    assert "quoted at $1.00, above its budget of $0.50" in project.run("--budget", "0.5", status=2).err
    assert not (project.folder / "outputs").exists()

    slow = project.write("slow", "")
    paused = project.run("--budget", "1", status=1)
    assert "run it again" in paused.err and paused.steps["train"]["state"] == "planned"
    assert paused.json["cost"]["paused"] and paused.json["cost"]["usd"] == 2
    assert project.stepwell("status", "--json").json["cost"]["usd"] > 0.5

    # The paused attempt has shown the true pace, and only what it has left is quoted.
    done, ledger = len(project.notes()), Ledger.open(str(project.folder / "outputs"))
    pace = ledger.ending(paused.steps["train"]["hash"], 1).usage.seconds / done
    assert done == 50 and pace > 0.019
    assert project.run("--dry-run").json["quote"]["seconds"] == pytest.approx(pace * (200 - done))

    slow.unlink()
    project.run()
    assert project.notes() == [str(n) for n in range(1, 201)]


@step
def nap(ctx, n: int):
    spend(1)


def test_run_takes_a_budget_and_starts_nothing_more_once_it_is_spent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="number of dollars"):
        run(nap(0), budget=-1)
    with pytest.raises(UsageError, match="A budget needs prices"):
        run(nap(0), budget=5)
    (tmp_path / "stepwell.toml").write_text("prices = {cpu = 3600}")
    stop_the_clock(monkeypatch.setattr)
    with pytest.raises(RunFailed, match=r"budget of \$2.50 is spent"):
        run([nap(n) for n in range(20)], workers=1, budget=2.5)
    assert len(Ledger.open("outputs").heads()) == 3


@step
def endless(ctx):
    import time

    while not ctx.checkpoint_due:
        time.sleep(0.02)
    with ctx.checkpoint(1):
        pass


@pytest.mark.parametrize("loses_touch_at", ["poll", "stop"])
def test_a_spent_budget_stops_a_job_that_the_backend_has_lost(tmp_path, monkeypatch, loses_touch_at):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stepwell.toml").write_text("prices = {cpu = 3600}\nlease_seconds = 6")
    events, noticed, lost = LocalBackend.poll, [], {}

    def events_until_lost(backend, timeout):
        heard = events(backend, timeout)
        if backend._busy and (heard if loses_touch_at == "poll" else noticed):
            lost.update([backend._busy.popitem()])
            heard += map(ContactLost, lost)
        return heard

    monkeypatch.setattr(LocalBackend, "poll", events_until_lost)
    monkeypatch.setattr(LocalBackend, "stop", lambda _, hash, force: noticed.append(hash))
    with pytest.raises(RunFailed, match="is spent"):
        run(endless(), budget=0.1)
    [(hash, worker)] = lost.items()
    try:
        assert until(lambda: Ledger.open("outputs").ending(hash, 1), 30).outcome is Outcome.STOPPED
    finally:
        worker.stop()


def test_a_launch_that_may_keep_results_is_held_to_its_budget_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stepwell.toml").write_text("prices = {cpu = 3600}")
    with pytest.raises(UsageError, match="above its budget"):
        run(step(version="1", estimate=lambda: 9)(nap.body)(0), budget=5, keep=True)


def test_every_attempt_is_charged_and_a_lost_one_only_until_it_fell_silent(tmp_path):
    ledger, hash = Ledger.open(str(tmp_path)), "a" * 64
    claims = [
        Claim(hash, n, str(n), "train", "train", {}, 60, started=1000 * n, usd_an_hour=rate, usd_a_gb=0.5)
        for n, rate in [(1, 3600), (2, 3600), (3, None), (4, 7200)]
    ]
    endings = [
        Ending(hash, 1, Outcome.FAILED, ended=1010, moved_bytes=4 * 10**9),
        Ending(hash, 2, Outcome.LOST, ended=900_000),
        Ending(hash, 3, Outcome.STOPPED, ended=3005),
    ]
    for claim in claims:
        ledger.acquire(claim)
        ledger.files.write(claim.heartbeat, b'{"time": %d}' % (claim.started + 20))
    for ending in endings:
        ledger.files.write(f"records/aa/{hash}.{ending.attempt}.end", ending.to_bytes())
    assert charges(ledger, claims[-1], None) == [10, 2, 20, None, 40]


def test_a_step_that_turns_out_not_to_fit_is_refused_when_its_input_is_known(project):
    project.script("""
        @step
        def size(ctx): return "900TB"
        @step(estimate=lambda size: Estimate(1, memory=size.result if size.finished else "900TB"))
        def load(ctx, size): note("started")
        main(load(size()))
    """)
    steps = project.run(status=1).steps
    assert steps["size"]["state"] == "done" and "needs 900 TB" in steps["load"]["error"]
    assert "needs 900 TB" in project.run(status=2).err and not project.notes()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_under_a_real_cap_a_step_or_a_program_shrinks_until_it_fits(project):
    project.write(
        "grab.py",
        """
        import os, resource
        resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30,) * 2)
        bytes(2**32 >> int(os.environ["STEPWELL_OOM_RETRIES"]))
        """,
    )
    project.script("""
        import mmap, psutil, resource
        @step
        def grab(ctx):
            cap = psutil.Process().memory_info().vms + 3 * 2**29
            resource.setrlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
            size = len(mmap.mmap(-1, 2**31 >> ctx.oom_retries))
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
            return size
        main([grab(), command([sys.executable, "grab.py"]).options(name="program")])
    """)
    finished = project.run()
    assert finished.column("attempts") == {"grab": 2, "program": 2}
    assert finished.steps["grab"]["result"] == 2**30


def test_native_code_that_aborts_for_want_of_memory_has_run_out_of_it(project):
    project.script("""
        import resource
        @step
        def native(ctx):
            if not ctx.oom_retries:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.write(2, b"terminate called after throwing an instance of 'std::bad_alloc'\\n")
                os.abort()
        main(native())
    """)
    assert project.run().steps["native"]["attempts"] == 2


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("JaxRuntimeError", "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.", True),
        ("JaxRuntimeError", "INVALID_ARGUMENT: shapes differ", False),
        ("RuntimeError", "DefaultCPUAllocator: can't allocate memory", True),
        ("RuntimeError", "429 RESOURCE_EXHAUSTED: quota exceeded", False),
    ],
)
def test_only_an_allocators_error_counts_as_out_of_memory(kind, text, expected):
    assert is_out_of_memory(type(kind, (RuntimeError,), {})(text)) is expected


PAYER = """
@step
def ask(ctx, usd, questions):
    def pay():
        ctx.charge(usd)
        return "an answer"

    answers = [ctx.memoize(question, pay) for question in questions]
    assert "fail" not in questions
    return answers

main(ask(*json.loads(os.environ["CALL"])))
"""


def test_what_a_step_pays_a_service_is_in_the_cost_and_a_memo_is_paid_for_once(project, monkeypatch):
    def launch(usd, questions, *flags, status=0):
        monkeypatch.setenv("CALL", json.dumps([usd, questions]))
        return project.run(*flags, status=status)

    project.script("import json, os\n" + PAYER)
    project.write("stepwell.toml", "prices = {cpu = 0}")
    assert launch(2, ["a", "fail"], status=1).json["cost"]["usd"] == 4
    assert launch(2, ["a", "b", "b"]).json["cost"]["usd"] == 2
    assert "A budget needs prices" in launch(None, ["c"], "--budget", "9", status=1).err
    assert project.stepwell("status", "--json").json["cost"] == {"usd": 6, "known_usd": 6}
    launch(None, ["c"])
    assert project.stepwell("status", "--json").json["cost"] == {"usd": None, "known_usd": 6}
