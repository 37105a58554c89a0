"""What `gc --keep` finds that an experiment needs."""

import pytest

from tests.store_tests.shelf import Shelf

EXPERIMENT = """
@dataclass
class Config:
    x: float = 0

@step
def trial(ctx, config: Config):
    (ctx.out / "weights").write_text("12345")
    if config.x > 0.7:
        raise ValueError("diverged")
    return {"loss": config.x}

def build(config: Config):
    return trial(config)
"""
SWEEP = "experiment: experiment.py:build\nselect: {minimize: loss}\n"


@pytest.fixture
def unreached(project, stepwell, monkeypatch):
    def run(*experiments):
        garbage = stepwell("gc", "--json", "--keep", *experiments).json["garbage"]
        return {each["step"] for each in garbage if each["kind"] == "not reached"}

    project.script(EXPERIMENT)
    monkeypatch.chdir(project.folder)
    return run


def test_a_search_reaches_the_trials_after_one_that_failed_and_a_grid_only_its_own(project, unreached):
    search = "search: {method: bayes, trials: 2, batch: 2, ranges: {x: {min: 0, max: 1}}}"
    project.write("search.yaml", SWEEP + search)
    launch = project.stepwell("sweep", "search.yaml", "--trials=4", "--no-canary", "--json", status=1)
    first, failed, *later = launch.json["steps"]
    assert [each["state"] for each in (first, failed, *later)] == ["done", "failed", "done", "done"]
    assert not unreached("search.yaml")

    x = first["result"]["loss"]
    project.write("grid.yaml", SWEEP + f"matrix: {{x: [{x}, {later[0]['result']['loss']}]}}")
    assert unreached(f"grid.yaml --only x={x}") == {each["name"] for each in later}


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [("import missing", 1, "could not make its plan"), ("run(build(Config()))", 2, "Finish it first")],
)
def test_an_experiment_whose_needs_are_unknown_stops_gc(
    project, unreached, stepwell, script, status, message
):
    project.script(EXPERIMENT + script)
    (shelf := Shelf(project.folder / "outputs")).make("train")
    assert message in stepwell("gc", "--yes", "--keep", "experiment.py", status=status).err
    assert shelf.payload() == {"train/1"}


def test_other_projects_and_earlier_versions_go_only_when_they_are_named(project, stepwell, monkeypatch):
    def removed(*include):
        flags = ["--include", *include] if include else []
        garbage = stepwell("gc", "--json", "--yes", *flags, "--keep", "experiment.py").json["garbage"]
        return sorted(each["step"] for each in garbage)

    shelf = Shelf(project.folder / "outputs")
    here = {"directory": str(project.folder), "command": ["python", "old.py"]}
    shelf.make("ours", provenance=here)
    shelf.make("theirs", shelf.make("shared", provenance=here), provenance={"directory": "/elsewhere"})
    shelf.make("next door", provenance=here | {"command": ["python", "other/experiment.py"]})
    shelf.make("same path", provenance=here | {"git": {"commit": "a" * 40}})
    project.script(EXPERIMENT + "main(build)")
    project.run()
    project.edit("experiment.py", "    if config.x", "    print('harmless')\n    if config.x")
    monkeypatch.chdir(project.folder)
    assert removed() == ["ours"]
    assert removed("other-projects") == ["next door", "same path", "shared", "theirs"]
    assert removed("earlier-versions") == ["trial"]


def test_a_failed_steps_own_files_go_and_a_users_stay(project, stepwell):
    project.script("""
        @step
        def train(ctx):
            (ctx.out / "half").write_text("12345")
            os.system(f"echo mine > {ctx.out}/notes")
            raise ValueError
        main(train())
    """)
    project.run(status=1)
    store = project.folder / "outputs"
    assert "to remove: --include partial" in stepwell("gc", "--yes", "--store", store).out
    assert [path.name for path in store.glob("train-*/1/*")] == ["notes"]
    stepwell("gc", "--yes", "--store", store, "--include", "partial")
    assert not list(store.glob("train-*/1/*"))
