"""Imports of what TensorBoard's, Lightning's and MLflow's own writers make, and of W&B's table of runs."""

import json
import math
import shutil
from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary import Writer
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from analysis import AnalysisError, read_archive
from tests.analysis_tests.test_import import chart, curves


@pytest.fixture
def imported(cli):
    def imported(*arguments):
        assert cli("import", *arguments, "--out", "archive").status == 0
        return {run.name: run for run in read_archive("archive")}

    return imported


def write_scalars(folder, values):
    """As TensorFlow 2 and Keras write them: as tensors."""
    writer = Writer(str(folder))
    for step, value in values.items():
        writer.add_scalar("loss", value, step)
    writer.close()
    return next(Path(folder).iterdir())


def write_events(folder, *events):
    writer = EventFileWriter(folder)
    for event in events:
        writer.add_event(event)
    writer.close()


def scalar(step, value):
    """As PyTorch writes it."""
    return Event(step=step, summary=Summary(value=[Summary.Value(tag="loss", simple_value=value)]))


def test_tensorboard_folders_are_runs_with_their_hyperparameters(imported):
    write_scalars("logs/keras/train", {0: 2, 10: math.nan})
    write_scalars("logs/keras/validation", {10: 1.5})
    write_events(
        "logs/a/seed0", Event(summary=hparams_pb({"lr": 0.1, "width": 8, "opt": "sgd"})), scalar(5, 1)
    )
    write_events("logs/b/seed0", scalar(5, 3))
    write_events("logs/empty")
    runs = imported("logs")
    assert set(runs) == {"keras", "a/seed0", "b/seed0"}
    assert str(curves(runs["keras"])) == (
        "{'train/loss': [(0.0, 2.0), (10.0, nan)], 'validation/loss': [(10.0, 1.5)]}"
    )
    assert (runs["a/seed0"].config, runs["a/seed0"].final) == (
        {"lr": 0.1, "opt": "sgd", "width": 8},
        {"loss": 1},
    )
    assert runs["a/seed0"].known_state == "unknown"


def test_the_folders_that_pytorch_makes_inside_a_run_are_part_of_it(imported, cli):
    write_events("logs/run")
    write_events("logs/run/loss_train", scalar(1, 4), scalar(2, 1))
    write_events("logs/run/loss_val", scalar(2, 3))
    write_events("logs/run/1700000000.25", Event(summary=hparams_pb({"lr": 0.1})), scalar(0, 0.5))
    write_events("logs/loss_study", scalar(1, 7))
    write_events("logs/trials")
    for name in ("1700000001.5", "1700000002.5"):
        write_events(f"logs/trials/{name}", scalar(0, 2))
    runs = imported("logs")
    assert set(runs) == {"run", "loss_study", "1700000001.5", "1700000002.5"}
    assert curves(runs["run"]) == {"loss/train": [(1, 4), (2, 1)], "loss/val": [(2, 3)]}
    assert (runs["run"].config, runs["run"].final["loss"]) == ({"lr": 0.1}, 0.5)
    assert cli("rank", "archive", "--json").json["rule"] == {"minimize": "loss/val"}


def test_a_resume_drops_the_steps_that_it_redoes(imported):
    write_events("run", scalar(1, 4), scalar(2, 9), scalar(3, 9))
    write_events("run", Event(step=2, session_log=SessionLog(status=SessionLog.START)), scalar(2, 3))
    assert curves(imported("run")["run"]) == {"loss": [(1, 4), (2, 3)]}


def test_a_cut_event_file_gives_what_it_has_and_a_damaged_one_is_refused(imported):
    file = write_scalars("run", {step: step for step in range(10)})
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    assert imported(file)["run"].final == {"loss": 8}
    for content, message in {
        whole[:300] + b"??" + whole[302:]: "damaged at byte",
        b"text" * 9: "not a",
    }.items():
        file.write_bytes(content)
        with pytest.raises(AnalysisError, match=message):
            imported(file)


def test_lightnings_two_loggers_give_the_same_kind_of_run(imported, cli):
    logs = Path(__file__).parents[1] / "fixtures/lightning/lightning_logs"
    runs = imported(logs)
    for name, lr in {"version_0": 0.125, "version_1": 0.0625}.items():
        assert runs[name].config["lr"] == lr
        assert (runs[name].config["betas"], runs[name].config["data.size"]) == ([0.9, 0.99], 2)
        found = curves(runs[name])
        assert set(found) == {"epoch", "train_loss", "val_loss"}
        assert found["val_loss"] == [(1, 1 - 2 * lr), (3, 1 - 4 * lr)]
    assert cli("compare", logs / "version_0", logs / "version_1", "--json").json["config"]["lr"]["a"] == 0.125


def test_a_trainer_that_logs_in_several_ways_is_one_run(imported):
    write_events("out/runs/today", scalar(1, 2))
    Path("out/trainer_log.jsonl").write_text('{"current_steps": 1, "loss": 2}')
    Path("out/trainer_state.json").write_text('{"log_history": [{"step": 1, "loss": 2}]}')
    assert set(imported(".")) == {"out"}


@pytest.mark.parametrize("store", ["mlruns", "mlflow.db"])
def test_mlflow_runs_come_with_their_config_and_state_and_stay_untouched(
    imported, tmp_path, store, monkeypatch
):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    (tmp_path / "first").mkdir()
    client = mlflow.MlflowClient(f"{'file' if store == 'mlruns' else 'sqlite'}:///{tmp_path}/first/{store}")
    experiment = client.create_experiment("dpo", artifact_location=str(tmp_path / "artifacts"))
    config = {
        "lr": 1e-5,
        "width": 64,
        "fused": True,
        "code": "007",
        "betas": [0.9, 0.99],
        "hf_token": "a-secret",
    }
    for name, status in {"good": "FINISHED", "bad": "FAILED", "deleted": "FINISHED"}.items():
        id = client.create_run(experiment, run_name=name).info.run_id
        for key, value in config.items():
            client.log_param(id, key, value)
        for step, value in {20: 0.5, 0: 2, 10: math.nan}.items():
            client.log_metric(id, "eval/loss", value, step=step)
        client.set_terminated(id, status)
    client.delete_run(id)
    shutil.copytree("first", "moved", ignore=shutil.ignore_patterns(".trash", "artifacts"))
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path("moved").rglob("*")}

    before, runs = files(), imported("moved")
    assert files() == before
    assert {name: run.known_state for name, run in runs.items()} == {"good": "finished", "bad": "failed"}
    assert runs["good"].config == config | {"hf_token": "[removed]"}
    assert str(curves(runs["good"])) == "{'eval/loss': [(0.0, 2.0), (10.0, nan), (20.0, 0.5)]}"
    assert runs["good"].final == {"eval/loss": 0.5}


@pytest.mark.parametrize("total, state", [(150, "finished"), (300, "stopped")])
def test_a_trainer_log_has_its_own_steps_and_its_folders_name(imported, total, state):
    rows = [{"current_steps": step, "total_steps": total, "loss": 100 / step} for step in (50, 100)]
    rows.append({"current_steps": 150, "total_steps": total, "eval_loss": 3, "percentage": 50})
    Path("sft").mkdir()
    Path("sft/trainer_log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = imported("sft")["sft"]
    assert (curves(run), run.state) == ({"loss": [(50, 2), (100, 1)], "eval_loss": [(150, 3)]}, state)


def test_steps_that_are_row_numbers_and_what_is_unknown_are_called_so(cli):
    for name in "ab":
        Path(f"{name}.csv").write_text("tick,loss\n50,1\n")
    result = cli("import", "a.csv", "--out", "archive")
    assert "row numbers" in result.err
    assert "unknown" in result.out
    text = cli("compare", "a.csv", "b.csv", "--out", "page.html").out
    assert ">unknown</span>" in Path("page.html").read_text()
    assert "A: a (unknown)" in text
    assert "Whether the configs differ is unknown" in text


TABLE = """\
"Name","State","User","Tags","optimizer","warmup","lr","eval_steps","fp16","best_val_acc","gap","wins"
"a1","finished","someone","x, y","adam","auto","0.000312345678","50","true","0.8","0.12345678","3"
"a2","finished","someone","","adam","auto","0.000312345678","50","true","0.82","0.5","3"
"s1","finished","someone","","sgd","0.1","0.01","50","false","0.7","","3"
"s2","crashed","someone","","sgd","0.1","0.01","50","false","0.99","","3"
"""


def test_a_table_of_runs_gives_configs_and_final_values(imported, cli):
    Path("runs.csv").write_text(TABLE)
    run = imported("runs.csv", "--metric", "wins")["a1"]
    assert run.config == {
        "optimizer": "adam",
        "warmup": "auto",
        "lr": 0.000312345678,
        "eval_steps": 50,
        "fp16": True,
    }
    assert (run.final, run.get("tags")) == ({"best_val_acc": 0.8, "gap": 0.12345678, "wins": 3}, ["x", "y"])
    groups = cli("rank", "archive", "--by", "optimizer", "--json").json["groups"]
    found = {group["key"]["optimizer"]: group["metrics"]["best_val_acc"] for group in groups}
    assert found == pytest.approx({"adam": 0.81, "sgd": 0.7})
    with pytest.raises(AnalysisError, match="Did you mean 'wins'"):
        imported("runs.csv", "--metric", "win")


@pytest.mark.parametrize("order", [["runs.csv", "chart.csv"], ["chart.csv", "runs.csv"]])
@pytest.mark.parametrize("together", [True, False])
def test_a_table_and_a_chart_join_by_name(imported, order, together):
    Path("runs.csv").write_text(TABLE)
    Path("chart.csv").write_text(chart("Step", ["s2 - loss"], [5, 1, 1, 1]))
    for files in [order] if together else [order[:1], order[1:]]:
        run = imported(*files)["s2"]
    assert (run.state, run.config["optimizer"], curves(run)) == ("crashed", "sgd", {"loss": [(5, 1)]})
    assert run.final == {"best_val_acc": 0.99, "loss": 1}


def test_a_number_that_is_only_guessed_to_be_a_setting_does_not_split_the_groups_asked_for(imported, cli):
    Path("runs.csv").write_text("Name,opt,depth,val_acc\na,adam,2,0.8\nb,adam,4,0.82\nc,sgd,2,0.7\n")

    def rank(*flags):
        found = cli("rank", "archive", *flags, "--json").json
        return [round(group["metrics"]["val_acc"], 3) for group in found["groups"]], str(found["notices"])

    imported("runs.csv")
    means, notices = rank("--by", "opt")
    assert means == [0.81, 0.7]
    assert "opt=adam differ in depth" in notices
    assert rank()[0] == rank("--by", "opt,depth")[0] == [0.82, 0.8, 0.7]
    imported("runs.csv", "--setting", "depth")
    assert rank("--by", "opt")[0] == [0.82, 0.8, 0.7]
