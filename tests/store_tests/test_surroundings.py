"""A second Unix user, and a locale that has only ASCII."""

import json
import os
import shutil
import subprocess
import sys

import pytest

SCRIPT = """
    @step
    def make(ctx):
        os.close(os.open(ctx.out / "private", os.O_CREAT, 0o600))
    @step
    def use(ctx, made, n):
        return [os.listdir(made.path), os.getuid()]
    os.umask(0o077)
    main(use(make(), os.getuid()))
"""


@pytest.fixture
def as_nobody(project):
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("It takes root and setpriv to become another user.")
    # It may read anything, since this Python may be in root's home, but can write only as itself.
    caps = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    become = ["setpriv", "--reuid=65534", "--regid=65534", "--groups=4242", *caps]
    if subprocess.run([*become, "true"]).returncode:
        pytest.skip("This root cannot change its user.")
    argv = [*become, sys.executable, "experiment.py", "--json"]
    project.script(SCRIPT)
    return lambda *flags: subprocess.run([*argv, *flags], cwd=project.folder, capture_output=True, text=True)


def test_a_second_user_works_in_a_store_that_their_group_can_write_to(project, as_nobody):
    (store := project.folder / "outputs").mkdir()
    os.chown(store, -1, 4242)
    store.chmod(0o770)
    os.makedirs(cache := os.environ["XDG_CACHE_HOME"])
    os.chmod(cache, 0o777)
    project.run()
    assert not [it for it in store.rglob("*") if not it.stat().st_mode & 0o040 or it.stat().st_gid != 4242]
    for flags, state in [([], "cached"), (["--force", "make"], "done")]:
        done = as_nobody(*flags)
        assert done.returncode == 0, done.stderr
        make, use = json.loads(done.stdout)["steps"]
        assert (make["state"], use["result"]) == (state, [["private"], 65534])


def test_a_second_user_is_told_how_to_share_any_other_store(project, as_nobody):
    project.run()
    done = as_nobody()
    assert done.returncode and "chmod -R g+rwX" in done.stderr and "Traceback" not in done.stderr


def test_a_store_is_the_same_in_an_ascii_locale(project):
    ascii = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    project.write("data/é.txt", "source")
    project.script("""
        @step
        def make(ctx, data, n):
            for path in data.path.iterdir():
                (ctx.out / path.name).write_bytes(path.read_bytes())
            return "ü"
        @step
        def use(ctx, made, n):
            return [path.read_text() for path in made.path.iterdir()]
        a, b = (int(n) for n in Path("numbers").read_text().split())
        main(use(make(Source("data"), a).options(name="café"), b))
    """)
    for numbers, env, made in [("1 1", {}, "done"), ("1 2", ascii, "cached"), ("2 1", ascii, "done")]:
        project.write("numbers", numbers)
        steps = project.run(**env).steps
        assert (steps["café"]["state"], steps["use"]["result"]) == (made, ["source"])
    assert set(project.run().column("state").values()) == {"cached"}
    assert "caf\\xe9" in project.stepwell("status", **ascii).out
