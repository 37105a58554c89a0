import json
import math
import statistics
from pathlib import Path

import pytest

from executor import UsageError
from stepwell.sweep.driver import SweepDriver
from stepwell.sweep.readers.wandb_file import read_wandb
from stepwell_common.yaml_file import read_yaml
from tests.sweep_tests.conftest import states


@pytest.fixture
def read(project, monkeypatch):
    def read(text, **overrides):
        project.write("sweep.yaml", text)
        return read_wandb(read_yaml(Path("sweep.yaml"), UsageError), overrides, [], dry_run=False)

    monkeypatch.chdir(project.folder)
    project.write("train.py", "")
    return read


def configs(sweep):
    return [member.config for member in SweepDriver(sweep).members.all]


def argv(sweep):
    (node,) = SweepDriver(sweep).members.graph.nodes.values()
    return ["".join(map(str, word)) for word in node.step.arguments["argv"]]


def test_a_program_that_only_knows_wandb_is_swept_with_no_account(lab):
    lab.project.write(
        "train.py",
        """
        import numpy, wandb
        run = wandb.init(project="demo", config={"scale": 100, "fixed": 1})
        config = wandb.config
        for step in range(3):
            loss = numpy.float32(config.optimizer["lr"] * config.scale + config.fixed - step)
            wandb.log({"val": {"loss": loss}, "total": 7, "spread": wandb.Histogram([1, 2])})
        run.summary["best"] = 2 * config.optimizer["lr"]
    """,
    )
    lab.project.write(
        "sweep.yaml",
        """
        program: train.py
        method: grid
        metric: {name: val.loss}
        parameters:
          scale: {value: 1e4}
          optimizer:
            parameters:
              lr: {values: [2e-4, 1e-4]}
    """,
    )
    finished = lab.sweep()
    assert finished.json["winner"] == {"optimizer.lr": 1e-4}
    assert finished.steps["lr2e4/train"]["result"] == {"val.loss": 1, "total": 7, "best": 4e-4}
    assert not (lab.project.folder / "wandb").exists()
    assert set(states(lab.sweep()).values()) == {"cached"}


def test_hyperband_counts_loggings_and_stops_a_program_that_has_no_checkpoints(lab):
    lab.project.write(
        "train.py",
        """
        import time, wandb
        wandb.init()
        size = wandb.config.size
        for iteration in range(1, 21):
            # Only at the second iteration is the largest the best.
            wandb.log({"loss": -size if iteration == 2 else size}, step=100 * iteration)
            print(size, iteration, file=open("notes.txt", "a"))
            time.sleep(30 if size < 3 and iteration == 10 else 0.1)
    """,
    )
    lab.project.write(
        "sweep.yaml",
        """
        program: train.py
        method: grid
        metric: {name: loss, goal: minimize}
        early_terminate: {type: hyperband, min_iter: 2, eta: 4}
        parameters: {size: {min: 1, max: 3}}
    """,
    )
    assert states(lab.sweep()) == {"size1": "pruned", "size2": "pruned", "size3": "done"}
    assert [note for note in lab.project.executed() if note.endswith(" 20")] == ["3 20"]
    lab.sweep()
    assert lab.project.executed() == []


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("${args}", ["--a.b=0.0001", "--no=False", "--yes=True"]),
        ("${args_no_hyphens}", ["a.b=0.0001", "no=False", "yes=True"]),
        ("${args_no_boolean_flags}", ["--a.b=0.0001", "--yes"]),
        ("${args_no_equals}", ["--a.b", "0.0001", "--no", "False", "--yes", "True"]),
        ("${args_override_hydra}", ["++a.b=0.0001", "++no=False", "++yes=True"]),
        ("${args_json}", [json.dumps({"a.b": 1e-4, "no": False, "yes": True})]),
        ("${args_json_file}", ["{config}"]),
        ("--in=${envvar:PLACE}", ["--in=here"]),
    ],
)
def test_macros_expand_as_in_the_agent(read, monkeypatch, macro, words):
    monkeypatch.setenv("PLACE", "here")
    sweep = read(f"""
        method: grid
        command: ["${{env}}", run, "{macro}"]
        parameters: {{yes: {{value: true}}, no: {{value: off}}, a.b: {{value: 1e-4}}}}
    """)
    assert argv(sweep) == ["run", *words]


@pytest.mark.parametrize(
    ("parameter", "median", "holds"),
    [
        ("min: 1, max: 5", 3, lambda x: type(x) is int and 1 <= x <= 5),
        ("min: 1.0, max: 5", 3, lambda x: type(x) is float),
        ("distribution: q_uniform, min: 0, max: 1, q: 0.1", 0.5, lambda x: x == round(x, 1)),
        ("distribution: log_uniform, min: -4, max: -2", math.exp(-3), lambda x: x > math.exp(-4)),
        ("distribution: inv_log_uniform, min: 2, max: 4", math.exp(-3), lambda x: x > math.exp(-4)),
        ("distribution: log_uniform_values, min: 1e-4, max: 1e-2", 1e-3, lambda x: 1e-4 <= x <= 1e-2),
        ("distribution: inv_log_uniform_values, min: 1e-4, max: 1e-2", 1e-3, lambda x: 1e-4 <= x <= 1e-2),
        (
            "distribution: q_log_uniform_values, min: 8, max: 512, q: 8",
            64,
            lambda x: type(x) is int and x % 8 == 0,
        ),
        ("distribution: normal, mu: 7, sigma: 0.1", 7, lambda x: 6 < x < 8),
        ("distribution: q_log_normal, mu: 3", 20, lambda x: type(x) is int),
        ("distribution: beta, a: 50, b: 50", 0.5, lambda x: 0.2 < x < 0.8),
        ("values: [1, 2, 3], probabilities: [0.2, 0, 0.8]", 3, lambda x: x != 2),
    ],
)
def test_distributions_have_their_documented_meaning(read, parameter, median, holds):
    other = "{distribution: uniform, min: 0, max: 1}"
    sweep = read(
        f"program: train.py\nmethod: random\nrun_cap: 200\nparameters: {{x: {{{parameter}}}, y: {other}}}"
    )
    drawn = [config["x"] for config in configs(sweep)]
    assert len(drawn) == 200
    assert statistics.median(drawn) == pytest.approx(median, rel=0.3)
    assert all(map(holds, drawn))


def test_run_cap_cuts_a_grid_and_an_override_fixes_a_parameter(read):
    text = (
        "program: train.py\nmethod: grid\nrun_cap: 2\nparameters: {a: {values: [1, 2]}, b: {min: 1, max: 9}}"
    )
    assert configs(read(text)) == [{"a": 1, "b": 1}, {"a": 1, "b": 2}]
    assert configs(read(text, b="7")) == [{"a": 1, "b": 7}, {"a": 2, "b": 7}]


def test_a_grid_and_hyperband_count_as_wandb_does(read):
    sweep = read("""
        program: train.py
        method: grid
        metric: {name: loss}
        early_terminate: {type: hyperband, min_iter: 1}
        parameters: {a: {distribution: q_uniform, min: 1, max: 10, q: 3}}
    """)
    assert configs(sweep) == [{"a": 1}, {"a": 4}, {"a": 7}]
    assert [sweep.halving.num_kept(runs) for runs in (0, 2, 3, 9)] == [0, 1, 2, 4]


def test_log_uniform_bounds_that_look_like_rates_are_pointed_out(read):
    text = "program: train.py\nmethod: random\nrun_cap: 1\nparameters: {lr: {distribution: log_uniform, %s}}"
    (note,) = read(text % "min: 1e-5, max: 1e-3").notes
    assert "between 1.00001 and 1.001. For 1e-05 to 0.001, use log_uniform_values." in note
    assert read(text % "min: -9, max: -4").notes == []


def test_a_declared_step_metric_is_the_step(project):
    project.write(
        "train.py",
        """
        import wandb
        wandb.init()
        wandb.define_metric("*", step_metric="train/global_step")
        for step in (100, 200):
            wandb.log({"train/loss": 1 / step, "train/global_step": step})
            wandb.log({"eval/loss": 2 / step})
    """,
    )
    project.script("main(command([sys.executable, 'train.py']))")
    project.run()
    (history,) = project.folder.glob("outputs/**/history.jsonl")
    assert [json.loads(row)["_step"] for row in history.read_text().splitlines()] == [100, 100, 200, 200]


def test_brackets_follow_from_max_iter_and_what_is_not_honoured_is_named(read):
    sweep = read("""\
        program: train.py
        method: grid
        metric: {name: loss, target: 0.1}
        early_terminate: {type: hyperband, max_iter: 27, s: 2}
        parameters: {a: {values: [1, 2], q: 2}}
        job: team/project/job:latest
    """)
    assert [rung.iteration for rung in sweep.halving.rungs] == [3, 9]
    assert sorted(note.split()[2:4] for note in sweep.notes) == [["3:", "target"], ["5:", "q"], ["6:", "job"]]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("parameters: {a: [1, 2]}", "needs `values:`"),
        ("parameters: {a: {valeus: [1]}}", "Did you mean 'values'"),
        ("parameters: {a: {min: 0.1, max: 1}}", "a grid cannot draw a"),
        ("parameters: {a: {min: 1, max: 1000000000}}", "limited to 100,000"),
        ("parameters: {a: {distribution: loguniform}}", "Did you mean 'log_uniform'"),
        ("command: python train.py\nparameters: {a: {value: 1}}", "must be a list"),
        ("command: ['${arg}']\nparameters: {a: {value: 1}}", "Did you mean 'args'"),
        ("early_terminate: {type: hyperband}\nparameters: {a: {value: 1}}", "Add `metric"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line(read, line, says):
    with pytest.raises(UsageError, match=f"^sweep.yaml, line 3: .*{says}"):
        configs(read(f"program: train.py\nmethod: grid\n{line}"))


def test_a_missing_program_is_refused(read):
    with pytest.raises(UsageError, match=r"line 1: the program gone\.py"):
        read("program: gone.py\nmethod: grid\nparameters: {a: {value: 1}}")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("accelerate_command", 72),
        ("bayes", 4),
        ("grid_hyperband", 27),
        ("nested_grid", 8),
        ("random_1e-4_run_cap", 8),
    ],
)
def test_real_files_expand_as_they_are(read, public_data, name, count):
    sweep = read_wandb(read_yaml(public_data / f"sweeps/{name}.yaml", UsageError), {}, [], dry_run=True)
    assert len(SweepDriver(sweep).members.graph.nodes) == count
