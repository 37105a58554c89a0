"""An upgrade reruns nothing and is pointed out. An edit to `posttrain` in a clone reruns what it affects."""

import io
import shutil
import subprocess
import zipfile

import pytest

from executor.identity.snapshot import OWN_PACKAGES

HASHES = """
    import json
    from executor.identity.graph import Graph
    from posttrain.probe import scores, tokenizes, loss
    @step
    def own(ctx): return loss(1)
    @step(version="1")
    def takes(ctx, function): ...
    steps = scores(), tokenizes(), own(), takes(loss)
    if len(sys.argv) == 1:
        print(json.dumps(dict(zip([each.name for each in steps], Graph().add(steps)))))
    else:
        main(steps)
"""
PROBE = """
from executor import step
def loss(x):
    from posttrain.probe_math import scale
    return scale(x)
@step(version="1")
def scores(ctx): return loss(1)
@step(version="1")
def tokenizes(ctx): return 0
"""


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *map(str, words)], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def clone(project):
    """A clone of a repository beside it, which holds Stepwell with two more built-in steps."""
    origin, clone = project.folder.parent / "origin", project.folder.parent / "clone"
    for package in OWN_PACKAGES:
        shutil.copytree(package, origin / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    (origin / "posttrain/probe.py").write_text(PROBE)
    (origin / "posttrain/probe_math.py").write_text("def scale(x): return x * 2\n")
    for words in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Release"], ["clone", ".", clone]):
        git(origin, *words)
    project.env = {"PYTHONPATH": str(clone), "STEPWELL_IGNORE_EDITS": ""}
    project.script(HASHES)
    return clone


def test_an_edit_to_posttrain_reruns_what_it_affects_and_an_upgrade_nothing(project, clone):
    def hashes(**env):
        return project.finish(project.start("experiment.py", **env)).json

    released = project.run().column("hash")
    project.edit("../clone/posttrain/probe_math.py", "x * 2", "x * 2  # Doubled.")
    assert hashes() == released

    project.edit("../clone/posttrain/probe_math.py", "x * 2", "x * 30")
    rerun = project.run()
    edited = rerun.column("hash")
    assert [name for name in edited if edited[name] == released[name]] == ["tokenizes"]
    assert rerun.steps["scores"]["result"] == 30
    assert {rerun.steps[name]["why"] for name in ("scores", "own")} == {"posttrain's scale was edited"}

    git(clone, "commit", "-am", "Change the loss")
    project.edit("../origin/posttrain/probe.py", "return 0", "return 1 - 1")
    git(clone.parent / "origin", "commit", "-am", "Refactor")
    git(clone, "pull", "--rebase")
    assert hashes() == edited

    project.edit("../origin/posttrain/probe.py", "return 1 - 1", "return 2 - 2")
    git(clone.parent / "origin", "commit", "-am", "Refactor again")
    git(clone, "pull", "--no-rebase", "--no-edit", clone.parent / "origin", "main")
    assert hashes() == edited

    pack = """
        from executor.backends.remote.package import make_package
        from executor.identity.graph import Graph
        from executor.worker.bundle import make_bundle
        Path("package.zip").write_bytes(make_package(Path.cwd(), make_bundle(Graph()), []).data)
    """
    project.finish(project.start(project.script(pack, "pack.py")))
    zipfile.ZipFile(io.BytesIO((project.folder / "package.zip").read_bytes())).extractall(
        clone.parent / "far"
    )
    assert hashes(PYTHONPATH=str(clone.parent / "far")) == edited

    git(clone, "checkout", "origin/main")
    assert hashes() == released


def test_the_plan_and_the_ranking_name_libraries_of_another_version(project):
    site = project.folder.parent / "site-packages"
    project.env = {"PYTHONPATH": str(site)}
    for name, distribution in (("used", "its_wheel"), ("unused", "unused")):
        project.write(site / f"{name}/__init__.py", "def f(): return 1.0")
        project.write(site / f"{distribution}-1.0.dist-info/RECORD", f"{name}/__init__.py,,\n")
    project.script("""
        import unused, used
        @step
        def train(ctx, lr: float): return {"loss": lr * used.f()}
        main(train(float(os.environ["LR"])))
    """)
    project.run(LR="1")
    (site / "unused-1.0.dist-info").rename(site / "unused-2.0.dist-info")
    assert "version" not in project.run("--dry-run", LR="1").err

    (site / "its_wheel-1.0.dist-info").rename(site / "its_wheel-2.0.dist-info")
    cached = project.run("--dry-run", LR="1")
    assert cached.steps["train"]["state"] == "cached"
    assert "train: its-wheel 1.0 (now 2.0)\n" in cached.err
    project.run(LR="2")
    ranked = project.stepwell("rank", "outputs", "--by", "train.lr", "--minimize", "loss").out
    assert "Different library versions" in ranked and "unused" not in ranked
