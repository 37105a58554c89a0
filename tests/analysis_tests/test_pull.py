"""`stepwell pull`, through the real client, against the stand-in server."""

import gzip
import json
import math
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from analysis import AnalysisError, read_archive
from tests.analysis_tests.archives import history, write_run
from tests.wandb_server import API_KEY, EMAIL, WandbServer


@pytest.fixture
def server(tmp_path, monkeypatch):
    with WandbServer() as server:
        for name, value in server.env(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def pull(cli, server):
    def pull(*arguments):
        server.requests.clear()
        result = cli("pull", "lab/project", "--out", "archive", "--json", *arguments)
        return result.status, {run["id"]: run["status"] for run in result.json["runs"]}

    return pull


def saved():
    return {run.id: run for run in read_archive("archive")}


def manifest():
    return json.loads(Path("archive/manifest.json").read_text())


def test_every_row_is_saved_through_paging_and_refusals(server, pull):
    rows = [{"_step": step, "_runtime": step, "train/loss": 1 / (step + 1)} for step in range(2500)]
    rows[700] |= {"eval/loss": math.nan}
    rows[1700] |= {"eval/loss": "Infinity"}
    server.add("long", rows=rows, config={"opt": {"lr": 1e-5}}, tags=["t"], artifacts=["m1", "m2", "m3"])
    server.runs["long"].files = {f"logs/{i}.txt": b"line\n" for i in range(5)}
    server.runs["long"].system = [{"_runtime": 3, "system.gpu.0.memory": 41.5, "=cmd()": 1}]
    server.add("tokens", rows=history([3, 2, 1], steps=[0, 10**9, 2 * 10**9]))
    server.add("empty")
    server.fail("Runs", 429)
    server.fail("HistoryPage", 429, 500)

    assert pull() == (0, {"empty": "new", "long": "new", "tokens": "new"})
    run = saved()["long"]
    assert [row["train/loss"] for row in run.rows()] == [row["train/loss"] for row in rows]
    assert (
        str([(r["_step"], r["eval/loss"]) for r in run.rows() if "eval/loss" in r])
        == "[(700, nan), (1700, inf)]"
    )
    assert (run.config, run.get("tags"), run.final["train/loss"]) == ({"opt.lr": 1e-5}, ["t"], 1 / 2500)
    assert list(run.curves()["system/gpu.0.memory"].values) == [41.5]
    assert len(list(saved()["tokens"].rows())) == 3
    folder = Path("archive/long")
    assert {path.name for path in folder.iterdir()} == {
        *(
            "run_metadata.json",
            "config.json",
            "summary.json",
            "history.jsonl.gz",
            "system_history_sampled.csv",
        ),
        *("files_manifest.json", "downloaded_files.json", "logged_artifacts.json", "files"),
    }
    assert [path.read_text() for path in folder.glob("files/logs/*")] == ["line\n"] * 5
    assert [a["name"] for a in json.loads((folder / "logged_artifacts.json").read_text())] == [
        "m1:v0",
        "m2:v0",
        "m3:v0",
    ]
    assert ",'=cmd()" in (folder / "system_history_sampled.csv").read_text()
    assert not {"UpsertBucket", "FileStream", "Upload", "CreateRunFiles"} & {
        name for name, _ in server.requests
    }


def test_a_second_pull_fetches_only_what_changed(server, pull):
    for name in ("same", "grows", "new-file", "damaged"):
        server.add(name, rows=history([1, 2]), files={"a.txt": b"a", "who.txt": EMAIL.encode()})
    pull()
    server.runs["same"].name = "renamed"
    server.runs["grows"].rows = history([1, 2, 3])
    server.runs["new-file"].files["a.txt"] = b"b"
    Path("archive/damaged/history.jsonl.gz").write_bytes(b"\x1f\x8b")

    assert pull() == (
        0,
        {"same": "unchanged", "grows": "updated", "new-file": "updated", "damaged": "updated"},
    )
    assert {asked["run"] for asked in server.asked("HistoryPage")} == {"grows", "damaged"}
    assert server.asked("Download") == [{"run": "new-file", "name": "a.txt"}]
    assert saved()["same"].name == "renamed"
    assert [len(list(saved()[name].rows())) for name in ("grows", "damaged")] == [3, 2]


def test_a_good_copy_is_never_replaced_by_a_shorter_or_failed_one(server, pull):
    names = ("no-rows", "cut", "shrunk", "refused")
    for name in names:
        server.add(name, rows=history(range(10)))
    pull()
    before = {path: path.read_bytes() for path in Path("archive").glob("*/*")}
    for name in names:
        server.runs[name].rows = history(range(5 if name == "shrunk" else 20))
    server.runs["no-rows"].hidden_steps = set(range(20))
    server.runs["cut"].hidden_steps = {18, 19}
    server.add("cut-at-first", rows=history(range(10)), hidden_steps={9})
    server.add("gap", rows=history(range(10)), hidden_steps={4})
    server.hook = lambda operation, asked: operation == "HistoryPage" and asked["run"] == "refused" and 403

    assert pull() == (1, dict.fromkeys([*names, "cut-at-first"], "failed") | {"gap": "new"})
    assert {path: path.read_bytes() for path in before} == before
    assert "cut-at-first" not in saved()
    entries = {entry["id"]: entry for entry in manifest()["runs"]}
    assert manifest()["failed_runs"] == 5
    assert "last step is 19" in entries["cut"]["error"]
    assert "9 of 10 rows" in entries["gap"]["warning"]


def test_filters_pick_runs_and_leave_the_rest_of_the_archive_alone(server, pull, tmp_path):
    write_run(tmp_path / "archive", "mine", history([1]), folder="exported_by_hand", id="r0")
    (tmp_path / "archive" / "manifest.json").write_text("[]")
    wanted = {
        "name": "lora_a",
        "tags": ["x", "keep"],
        "group": "g",
        "state": "finished",
        "config": {"o": {"lr": 1e-5}},
    }
    others = [
        {},
        {"name": "full"},
        {"tags": []},
        {"group": "h"},
        {"state": "crashed"},
        {"config": {"o": {"lr": 1}}},
    ]
    for index, change in enumerate(others):
        server.add(f"r{index}", rows=history([1, 2]), **wanted | change)
    filters = [
        "--name",
        "lora_*",
        "--tag",
        "keep",
        "--group",
        "g",
        "--state",
        "finished",
        "--where",
        "o.lr=0.00001",
    ]
    assert pull(*filters) == (0, {"r0": "updated"})
    sent = {"tags": {"$in": ["keep"]}, "group": {"$in": ["g"]}, "state": {"$in": ["finished"]}}
    assert json.loads(server.asked("Runs")[0]["filters"]) == sent
    assert sorted(os.listdir("archive")) == ["exported_by_hand", "manifest.json", "stepwell_manifest.json"]
    assert manifest() == []


def test_no_name_leads_outside_the_archive_and_no_secret_into_it(server, pull, tmp_path):
    files = {
        "../../../escaped.txt": b"x",
        str(tmp_path / "absolute.txt"): b"x",
        "gone.txt": None,
        "wandb-metadata.json": json.dumps({"email": EMAIL, "args": ["--key", API_KEY]}).encode(),
        "config.yaml": b"hf_token:\n  value: plain-secret\n",
        "weights.bin": b"\0" + bytes(range(256)),
    }
    server.add(
        "a",
        name="../../up",
        rows=[{"_step": 0, "by": EMAIL}],
        config={"hf_token": "plain-secret"},
        files=files,
    )
    for run_id in ("A", "..", "runs", "manifest.json"):
        server.add(run_id, rows=history([1]))

    assert pull()[0] == 1
    assert set(saved()) == {"a", "A", "..", "runs", "manifest.json"}
    assert [
        path for path in tmp_path.rglob("*") if path.is_file() and tmp_path / "archive" not in path.parents
    ] == []
    assert manifest()["file_errors"] == 3
    assert Path("archive/a/files/weights.bin").read_bytes() == files["weights.bin"]
    assert json.loads(Path("archive/a/files/wandb-metadata.json").read_text())["email"] == "[removed]"
    for path in filter(Path.is_file, Path("archive").rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not [s for s in (EMAIL, API_KEY, "plain-secret", "signed-secret") if s.encode() in content], (
            path
        )


def test_a_pull_that_is_killed_half_way_resumes(server, pull):
    for index in range(4):
        server.add(f"r{index}", rows=history(range(1500)))
    reached, killed = threading.Event(), threading.Event()

    def stall(operation, asked):
        if operation == "HistoryPage" and asked["run"] == "r2" and asked["minStep"] > 0:
            reached.set()
            killed.wait(60)

    server.hook = stall
    command = [sys.executable, "-m", "stepwell", "pull", "lab/project", "--out", "archive", "--workers", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            assert reached.wait(60)
            assert "[1/4] new" in process.stderr.readline()
            with pytest.raises(AnalysisError, match="Another pull"):
                pull()
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            killed.set()
    assert {name: len(list(run.rows())) for name, run in saved().items()} == {"r0": 1500, "r1": 1500}

    assert pull() == (0, {"r0": "unchanged", "r1": "unchanged", "r2": "new", "r3": "new"})
    assert [len(list(run.rows())) for run in saved().values()] == [1500] * 4
    assert sorted(os.listdir("archive")) == ["manifest.json", "r0", "r1", "r2", "r3"]


def test_runs_are_fetched_at_the_same_time(server, pull):
    for index in range(3):
        server.add(f"r{index}", rows=history([1]))
    together = threading.Barrier(3, timeout=20)
    server.hook = lambda operation, asked: operation == "HistoryPage" and together.wait() is None
    assert pull()[0] == 0
    assert not together.broken


@pytest.mark.parametrize(
    "project, message", [("lab/missing", "Could not find"), ("project", "ENTITY/PROJECT")]
)
def test_a_wrong_project_is_named(server, cli, project, message):
    with pytest.raises(AnalysisError, match=message):
        cli("pull", project, "--out", "archive")


def test_a_run_that_the_client_logged_comes_back(server, pull, tmp_path):
    program = (
        "import wandb\nwith wandb.init(project='project', id='live') as r: [r.log({'x': x}) for x in (1, 2)]"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, cwd=tmp_path)
    assert pull() == (0, {"live": "new"})
    assert list(saved()["live"].curves()["x"].values) == [1, 2]
