"""The code that runs in a worker is the code that was hashed, in the state that was hashed."""

import importlib
import sys
import textwrap

import psutil
import pytest

from executor import UsageError, run
from tests.project import is_gone, until


def result(project, name="work", **env):
    return project.run(**env).steps[name]["result"]


def test_a_scripts_own_set_up_reaches_its_workers(project):
    project.write("helper.py", "class H:\n    lr = 1\nDATA = '/tmp/full'")
    project.script("""
        import decimal, random, helper
        random.seed(0)
        decimal.getcontext().prec = 3
        os.makedirs("figures")  # This would fail if it ran twice.
        @step
        def work(ctx, n: int): return [random.random(), str(decimal.Decimal(1) / 3), helper.H.lr, helper.DATA]
        if __name__ == "__main__":
            helper.H.lr = 2
            helper.DATA = "/tmp/small"
            main([work(n).options(name=str(n)) for n in range(2)])
    """)
    first, second = project.run("--workers", "1").column("result").values()
    assert first == second == [pytest.approx(0.8444218515), "0.333", 2, "/tmp/small"]


def test_a_worker_carries_nothing_from_one_step_to_the_next(project):
    project.write("helper.py", "import random\nrng = random.Random(0)\nSEEN = []")
    project.script("""
        import helper
        @step
        def draw(ctx, n: int): return helper.rng.random()
        @step
        def collect(ctx, n: int):
            helper.SEEN.append(n)
            return len(helper.SEEN)
        @step
        def set_variable(ctx, n: int):
            return os.environ.setdefault("LEFT_BEHIND", str(n)) == str(n)
        main([f(n).options(name=f"{f.__name__}{n}") for f in (draw, collect, set_variable) for n in (0, 1)])
    """)
    results = list(project.run("--workers", "1").column("result").values())
    assert results == [results[0], results[0], 1, 1, True, True]


def test_spawned_children_run_the_snapshot_too(project):
    project.write("helper.py", "def square(x): return x * x")
    project.script("""
        import multiprocessing, helper
        def twice(x): return 2 * helper.square(x)
        @step
        def work(ctx):
            Path("helper.py").write_text("def square(x): return -1000")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(twice, [3])
        main(work())
    """)
    assert result(project) == [18]


def test_cached_functions_and_names_looked_up_late_work_in_a_script(project):
    project.script("""
        import collections, functools
        @functools.cache
        def base(): return 1
        def extra(): return 2
        @step
        def work(ctx, name: str, counts): return base() + globals()[name]() + counts.most_common(1)[0][1]
        main(work("extra", collections.Counter("aaab")))
    """)
    assert result(project) == 6


def test_a_script_can_use_singledispatch_and_a_class_of_a_rust_extension(project):
    project.script("""
        import functools
        from safetensors import safe_open
        @functools.singledispatch
        def kind(value): ...
        kind.register(type, lambda value: "class")
        @step
        def work(ctx):
            return kind(safe_open), safe_open is sys.modules["safetensors"].safe_open
        main(work())
    """)
    assert project.run().steps["work"]["result"] == ["class", True]


def test_a_spawned_child_repeats_the_top_level(project):
    project.write("lib.py", "class Model: ...\ndef child(): assert open('size').read() == Model().size()")
    project.write("size", "2")
    project.script("""
        import multiprocessing, lib
        lib.Model.size = lambda self: "2"
        @step
        def work(ctx):
            child = multiprocessing.get_context("spawn").Process(target=lib.child)
            child.start()
            child.join()
            return child.exitcode
        main(work())
    """)
    assert project.run().steps["work"]["result"] == 0
    project.edit("experiment.py", "main(work())", "UNUSED = 1\nmain(work())")
    assert project.run().steps["work"]["state"] == "cached"
    project.write("size", "3")
    assert project.run().steps["work"]["result"] == 1


def test_a_plugin_that_only_the_script_imports_is_hashed_and_loaded(project):
    project.write(
        "base.py",
        "class Loss:\n    known = {}\n    def __init_subclass__(cls): Loss.known[cls.__name__] = cls",
    )
    project.write("plugin.py", "from base import Loss\nclass Ipo(Loss):\n    value = 1")
    project.write(
        "steps.py",
        "import base, executor\n@executor.step\ndef work(ctx): return base.Loss.known['Ipo'].value",
    )
    project.script("import plugin, steps\nmain(steps.work())")
    assert result(project) == 1
    project.edit("plugin.py", "value = 1", "value = 22")
    assert result(project) == 22


def test_a_link_out_of_an_output_becomes_a_copy(project):
    project.write("data.txt", "then")
    project.script(
        "@step\ndef work(ctx, data): (ctx.out / 'link').symlink_to(data.path)\nmain(work(Source('data.txt')))"
    )
    path = project.run().steps["work"]["path"]
    project.write("data.txt", "now")
    assert (project.folder / path / "link").read_text() == "then"


def test_a_force_that_is_cut_short_still_retires_every_step_it_named(project):
    project.script("""
        @step
        def work(ctx, n: int):
            note(n)
            wait_for("go")
        main([work(n) for n in range(3)])
    """)
    project.write("go", "")
    project.run()
    project.executed()
    (project.folder / "go").unlink()
    forcing = project.start("experiment.py", "--force", "work", "--workers", "1")
    until(project.notes)
    workers = psutil.Process(forcing.pid).children()
    forcing.kill()
    until(lambda: all(map(is_gone, workers)))
    project.executed()
    project.write("go", "")
    project.run()
    assert sorted(project.executed()) == ["0", "1", "2"]


def test_a_function_from_before_a_reload_is_never_run_under_the_new_hash(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    lab = """
        from executor import step
        @step
        def work(ctx): return {}
    """
    (tmp_path / "reloaded_lab.py").write_text(textwrap.dedent(lab.format(1)))
    module = importlib.import_module("reloaded_lab")
    old = module.work
    try:
        (tmp_path / "reloaded_lab.py").write_text(textwrap.dedent(lab.format(222)))
        importlib.reload(module)
        with pytest.raises(UsageError, match="has changed since work was imported"):
            run(old(), store=tmp_path / "store")
        assert run(module.work(), store=tmp_path / "store").result == 222
    finally:
        del sys.modules["reloaded_lab"]
