"""Each attempt starts clean, in the state that the script's top level made."""

import random
import sys

import numpy as np
import pytest

linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each attempt starts a new interpreter")


def results(project, *flags, **env):
    return list(project.run("--workers", "1", *flags, **env).column("result").values())


def hashes(project, *flags, **env):
    return project.run("--dry-run", *flags, **env).column("hash")


def changed(project, file, old, new):
    """The steps whose hashes an edit changes."""
    before = hashes(project)
    project.edit(file, old, new)
    return {name for name, hash in hashes(project).items() if hash != before[name]}


@linux
def test_attempts_share_their_imports_and_nothing_that_they_change(project):
    project.write(
        "lib.py",
        "import functools\nopen('notes.txt', 'a').write('imported\\n')\n"
        "@functools.cache\ndef load(): return []",
    )
    project.script("""
        import atexit, decimal, lib
        @step
        def work(ctx, n: int):
            import numpy as np
            lib.load().append(n)
            was, decimal.getcontext().prec = decimal.getcontext().prec, n
            atexit.register(note, "exit")
            return [lib.load(), was, np.random.rand(), id(np)]
        main([work(n).options(name=str(n)) for n in (1, 2, 3)])
    """)
    loaded, precisions, draws, numpys = zip(*results(project), strict=True)
    assert loaded == ([1], [2], [3]) and precisions == (28,) * 3
    assert len(set(draws)) == 3 and len(set(numpys)) == 1
    assert project.executed() == ["imported"] * 2 + ["exit"] * 3  # By the script, and by one worker.


@pytest.mark.parametrize(
    "state",
    [
        "F = open(__file__)\ndef first(): return F.readline()[:1]",
        "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\n"
        "POOL.submit(int).result()\ndef first(): return POOL.submit(str, 'F').result(timeout=20)",
    ],
    ids=["file", "thread"],
)
def test_a_worker_that_cannot_be_forked_is_used_once(project, state):
    project.write("lib.py", state)
    project.write(
        "steps.py", "import executor, lib\n@executor.step(version='1')\ndef work(ctx, n): return lib.first()"
    )
    project.script("from steps import work\nmain([work(n).options(name=str(n)) for n in (1, 2)])")
    assert results(project) == ["F", "F"]


def test_warm_calls_share_a_process_with_their_own_function_or_group_only(project):
    project.script("""
        import functools, random
        random.seed(0)
        @functools.cache
        def load(): return []
        @step(warm=True)
        def own(ctx, n: int, after=None):
            load().append(n)
            return [load(), random.random(), os.getpid()]
        @step(warm="pair")
        def left(ctx, after): return os.getpid()
        @step(warm="pair")
        def right(ctx, after): return os.getpid()
        main(own(2, right(left(own(1).options(name="first")))))
    """)
    first, left, right, second = results(project)
    assert first[0] == [1] and second[0] == [1, 2]
    assert first[1:] == second[1:] and left == right != first[2]


def test_a_process_that_a_step_leaves_running_does_not_outlive_it(project):
    project.script("""
        import psutil, subprocess
        @step
        def start(ctx): return subprocess.Popen(["sleep", "60"]).pid
        @step
        def look(ctx, started):
            try: psutil.Process(started.result).wait(0.5)
            except psutil.NoSuchProcess: pass
            except psutil.TimeoutExpired: return psutil.Process(started.result).status() == "zombie"
            return True
        main(look(start()))
    """)
    assert results(project)[-1] is True


def test_what_the_top_level_configures_is_repeated_and_what_it_prints_or_writes_is_not(project):
    project.write("base.py", "class Reward: pass")
    project.write("plugins.py", "from base import Reward\nclass Length(Reward): weight = 5")
    project.write("patches.py", "import statistics\nstatistics.mean = statistics.median")
    project.write("unused.py", "open('notes.txt', 'a').write('unused\\n')")
    project.write(
        "utils.py",
        """
        def seed_all(seed):
            import numpy
            open("notes.txt", "a").write("seeding\\n")
            numpy.random.seed(seed + 1)
        """,
    )
    project.script("""
        import decimal, random, re, statistics, numpy as np, yaml
        import base, patches, plugins, unused, utils
        class Own(base.Reward): weight = 100
        context = decimal.getcontext()
        context.prec = 3
        def set_up(tag):
            print("setting up")
            os.makedirs("figures")
            pattern = re.compile(r"^\\d+e-\\d+$")
            for first in "123":
                note("loop")
                yaml.SafeLoader.add_implicit_resolver(tag, pattern, [first])
            utils.seed_all(6)
            return "ready"
        STATUS = set_up("tag:yaml.org,2002:float")
        np.save("table.npy", np.zeros(1))
        os.remove("table.npy")
        @step
        def work(ctx):
            weights = [each.weight for each in base.Reward.__subclasses__()]
            numbers = [yaml.safe_load("1e-5"), str(decimal.Decimal(1) / 3), statistics.mean([1, 2, 6])]
            return [weights, *numbers, np.random.rand(), random.random()]
        @step
        def plain(ctx): return 1
        def launch():
            options = {"seed": int(os.environ["SEED"]), "client": sys.stdout}
            random.seed(options["seed"])
            random.random()
            main([work(), plain()])
        launch()
    """)
    project.env["SEED"] = "4"
    generator = random.Random(4)
    draws = [np.random.RandomState(7).rand(), [generator.random(), generator.random()][1]]
    project.edit("experiment.py", 'print("setting up")', 'print("setting up", file=sys.stderr)')
    assert results(project) == [[[5, 100], 1e-5, "0.333", 2, *draws], 1]
    assert project.executed() == ["unused", *["loop"] * 3, "seeding"]
    assert not (project.folder / "table.npy").exists()

    project.edit("experiment.py", 'os.makedirs("figures")', "pass")
    before = hashes(project)
    project.edit("experiment.py", "setting up", "getting ready")
    project.edit("experiment.py", "np.zeros(1)", "np.ones(2)")
    project.edit("experiment.py", "def launch", "def unreached(): np.seterr(all='raise')\ndef launch")
    project.edit("utils.py", "seeding", "seeded")
    assert hashes(project) == before == project.run().column("hash")
    assert hashes(project, SEED="5")["work"] != before["work"]
    for edit in [
        ("plugins.py", "5", "7"),
        ("patches.py", "statistics.median", "max"),
        ("utils.py", "seed + 1", "seed + 2"),
        ("experiment.py", "prec = 3", "prec = 4"),
        ("experiment.py", '"123"', '"12"'),
    ]:
        project.edit(*edit)
        after = hashes(project)
        assert after["work"] != before["work"] and after["plain"] == before["plain"], edit
        before = after


def test_a_variable_that_the_script_sets_counts_for_steps_that_use_a_library(project):
    project.script("""
        os.environ["SOME_FLAGS"] = os.environ.get("SOME_FLAGS", "") + "--fast"
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        os.environ["WANDB_PROJECT"] = "first"
        @step
        def library(ctx): import yaml; return yaml.safe_load("1")
        @step
        def plain(ctx): return 1
        @step
        def reader(ctx): return os.environ["SOME_FLAGS"]
        main([library(), plain(), reader()])
    """)
    assert results(project) == [1, 1, "--fast"]
    assert changed(project, "experiment.py", "--fast", "--slow") == {"library", "reader"}
    project.edit("experiment.py", '"first"', '"second"')
    assert changed(project, "experiment.py", '"0"', '"1"') == set()


def test_a_librarys_own_write_is_not_repeated(project):
    project.write(
        "../site-packages/vendor.py", "def tally():\n    open('notes.txt', 'a').write('tally\\n')\nN = 1"
    )
    project.script("import vendor\nvendor.tally()\n@step\ndef work(ctx): return vendor.N\nmain(work())")
    assert results(project, PYTHONPATH=str(project.folder.parent / "site-packages")) == [1]
    assert project.executed() == ["tally"]
    assert "is not repeated in this worker" in project.stepwell("logs", "work").out


def test_jaxs_options_count_for_the_built_in_steps_and_a_seed_does_not(project):
    project.write("rows.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    project.script("""
        import random
        from posttrain.steps.tokenize import cache_stats
        random.seed(0)
        os.environ["JAX_ENABLE_X64"] = "0"
        main(cache_stats(Source("rows.jsonl")))
    """)
    assert changed(project, "experiment.py", "seed(0)", "seed(1)") == set()
    assert changed(project, "experiment.py", '"0"', '"1"') == {"cache_stats"}


def test_a_steps_own_seeding_and_a_registered_functions_reads_are_not_the_top_levels(project):
    project.write("base.py", "KNOWN = []\nclass Hooks:\n    add = staticmethod(KNOWN.append)")
    project.script("""
        import random, yaml, base
        @base.Hooks.add
        def mode(): return os.environ["MODE"]
        @step
        def seeds(ctx): random.seed(1)
        @step
        def other(ctx): return [yaml.safe_load("1"), base.Hooks and base.KNOWN[0]()]
        first = seeds()
        main([first, other()])
    """)
    assert [results(project, "--yes", MODE=mode)[1] for mode in "ab"] == [[1, "a"], [1, "b"]]
    assert changed(project, "experiment.py", "seed(1)", "seed(2)") == {"seeds"}
