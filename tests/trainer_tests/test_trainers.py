import shutil
import signal
from pathlib import Path

import pytest

from tests.examples import blocks
from tests.posttrain_tests.tiny import build_tiny_model
from tests.project import ROOT
from tests.trainer_tests import programs
from tests.trainer_tests.conftest import (
    SECONDS,
    await_checkpoint,
    checkpoints,
    finish,
    finished_step,
    halve_and_kill,
    history,
    kill_all,
    undisturbed,
    without_timings,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * SECONDS), pytest.mark.usefixtures("trainer_env")]


def experiment(project, script, argv):
    project.write("train.py", script)
    project.script(f"""
        @dataclass
        class Config:
            lr: float = 0.03

        def build(config: Config):
            return command([word.replace("LR", str(config.lr)) for word in {argv.split()!r}])

        if __name__ == "__main__":
            main(build)
    """)


def assert_same(step, expected):
    assert history(step) == history(expected)
    assert without_timings(step["result"]) == without_timings(expected["result"])


def assert_best_was_loaded(step, metric, final):
    curve = [row[metric] for row in history(step) if metric in row and row["_step"]]
    assert step["result"][final] == pytest.approx(min(curve)) != curve[-1]


def files(step, pattern):
    return sorted(str(path.relative_to(step["path"])) for path in Path(step["path"]).glob(pattern))


@pytest.mark.parametrize(
    ("script", "argv", "metric", "rung", "names"),
    [
        pytest.param(
            programs.TRAINER,
            f"python train.py --learning_rate=LR --report_to=none {programs.TRAINER_FLAGS}",
            "train/loss",
            21,
            ("eval/loss", "test/loss", "checkpoint-*"),
            id="trainer",
        ),
        pytest.param(
            programs.LIGHTNING,
            "python train.py LR 1",
            "loss_step",
            20,
            ("val_loss", "test_loss", "lightning_logs/version_0/checkpoints/*"),
            id="lightning",
        ),
    ],
)
def test_a_script_is_halved_and_killed_and_ends_as_if_undisturbed(project, script, argv, metric, rung, names):
    experiment(project, script, argv)
    project.write(
        "sweep.yaml",
        f"""
        experiment: experiment.py:build
        matrix: {{lr: [1e-5, 0.03]}}
        select: {{minimize: {metric}}}
        halving: {{at: [25%], keep: 1/2}}
        """,
    )
    reference = undisturbed(project, "experiment.py")
    sweep, saved = halve_and_kill(project, "sweep.yaml", rung)
    assert [member["state"] for member in sweep["members"]] == ["pruned", "done"]
    assert rung in saved and rung < saved[-1] < 64
    survivor, expected = finished_step(sweep), finished_step(finish(reference))
    assert_same(survivor, expected)
    assert_best_was_loaded(survivor, *names[:2])
    assert files(survivor, names[2]) == files(expected, names[2]) != []
    assert not (project.folder / "lightning_logs").exists()


def test_the_tutorial(project):
    examples = [text for _, text in blocks(ROOT / "docs/your-trainer.md")]
    for name, text in zip(["train.py", "trl_experiment.py", "trl_sweep.yaml"], examples, strict=False):
        project.write(name, text)
    assert examples[3:] == ["stepwell sweep trl_sweep.yaml\n"]
    project.stepwell("init", "starter")
    shutil.copy(project.folder / "starter/pairs.jsonl", project.folder)
    build_tiny_model(project.folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    reference = undisturbed(project, "trl_experiment.py", "lr=1e-4")
    sweep, saved = halve_and_kill(project, "trl_sweep.yaml", rung=10)
    assert [member["state"] for member in sweep["members"]] == ["pruned", "pruned", "done"]
    assert saved.count(10) >= 2 and 10 < saved[-1] < 40
    assert_same(finished_step(sweep), finished_step(finish(reference)))
    assert files(finished_step(sweep), "model.safetensors")
    assert "eval/loss" in (project.folder / "outputs/reports/trl_sweep.html").read_text()


TWO_TRAINERS = (
    f"train.py --learning_rate=LR --report_to=tensorboard --ddp_backend=gloo {programs.TRAINER_FLAGS}"
    " --max_steps=32"
)


@pytest.mark.parametrize(
    ("script", "argv", "reference_argv"),
    [
        pytest.param(
            # After an evaluation, accelerate takes the model as prepared and never wraps it in DDP.
            programs.TRAINER.replace("    trainer.evaluate()\n", ""),
            f"accelerate launch --multi_gpu --num_processes=2 --main_process_port=29612 {TWO_TRAINERS}",
            f"torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29611 {TWO_TRAINERS}",
            id="accelerate and torchrun",
        ),
        pytest.param(programs.LIGHTNING, "python train.py LR 2", "python train.py LR 2", id="lightning"),
    ],
)
def test_two_processes_save_on_a_notice_and_resume(project, script, argv, reference_argv):
    experiment(project, script, reference_argv)
    reference = undisturbed(project, "experiment.py")
    experiment(project, script, argv)
    process = project.start("experiment.py", "--json", STEPWELL_GRACE_SECONDS="300")
    await_checkpoint(project, process, after=0)
    before = checkpoints(project)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=SECONDS)
    assert checkpoints(project)[-1] > before[-1]
    resumed = finished_step(finish(project.start("experiment.py", "--json")))
    assert_same(resumed, finished_step(finish(reference)))
    logged = [(row["_step"], name) for row in history(resumed) for name in row if name.endswith("loss")]
    assert len(logged) == len(set(logged)) > 4  # Not once for each rank, nor again for TensorBoard.


def test_a_trainer_that_reports_by_itself_is_left_alone_and_loads_its_best_model(project):
    flags = programs.TRAINER_FLAGS.replace("{out}", "{checkpoints}")
    experiment(project, programs.SELF_REPORTING, f"python train.py --learning_rate=LR {flags}")
    await_checkpoint(project, process := project.start("experiment.py"), after=24)
    kill_all(process)
    step = finished_step(finish(project.start("experiment.py", "--json")))
    assert set(step["result"]) == {"eval_loss", "test_loss"}
    assert_best_was_loaded(step, "eval_loss", "test_loss")


def test_hydra_writes_in_the_output_and_tensorboard_scalars_are_metrics(project):
    experiment(project, programs.HYDRA, "python train.py +loss=0.5")
    step = finished_step(finish(project.start("experiment.py", "--json")))
    assert history(step) == [
        {"_step": 100, "loss": 0.5},
        {"_step": 200, "accuracy/val": 0.25},
        {"_step": 300, "x": 3},
    ]
    assert files(step, ".hydra/config.yaml") and not list(project.folder.glob("outputs/????-??-??"))
