"""The store's Python API, and the rules by which steps are named."""

import subprocess
import sys

import pytest

from executor import UsageError
from executor.api import Store, StoreError, aliases, match_steps
from executor.store.launches import Launch, Member, record_launch
from executor.store.records import Outcome
from tests.store_tests.shelf import Shelf


@pytest.fixture
def shelf(tmp_path):
    shelf = Shelf(tmp_path / "outputs")
    data = shelf.make("data")
    shelf.make("lr1/train", data, outcome=Outcome.STOPPED, saves=[4])
    first, second = shelf.make("lr1/train", data), shelf.start("lr2/train", data, saves=[2])
    steps = {it.hash: [it.name, "load" if it is data else "fit"] for it in (data, first, second)}
    members = [Member(it.name[:3], {}, [data.hash, it.hash], "sweep") for it in (first, second)]
    record_launch(shelf.ledger, Launch("sweep", steps, members))
    return shelf


@pytest.fixture
def store(shelf):
    return Store(shelf.files.root)


def test_a_store_lists_its_steps_with_their_outputs_logs_and_checkpoints(store):
    states = {step["name"]: step["state"] for step in store.steps()}
    assert states == {"data": "done", "lr1/train": "done", "lr2/train": "running"}
    assert store.path("lr1") == f"{store.url}/lr1_train-{store.find('lr1')[:12]}/2"
    assert [(it.text, it.state) for it in store.logs("lr1")] == [("hello\n", "stopped"), ("hello\n", "done")]
    assert [(it["step"], it["resume"]) for it in store.checkpoints("lr2")["checkpoints"]] == [(2, True)]
    with pytest.raises(StoreError, match="its state is running"):
        store.path("lr2")


def test_a_step_is_found_by_any_of_its_names_unless_that_is_ambiguous(store):
    hash = store.find("data")
    assert {store.find(word) for word in ("load", "lr2/data", "d*a", hash[:4], f"data-{hash[:12]}")} == {hash}
    for word, message in [("train", "matches 2 steps"), ("fit", "matches 2 steps"), ("lod", "mean 'load'")]:
        with pytest.raises(UsageError, match=message):
            store.find(word)


def test_a_name_wins_over_the_start_of_another_steps_hash():
    steps = {"202401ab": aliases("a[1]/train", "fit"), "ffffffff": aliases("202401", "load")}
    assert match_steps("202401", steps) == ["ffffffff"]
    assert match_steps("202401a", steps) == match_steps("a[1]", steps) == ["202401ab"]
    assert match_steps("ffff", steps) == []


def test_cancel_ends_a_step_that_does_not_answer(store, monkeypatch):
    monkeypatch.setenv("STEPWELL_GRACE_SECONDS", "0")
    assert store.cancel("sweep") == {"stopped": ["lr2/train"], "drivers": 0}
    assert store.checkpoints("lr2")["state"] == "stopped"


def test_collect_removes_the_garbage_of_an_inventory(shelf, store):
    assert {item.folder.kind for item in store.collect(store.inventory())} >= {"spent checkpoints"}
    assert shelf.payload() == {"data/1", "lr1_train/2", "lr2_train/1", "lr2_train/1@2"}


def test_a_command_that_reads_a_store_does_not_import_the_driver(store):
    command = [sys.executable, "-X", "importtime", "-m", "stepwell", "status", "--store", store.url]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "executor.api.store" in imported
    assert "executor.driver.session" not in imported
