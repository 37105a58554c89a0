import json
import os
import pty
import select
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from executor import Artifact, Context, RunFailed, Source, UsageError, run, step
from executor.api import Store
from executor.store.withheld import WITHHELD
from tests.project import until

CHAIN = """
@step
def count(ctx, text: Artifact, min_length: int = 1):
    note("count")
    print("counting")
    words = [word for word in text.path.read_text().split() if len(word) >= min_length]
    (ctx.out / "words.txt").write_text(" ".join(words))
    return {"words": len(words)}

@step
def double(ctx, counted):
    note("double")
    return 2 * len((counted.path / "words.txt").read_text().split())

@step
def triple(ctx, doubled):
    note("triple")
    return 3 * doubled.result

@dataclass(frozen=True)
class Config:
    min_length: int = 2

def build(config: Config):
    return triple(double(count(Source("corpus.txt"), config.min_length)))

if __name__ == "__main__":
    main(build, Config())
"""


@pytest.fixture
def chain(project):
    project.script(CHAIN)
    project.write("corpus.txt", "a bb ccc")
    return project


def test_a_second_run_executes_nothing(chain):
    first = chain.run()
    assert first.column("result") == {"count": {"words": 2}, "double": 4, "triple": 12}
    assert set(first.column("state").values()) == {"done"}
    assert chain.executed() == ["count", "double", "triple"]
    second = chain.run()
    assert set(second.column("state").values()) == {"cached"}
    assert second.column("path") == first.column("path")
    assert chain.executed() == []
    step = first.steps["count"]
    assert Path(step["path"]) == chain.folder / "outputs" / f"count-{step['hash'][:12]}" / "1"
    assert os.listdir(step["path"]) == ["words.txt"]


def test_an_edit_reruns_exactly_what_depends_on_it(chain):
    chain.run()
    chain.executed()
    chain.edit("experiment.py", "return 2 *", "return 5 *")
    assert chain.run().steps["triple"]["result"] == 30
    assert chain.executed() == ["double", "triple"]


def test_a_dry_run_writes_nothing(chain):
    assert set(chain.run("--dry-run").column("why").values()) == {"new"}
    assert chain.executed() == []
    assert not (chain.folder / "outputs").exists()


def test_overrides_reach_the_config_and_a_typo_names_the_nearest_field(chain):
    assert chain.run("--workers", "1", "min_length=3").steps["count"]["result"] == {"words": 1}
    assert "Did you mean 'min_length'?" in chain.run("min_lenght=3", status=2).err
    assert "without dashes" in chain.run("--min_length=3", status=2).err


def test_what_is_built_on_a_forced_output_is_stale_until_a_launch_compares_the_new_one(chain):
    chain.script("from experiment import *\nmain(count(Source('corpus.txt'), 2))", "only_count.py")
    chain.run()
    chain.executed()
    assert chain.run("--force", "cou*", script="only_count.py").steps["count"]["attempts"] == 2
    assert chain.executed() == ["count"]
    assert "inputs was replaced" in chain.stepwell("path", "triple", status=1).err
    assert chain.stepwell("status", "--json").column("state")["triple"] == "stale"
    assert set(chain.run().column("state").values()) == {"cached"}  # It came out the same.
    assert chain.stepwell("status", "--json").column("state")["triple"] == "done"
    assert "Did you mean 'double'?" in chain.run("--force", "dubble", status=2).err


def test_a_deleted_output_is_rebuilt_only_when_it_is_needed(chain):
    shutil.rmtree(chain.run().steps["count"]["path"])
    chain.executed()
    chain.run()
    assert chain.executed() == []
    chain.edit("experiment.py", "return 2 *", "return 5 *")
    assert "words.txt is missing" in chain.run().steps["count"]["why"]
    assert chain.executed() == ["count", "double", "triple"]


def test_the_store_commands_find_steps_by_name_and_by_hash(chain):
    subprocess.run(["git", "init", "-q"], cwd=chain.folder, check=True)
    count = chain.run("min_length=3").steps["count"]
    assert chain.stepwell("path", "count").out.strip() == count["path"]
    assert "counting" in chain.stepwell("logs", count["hash"][:8], "--follow").out
    record = chain.stepwell("show", "count", "--json").json
    assert record["command"][1:] == ["experiment.py", "--json", "min_length=3"]
    assert record["config"] == {"min_length": 3}
    assert list(record["sources"]) == ["corpus.txt"]
    assert "experiment.py" in record["git"]["dirty"]
    assert "fsspec" in record["libraries"]
    assert record["devices"] and record["region"] == "local" and record["format"] == 1
    assert record["history"][0]["outcome"] == "done"
    assert "Did you mean 'count'?" in chain.stepwell("path", "cont", status=2).err


def test_a_name_means_what_it_meant_in_the_latest_launch(chain):
    first = chain.run().steps["count"]["path"]
    chain.run("min_length=3")
    chain.run()
    assert chain.stepwell("path", "count").out.strip() == first


@pytest.mark.parametrize("service", ["bucket", "gcs_bucket"])
def test_it_all_works_on_a_bucket(chain, service, request):
    bucket = request.getfixturevalue(service)
    store = ["--store", f"{bucket}/store"]
    assert chain.run(*store).steps["triple"]["result"] == 12
    chain.executed()
    elsewhere = str(chain.folder / "another machine's cache")
    assert chain.run(*store, "--force", "double", XDG_CACHE_HOME=elsewhere).steps["triple"]["result"] == 12
    assert chain.executed() == ["double"]
    assert "counting" in chain.stepwell("logs", "count", *store).out
    assert "Cannot use the store" in chain.run("--store", f"{bucket}-missing/x", status=1).err


def test_settings_come_from_flags_then_variables_then_the_file(chain):
    chain.write("../stepwell.toml", '\ufeffstore = "from-file"\r\n')

    def store(*flags, **env):
        return Path(chain.run(*flags, **env).steps["count"]["path"]).parents[1]

    assert store() == chain.folder.parent / "from-file"
    assert store(STEPWELL_STORE="from-env") == chain.folder / "from-env"
    assert store("--store", "from-flag", STEPWELL_STORE="from-env") == chain.folder / "from-flag"
    chain.write("stepwell.toml", "stor = 'x'")
    assert "Did you mean 'store'?" in chain.run(status=2).err


def test_a_store_in_a_newer_format_is_refused(chain):
    chain.write("outputs/stepwell-store.json", '{"format": 99}')
    assert "Upgrade Stepwell" in chain.run(status=2).err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise ValueError('no good')", "raise ValueError('no good')\nValueError: no good"),
        ("os._exit(3)", "exited with status 3"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "killed by SIGSEGV"),
        ("sys.exit(0)", "SystemExit"),
        ("return {1, 2}", "must return a JSON value"),
    ],
)
def test_a_step_fails_alone(project, fault, message):
    project.script(f"""
        @step
        def bad(ctx):
            note("bad")
            {fault}
        @step
        def after(ctx, other): return 1
        @step
        def good(ctx): return 1
        main([after(bad()), good()])
    """)
    finished = project.run("--workers", "1", status=1)
    assert finished.column("state") == {"bad": "failed", "after": "skipped", "good": "done"}
    assert message in finished.err
    assert "executor/" not in finished.err
    assert Path(finished.steps["bad"]["log"]).exists()
    assert project.executed() == ["bad"]


def test_exceptions_and_lack_of_memory_have_separate_budgets(project):
    project.script("""
        @step
        def flaky(ctx):
            note(ctx.oom_retries)
            if ctx.oom_retries < 2: raise MemoryError
            if len(open("notes.txt").readlines()) < 4: raise OSError
        main(flaky().options(retries=1))
    """)
    assert project.run().steps["flaky"]["attempts"] == 4
    assert project.executed() == ["0", "1", "2", "2"]


def test_a_step_past_its_timeout_fails(project):
    project.script("@step\ndef slow(ctx): time.sleep(60)\nmain(slow().options(timeout=1))")
    assert "timeout of 1 s" in project.run(status=1).err


def test_steps_overlap_as_resources_allow_in_reused_workers(project):
    project.script("""
        @step
        def meet(ctx, me: str, other: str):
            Path(me).touch()
            wait_for(other)
            return os.path.exists(other)
        @step
        def alone(ctx, n: int):
            note("in"); time.sleep(0.1); note("out")
            return os.getppid()
        whole = Resources(cpus=10_000)
        main([meet("a", "b").options(name="a"), meet("b", "a").options(name="b"),
              *(alone(n).options(name=f"alone{n}", resources=whole) for n in range(4))])
    """)
    results = project.run("--workers", "2").column("result")
    assert results.pop("a") is True and results.pop("b") is True
    assert project.executed() == ["in", "out"] * 4
    assert len(set(results.values())) <= 2


def test_env_belongs_to_its_step_and_secrets_reach_no_file(project):
    project.script("""
        @step
        def talk(ctx, fail: bool):
            print("using", os.environ["DB_PASS"])
            if fail: raise ValueError(os.environ["DB_PASS"])
            return [os.environ.get("MODE"), os.environ["DB_PASS"]]
        @step
        def plain(ctx, other): return os.environ.get("MODE")
        first = talk(False).options(env={"MODE": "fast"}, secrets=["DB_PASS"])
        main([plain(first), talk(True).options(name="bad", secrets=["DB_PASS"])])
    """)
    assert "needs the secret DB_PASS" in project.run(status=2).err
    finished = project.run(status=1, DB_PASS="hunter2-xyz")
    assert finished.column("result") == {"talk": ["fast", WITHHELD], "plain": None, "bad": None}
    files = [path.read_bytes() for path in (project.folder / "outputs").rglob("*") if path.is_file()]
    assert b"using [secret]\n" in files
    assert not any(b"hunter2" in data for data in [*files, finished.err.encode()])


def test_a_source_that_changes_under_a_step_fails_it(project):
    project.write("data.txt", "one")
    project.script("""
        @step
        def read(ctx, data):
            Path("data.txt").write_text("two")
            return data.path.read_text()
        main(read(Source("data.txt")))
    """)
    assert "data.txt changed after the run was planned" in project.run(status=1).err


def test_the_code_that_runs_is_the_code_that_was_hashed(project):
    project.write("late.py", "def value(): return 1")
    project.script("""
        @step
        def edit(ctx):
            Path("late.py").write_text("def value(): return 2")
        @step
        def read(ctx, edited):
            import late
            return late.value()
        main(read(edit().options(env={"IN": "another worker"})))
    """)
    assert project.run().steps["read"]["result"] == 1
    assert project.run().steps["read"]["result"] == 2


def test_old_bytecode_is_never_run(project):
    helper = project.write("helper.py", "FACTOR = 2\nARGUMENT = 1\ndef offset(): return 1")
    project.script("""
        from helper import FACTOR, ARGUMENT, offset
        @step
        def compute(ctx, x): return FACTOR * x + offset()
        main(compute(ARGUMENT))
    """)
    assert project.run(PYTHONDONTWRITEBYTECODE="").steps["compute"]["result"] == 3
    before = helper.stat()
    helper.write_text("FACTOR = 3\nARGUMENT = 2\ndef offset(): return 4")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.run().steps["compute"]["result"] == 10


def test_a_constant_changed_at_run_time_is_hashed_and_used_as_changed(project):
    project.write("helper.py", "SCALE = 1\nTABLE = {}\ndef scaled(x): return TABLE['f'](SCALE * x)")
    project.script("""
        import helper
        helper.SCALE = int(os.environ["SCALE"])
        helper.TABLE["f"] = lambda x: x + 1
        @step
        def compute(ctx): return helper.scaled(10)
        main(compute())
    """)
    assert [project.run(SCALE=scale).steps["compute"]["result"] for scale in "232"] == [21, 31, 21]


def test_a_terminal_gets_a_live_display(project):
    project.script("""
        @step
        def train(ctx):
            ctx.phase("warming [up]")
            for done in range(1, 5001):
                ctx.log({"train/loss": 0.25}, step=done)
                ctx.progress(done, 5000)
                if os.path.exists("seen"):
                    break
                time.sleep(0.02)
        main(train())
    """)
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    driver = subprocess.Popen([sys.executable, "experiment.py"], cwd=project.folder, stdout=theirs, env=env)
    project.started.append(driver)
    screen = bytearray()

    def shows(*parts):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 2**16))
        return all(part.encode() in screen for part in parts)

    until(lambda: shows("warming [up]", "/5000", "loss 0.25", "left"))
    project.write("seen", "")
    until(lambda: shows("1 done") and driver.poll() is not None)
    assert driver.returncode == 0


def test_building_a_graph_imports_nothing_heavy(chain):
    check = (
        "import sys, experiment; print([m for m in ('jax', 'ray', 'pandas', 'wandb') if m in sys.modules])"
    )
    assert json.loads(chain.finish(chain.start("-c", check)).out) == []


@step
def upper(ctx: Context, text: Artifact) -> list[str]:
    return sorted(path.read_text().upper() for path in text.path.rglob("*.*"))


def test_run_returns_the_same_shape_finished(tmp_path):
    @dataclass(frozen=True)
    class Pair:
        left: object
        right: object

    for name in ("a.txt", "b.txt", "c.log"):
        (tmp_path / name).write_text(name)
    suffix = "!"

    @step
    def shout(ctx, words, change):
        (ctx.out / "loud").write_text(change(words.result[0]) + suffix)

    words = upper(Source(tmp_path / "*.txt"))
    with pytest.raises(UsageError, match="no output here"):
        _ = words.result
    finished = run({"pair": Pair(words, [shout(words, lambda word: word * 2)])}, store=tmp_path / "store")
    assert finished["pair"].left.result == ["A.TXT", "B.TXT"]
    assert (finished["pair"].right[0].path / "loud").read_text() == "A.TXTA.TXT!"


def test_run_raises_when_a_step_fails(tmp_path):
    undeclared = upper(Source(tmp_path))

    @step
    def divide(ctx):
        return 1 / 0

    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        run(divide(), store=tmp_path / "store")
    with pytest.raises(UsageError, match="does not exist"):
        run([undeclared, upper(Source("nowhere"))], store=tmp_path / "store")


def test_sources_in_a_bucket_hash_like_local_ones(tmp_path, bucket):
    import fsspec

    (tmp_path / "data").mkdir()
    for name in ("a.txt", "b.txt"):
        (tmp_path / "data" / name).write_text(name)
        fsspec.filesystem("s3").pipe_file(f"{bucket}/data/{name}", name.encode())
    places = [f"{bucket}/data/*.txt", f"{bucket}/data", tmp_path / "data"]
    finished = run([upper(Source(place)) for place in places], store=tmp_path / "store")
    assert len({each.hash for each in finished}) == 1
    assert finished[0].result == ["A.TXT", "B.TXT"]


def test_status_shows_a_running_steps_loss_time_left_and_cost(project):
    project.write("stepwell.toml", "lease_seconds = 6\nprices = { cpu = 3600 }")
    project.script("""
        @step
        def train(ctx):
            for n in (1, 2):
                time.sleep(0.1)
                ctx.log({"loss": 1 / n}, step=n)
                ctx.progress(n, 102)
            note("training")
            wait_for("seen")

        main(train())
    """)
    process = project.start("experiment.py")
    until(project.notes)
    store = Store(str(project.folder / "outputs"))
    (running,) = until(lambda: [step for step in store.steps() if step.get("seconds_left")])
    project.write("seen", "")
    assert running["loss"] == 0.5 and running["seconds_left"] >= 10 and running["usd"] > 0
    assert running["detail"].startswith("2/102, loss 0.5, ") and running["detail"].endswith(" left")
    project.finish(process)


def test_a_launch_ends_with_the_warnings_of_any_step_even_if_it_is_cached(project):
    project.script("""
        @step(warnings=lambda result: [f"skipped {name}" for name in result])
        def read(ctx):
            return ["a"]

        @step
        def use(ctx, data: Artifact):
            return 1

        main(use(read()))
    """)
    for finished in (project.run(), project.run()):
        assert finished.column("warnings") == {"read": ["skipped a"], "use": None}
        assert "warning: read: skipped a\n" in finished.err
