"""A store and an archive that an earlier version wrote. Every later one has to pass these as they are."""

import json
import shutil
from pathlib import Path

import pytest

from tests.project import ROOT, Project

TRAIN, UNFINISHED = "2de0f837b97b", "487e795f822f"


@pytest.fixture
def old(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "lab")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("STEPWELL_STORE", "store")
    return Project(folder)


def test_finished_steps_stay_cached_and_an_unfinished_one_resumes_even_after_gc(old, stepwell):
    removed = {
        each["path"].removeprefix(f"{old.folder}/store/")
        for each in stepwell("gc", "--yes", "--json").json["garbage"]
    }
    assert {f"train-{TRAIN}/1", f"train-{TRAIN}/2.work/checkpoints/000002-step-4"} <= removed
    finished = old.run()
    assert set(finished.column("state").values()) == {"cached"}
    assert finished.column("result") == {"count": {"words": 8}, "train": {"weight": 7.875}, "score": 0.984375}
    resumed = old.run("lr=0.75")
    assert resumed.column("state") == {"count": "cached", "train": "done", "score": "done"}
    output = Path(resumed.steps["train"]["path"])
    assert resumed.steps["train"]["result"] == {"weight": 8 - 8 / 4**6}
    assert (output / "checkpoints/early/weight").read_text() == "7.5"
    assert "starting after step 4" in stepwell("logs", UNFINISHED).out
    history = Path(f"{output}.work/history.jsonl").read_text().splitlines()
    assert [json.loads(row)["_step"] for row in history] == [1, 2, 3, 4, 5, 6]


def test_the_sweep_reaches_its_old_verdict_without_running_anything(old):
    sweep = old.stepwell("sweep", "sweep.yaml", "--dry-run", "--json")
    assert sweep.json["winner"] == {"lr": 0.5}
    assert sorted(sweep.column("state").values()) == ["cached"] * 3 + ["pruned"] * 2


def test_the_commands_read_the_store(old, stepwell):
    states = {step["hash"][:12]: step["state"] for step in stepwell("status", "--json").json["steps"]}
    assert states.items() >= {TRAIN: "done", UNFINISHED: "failed", "030e4900a33f": "paused"}.items()
    shown = stepwell("show", TRAIN, "--json").json
    assert [attempt["outcome"] for attempt in shown["history"]] == ["done", "failed", "done"]
    assert "counted 8 words" in stepwell("logs", "count").out
    assert stepwell("path", TRAIN).out == f"{old.folder}/store/train-{TRAIN}/3\n"


@pytest.mark.parametrize("source", ["store", "archive"])
def test_runs_are_ranked_and_reported(old, stepwell, source):
    best = stepwell("rank", source, "--by", "lr", "--minimize", "loss", "--json").json["groups"][0]
    assert (best["key"], best["metrics"]["loss"]) == ({"lr": 0.5}, 0.125)
    stepwell("report", source, "--minimize", "loss", "--out", "page.html")
    assert {"store": "lr0p5", "archive": "fast"}[source] in Path("page.html").read_text()


def test_checkpoints_are_listed_with_the_one_that_a_resume_would_use(old, stepwell):
    def listed(step):
        found = stepwell("checkpoints", step, "--json").json["checkpoints"]
        return [(it["step"], it["label"], it["bytes"], it["resume"], it["current"]) for it in found]

    assert listed(UNFINISHED) == [(2, "early", 3, False, True), (4, None, 7, True, True)]
    Path(f"store/train-{UNFINISHED}/1.work/checkpoints/000002-step-4/weight").write_text("7")
    early, damaged = stepwell("checkpoints", UNFINISHED).out.splitlines()[1:]
    assert early.split()[:5] == ["2", "early", "3", "B", "local"] and early.endswith("a resume starts here")
    assert damaged.endswith("damaged: weight has 1 bytes in place of 7")
    stepwell("gc", "--yes")
    assert listed(TRAIN) == [(2, "early", 3, False, False), (2, "early", 3, False, True)]


def test_gc_keeps_what_a_sweep_and_a_script_with_overrides_reach(old, stepwell):
    def unreached(*experiments):
        garbage = stepwell("gc", "--json", "--yes", *include, "--keep", *experiments).json["garbage"]
        return {each["step"] for each in garbage if each["kind"] == "not reached"}

    include = ["--include", "other-projects"]  # The store was made in another folder.
    assert unreached("sweep.yaml", "experiment.py", "lr=0.75") == set()
    include.append("earlier-versions")  # The old score could be carried over to the unfinished one.
    assert unreached("experiment.py", "lr=0.25") == {"train"}
    plan = old.run("--dry-run")
    assert plan.column("state") == {"count": "cached", "train": "planned", "score": "planned"}
    assert "gc" in plan.steps["train"]["why"]


@pytest.mark.parametrize(
    "command",
    [
        *("status", "gc --yes", "report store", "rank store --minimize loss", "compare lr0p5 lr0p25"),
        *(f"{name} count" for name in ("logs", "cancel", "path", "show", "checkpoints")),
    ],
)
def test_a_store_in_a_newer_format_is_refused_and_left_as_it_is(old, stepwell, command):
    Path("store/stepwell-store.json").write_text('{"format": 2}')
    before = {path: path.stat().st_mtime_ns for path in Path("store").rglob("*")}
    assert "is in format 2" in stepwell(*command.split(), status=2).err
    assert {path: path.stat().st_mtime_ns for path in Path("store").rglob("*")} == before
