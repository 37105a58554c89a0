import gzip
import json
import math
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from analysis import AnalysisError, read_archive

# NaN, infinity and a value that is missing.
EXPECTED = "{'acc': [(0.0, 0.25), (20.0, inf)], 'loss': [(0.0, 1.5), (10.0, nan), (20.0, 0.5)]}"
CSV = "_step,loss,acc\n0,1.5,0.25\n10,NaN,\n20,0.5,inf\n"
ROWS = [
    {"_step": 0, "loss": 1.5, "acc": 0.25},
    {"_step": 10, "loss": math.nan, "acc": None},
    {"_step": 20, "loss": 0.5, "acc": math.inf},
]


def curves(run):
    found = sorted(run.curves().items())
    return {
        name: list(zip(c.steps, c.values, strict=True)) for name, c in found if not name.startswith("system/")
    }


@pytest.fixture
def imported(cli):
    def imported(files):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        assert cli("import", *files, "--out", "archive").status == 0
        return {run.name: run for run in read_archive("archive")}

    return imported


def parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


FORMS = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n") + ",,\r\n\r\n",
    "semicolons.csv": CSV.replace(",", ";").replace(".", ","),
    "spaced.csv": CSV.replace(",", ", ").replace("_step", "Step").replace("NaN, ", "nan, N/A"),
    "indexed.csv": ",_step,loss,acc\n0,0,1.5,0.25\n1,10.0,NaN,\n2,20,0.5,Infinity\n",
    "long.csv": "step,metric,value\n0,loss,1.5\n0,acc,0.25\n10,loss,NaN\n10,acc,\n20,loss,0.5\n20,acc,inf\n",
    "titled.csv": "My results,,\nExported,2026\n\n" + CSV,
    "titled_semicolons.csv": "Results, March\n" + CSV.replace(",", ";").replace(".", ","),
    "excel.csv": "sep=|\r\n" + CSV.replace(",", "|"),
    "tabs.tsv": CSV.replace(",", "\t"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
    "strings.jsonl": "\n".join(map(json.dumps, ROWS))
    .replace("NaN", '"NaN"')
    .replace("Infinity", '"Infinity"'),
    "as_text.jsonl": "\n".join(json.dumps({key: str(v) for key, v in row.items()}) for row in ROWS),
    "list.json": json.dumps(ROWS),
    "columns.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_history_reads_the_same_in_every_form(imported, name):
    (run,) = imported({name: FORMS[name]}).values()
    assert str(curves(run)) == EXPECTED


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", 'step,tokens\n0,"1,234"\n', "line 2: '1,234' in the column 'tokens'"),
        ("a.csv", "step,acc\n0,45%\n", "line 2: '45%'"),
        ("a.csv", "step,loss\n0,1\n1,2\n2,#DIV/0!\n", "line 4: '#DIV/0!'"),
        ("a.csv", "step,,acc\n0,1,2\n", "line 2: a value has no heading"),
        ("a.csv", "Name,lr,acc\na,1,0.5\nTotal,1,0.5\n", "line 3: 'Total' looks like a summary"),
        ("a.csv", "Name,lr,acc\n,1,0.5\n", "line 2: this run has no name"),
        ("a.csv", "0,1.5\n1,1.2\n", "must name the columns"),
        ("a.csv", "step,loss,loss\n0,1,2\n", "two columns called 'loss'"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "", "no logged values"),
        ("a.jsonl", '{"loss": 1}\n{"loss": \n', "line 2"),
        ("a.json", '{"lr": 1}', "neither a trainer_state"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.xlsx", "", "can be imported"),
    ],
)
def test_a_doubtful_file_is_refused_and_nothing_is_written(imported, name, content, message):
    with pytest.raises(AnalysisError, match=message):
        imported({"good.csv": CSV, name: content})
    assert not Path("archive").exists()


def test_files_of_one_name_in_two_folders_are_two_runs(imported):
    assert set(imported({"first/history.csv": CSV, "second/history.csv": CSV})) == {"first", "second"}


def test_a_table_of_several_runs_is_split_by_its_run_column(imported):
    runs = imported({"all.csv": "run_id,_step,loss\n007,0,1\n7,0,2\n007,1,3\n"})
    assert {name: curves(run)["loss"] for name, run in runs.items()} == {
        "007": [(0, 1), (1, 3)],
        "7": [(0, 2)],
    }


def test_importing_again_updates_a_run_but_never_shortens_it(imported):
    imported({"a.csv": CSV})
    (run,) = imported({"a.csv": CSV + "30,0.25,1\n"}).values()
    assert run.final["loss"] == 0.25
    with pytest.raises(AnalysisError, match="4 rows"):
        imported({"a.csv": CSV})


def chart(axis, columns, *rows):
    headings = [axis, *(f"{name}{bound}" for name in columns for bound in ("", "__MIN", "__MAX"))]
    return "\n".join(",".join(f'"{cell}"' for cell in row) for row in [headings, *rows])


def test_charts_of_different_metrics_join_into_the_same_runs(imported):
    rows = [0, 1, 1, 1, 2, 2, 2], [5, 3, 3, 3, "", "", ""]
    lines = chart("Step", ["a - b - loss", "../c - loss"], *rows).splitlines()
    imported({"loss.csv": "\n".join(f"{line},a note of mine" for line in lines)})
    runs = imported({"acc.csv": chart("Step", ["a - b - acc"], [5, *["NaN"] * 3])})
    assert str(curves(runs["a - b"])) == "{'acc': [(5.0, nan)], 'loss': [(0.0, 1.0), (5.0, 3.0)]}"
    assert curves(runs["../c"]) == {"loss": [(0, 2)]}


def test_runs_that_share_a_name_in_a_chart_stay_apart(imported):
    runs = imported({"c.csv": chart("Step", ["a - loss", "a - loss"], [0, 1, 1, 1, 2, 2, 2])})
    assert {name: run.final["loss"] for name, run in runs.items()} == {"a": 1, "a (2)": 2}


def test_a_grouped_chart_keeps_its_range_and_its_own_x_axis(imported):
    text = chart(
        "train/global_step", ["Group: lora - _step", "Group: lora - loss"], [50, 3, 3, 4, 0.5, 0.25, 1]
    )
    run = imported({"c.csv": text})["lora"]
    assert curves(run) == {"loss": [(50, 0.5)], "loss__MIN": [(50, 0.25)], "loss__MAX": [(50, 1)]}


def test_a_trainer_state_knows_whether_it_finished(imported):
    def state(step):
        log = [{"step": 10, "loss": 0.7, "rewards/accuracies": 0.5}, {"step": step, "eval_loss": math.nan}]
        return json.dumps({"global_step": step, "max_steps": 30, "log_history": log})

    runs = imported(
        {"done/trainer_state.json": state(30), "half/checkpoint-20/trainer_state.json": state(20)}
    )
    assert {name: run.state for name, run in runs.items()} == {"done": "finished", "half": "stopped"}
    found = curves(runs["done"])
    assert str(found.pop("eval/loss")) == "[(30.0, nan)]"
    assert found == {"train/loss": [(10, 0.7)], "train/rewards/accuracies": [(10, 0.5)]}


LOGGING = """
import wandb
config = {"lr": 1e-5, "opt": {"b1": 0.9}, "hf_token": "a-secret-value"}
with wandb.init(mode="offline", id="abc", name="my run", tags=["t"], group="g", config=config) as run:
    for step in range(400):
        loss = float("nan") if step == 1 else 1 / (step + 3)
        run.log({"loss": loss, "eval": {"acc": step}, "pad": "x" * 200})
    run.config.update({"opt": {"b1": 0.8}}, allow_val_change=True)
    run.summary["best"] = 7
"""


@pytest.fixture(scope="module")
def wandb_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offline")
    homes = {f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    env = os.environ | homes | {"WANDB_USER_EMAIL": "author@lab.example"}
    subprocess.run([sys.executable, "-c", LOGGING], env=env, cwd=folder, check=True, capture_output=True)
    return next(folder.rglob("*.wandb")).read_bytes()


def test_a_wandb_file_gives_the_whole_run_without_secrets(imported, wandb_file):
    run = imported({"run-abc.wandb": wandb_file})["my run"]
    assert (run.id, run.state, run.get("tags"), run.get("group")) == ("abc", "finished", ["t"], "g")
    assert run.config == {"lr": 1e-5, "opt.b1": 0.8, "hf_token": "[removed]"}
    assert (run.final["best"], run.final["eval.acc"]) == (7, 399)
    loss = [value for _, value in curves(run)["loss"]]
    assert math.isnan(loss[1])
    assert loss[2:] == pytest.approx([1 / (step + 3) for step in range(2, 400)], rel=1e-15, abs=0)
    saved = b"".join(path.read_bytes() for path in Path("archive").rglob("*.json"))
    assert b"a-secret-value" not in saved
    assert b"lab.example" not in saved


def test_a_wandb_file_that_is_cut_off_gives_what_it_has(imported, wandb_file):
    run = imported({"run-abc.wandb": wandb_file[: len(wandb_file) // 2]})["my run"]
    steps = [step for step, _ in curves(run)["eval.acc"]]
    assert run.state == "crashed"
    assert 150 < len(steps) < 250
    assert steps == list(range(len(steps)))


def old_wandb_file(steps, started, exit_code=None):
    """As clients up to 0.16 wrote it: names in `key`, and a nested value as one piece of JSON."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = [Record(run={"run_id": "old", "display_name": "old", "start_time": {"seconds": started}})]
    for step in steps:
        row = {"_step": step, "train/loss": step / 2, "eval": {"acc": 1}}
        records.append(
            Record(history={"item": [{"key": k, "value_json": json.dumps(v)} for k, v in row.items()]})
        )
    if exit_code is not None:
        records.append(Record(exit={"exit_code": exit_code}))
    framed = (
        struct.pack("<IHB", zlib.crc32(b"\x01" + data), len(data), 1) + data
        for data in (record.SerializeToString() for record in records)
    )
    return b":W&B\xe1\xbe\x00" + b"".join(framed)


def test_old_files_of_a_resumed_run_join_into_one_run(imported):
    run = imported({"a.wandb": old_wandb_file([2, 3], 200, 0), "b.wandb": old_wandb_file([0, 1, 2], 100)})[
        "old"
    ]
    assert run.state == "finished"
    assert curves(run)["train/loss"] == [(0, 0), (1, 0.5), (2, 1), (3, 1.5)]
    assert run.final["eval.acc"] == 1


def test_a_file_that_is_no_wandb_log_is_refused(imported):
    with pytest.raises(AnalysisError, match="not a W&B run's log"):
        imported({"a.wandb": "hello"})


def test_public_exports_import_whole(cli, public_data):
    cli("import", *sorted((public_data / "wandb").iterdir()), "--out", "archive")
    lengths = {run.name: len(list(run.rows())) for run in read_archive("archive")}
    assert len(lengths) == 10
    assert (lengths["api_history"], lengths["gpt2"], lengths["wandb"]) == (256, 386, 999)
