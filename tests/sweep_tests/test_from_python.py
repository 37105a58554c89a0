"""`run_sweep`, and overrides that are axes."""

import json

import pytest

from executor import UsageError
from stepwell.sweep.driver import SweepDriver
from stepwell.sweep.readers.command_line import read_wandb_with_axes
from stepwell.sweep.readers.experiment import project_imports
from stepwell.sweep.readers.matrix_file import read_matrix
from stepwell.sweep.readers.wandb_file import read_wandb
from stepwell_common.yaml_file import read_yaml

STAGE = """
@dataclass(frozen=True)
class Config:
    lr: float = 1.0
    seed: int = 0
    layers: tuple[int, ...] = (1,)
    model: Artifact | None = None

@step
def train(ctx, lr: float, seed: int, model):
    note("train", lr, bool(model))
    ctx.log({"loss": abs(lr - (model.result + 1 if model else 2))})
    return lr

@step
def export(ctx, run):
    return run.result

def build(config: Config):
    trained = train(config.lr, config.seed, config.model)
    return {"train": trained, "export": export(trained)}
"""
SWEEP = "experiment: stage.py\nselect: {minimize: loss, winner_only: export}\n"


def test_the_second_stage_depends_on_the_winner_alone(project):
    project.script(STAGE, "sweeps/stage.py")
    project.write("sweeps/one.yaml", SWEEP + "matrix: {lr: [1, 2]}")
    project.write(
        "both.py",
        """
        import json, stepwell
        first = stepwell.run_sweep("sweeps/one.yaml")
        second = stepwell.run_sweep("sweeps/one.yaml", lr=range(2, 4), model=first.winner.steps["export"])
        exported = [member.steps["export"].finished for member in second.members]
        print(json.dumps([first.winner.config.lr, second.winner.steps["export"].result, exported]))
        """,
    )
    assert json.loads(project.run(script="both.py").out) == [2, 3, [False, True]]
    assert len(project.executed()) == 4
    assert len(list((project.folder / "outputs/reports").glob("one*.html"))) == 2

    project.edit("sweeps/one.yaml", "[1, 2]", "[1, 2, 9]")
    project.run(script="both.py")
    assert project.executed() == ["train 9.0 False"]


def test_a_members_step_is_debugged(project):
    project.script(STAGE, "stage.py")
    project.write("one.yaml", SWEEP + "matrix: {lr: [1, 2]}")
    flags = "sweep", "one.yaml", "--json", "--debug"
    assert "lr2/export" in project.stepwell(*flags, "export", status=2).err
    done = project.stepwell(*flags, "lr2/export", TMPDIR=str(project.folder))
    assert done.column("result") == {"lr2/export": 2}
    assert project.executed() == ["train 2.0 False"]


@pytest.fixture
def names(project):
    project.script(STAGE, "stage.py")

    def names(text, **overrides):
        with project_imports():
            sweep = read_matrix(read_yaml(project.write("a.yaml", SWEEP + text), UsageError), overrides)
            return " ".join(member.name for member in SweepDriver(sweep).members.all)

    return names


def test_a_list_on_the_command_line_sets_an_axis(names):
    grid = "matrix: {lr: [1, 2], seed: [0, 5]}\nexclude: [{lr: 1, seed: 0}, {lr: 2, seed: 5}]\n"
    assert (
        names(grid + "include: [{lr: 7}]", seed="[0,1]")
        == "lr1_seed1 lr2_seed0 lr2_seed1 lr7_seed0 lr7_seed1"
    )
    assert names("matrix: {lr: [1]}", seed="[0, 1]", layers="[1,2]") == "seed0 seed1"
    assert names("", layers="[[1,2],[3]]") == "layers-1-2 layers-3"
    assert names("zip: {lr: [1, 2], seed: [0, 1]}", seed="[4,5]") == "lr1_seed4 lr2_seed5"
    with pytest.raises(UsageError, match="on the command line: seed is zipped with lr"):
        names("zip: {lr: [1, 2], seed: [0, 1]}", seed="[4]")
    with pytest.raises(UsageError, match="on the command line: seed: expected a whole number"):
        names("", seed="[0,x]")


def test_a_list_sets_an_axis_of_a_wandb_file(project):
    project.write("train.py", "")
    parameters = "{seed: {values: [7, 8]}, widths: {value: [1]}}"
    top = read_yaml(
        project.write("a.yaml", f"program: train.py\nmethod: grid\nparameters: {parameters}"), UsageError
    )
    overrides = {"seed": "[0,1,2]", "widths": "[2,3]"}
    sweep = read_wandb_with_axes(lambda given: read_wandb(top, given, [], True), overrides)
    assert list(map(sweep.experiment.configure, sweep.points)) == [
        {"seed": n, "widths": [2, 3]} for n in range(3)
    ]


def test_the_names_of_an_axis_share_a_notation(names):
    assert names("matrix: {lr: [1e-3, 0.01, 0.25]}") == "lr1e3 lr1e2 lr2p5e1"
    assert names("matrix: {lr: [0.01, 0.25]}") == "lr0p01 lr0p25"


def test_a_searchs_names_keep_their_seed(names):
    search = "matrix: {seed: [3]}\nsearch: {method: random, trials: 2, ranges: {lr: [0.001, 0.1]}}"
    assert sorted(names(search).split()) == ["lr1e1_seed3", "lr1e3_seed3"]
