"""A real disk of 2 MB fills up at each of the writes that a launch makes."""

import pytest

from executor import RunFailed, run
from executor.config.settings import Settings
from executor.driver.session import Session
from executor.errors import StoreError
from executor.identity.graph import Graph
from executor.store.ledger import Ledger
from tests.store_tests.shelf import Shelf
from tests.store_tests.steps import fill, fill_the_last_block, shards, train


def commits(disk):
    return sum(head.is_done for head in Ledger.open(str(disk / "store")).heads().values())


def assert_fails_and_then_works(disk, step, moment):
    with pytest.raises(RunFailed, match=r"The disk .*is full\. Make room"):
        run(step.options(env={"FULL_AT": moment}), store=disk / "store")
    assert commits(disk) == 1
    (disk / "filler").unlink()
    finished = run([shards(), step], store=disk / "store")
    assert finished[0].path.name == "1" and not list(disk.rglob(".draft*"))
    return finished[1].result


@pytest.mark.parametrize(
    ("moment", "resumed_from"),
    [
        *((moment, "first") for moment in ("log", "history", "checkpoint")),
        *((moment, "second") for moment in ("output", "unclosed file", "heartbeat")),
    ],
)
def test_the_step_fails_and_resumes_once_there_is_room(disk, moment, resumed_from, monkeypatch):
    if moment == "heartbeat":
        monkeypatch.setenv("STEPWELL_LEASE_SECONDS", "1")
    assert assert_fails_and_then_works(disk, train(shards(), str(disk)), moment) == resumed_from


def test_a_step_whose_ending_does_not_fit_fails(disk):
    assert (
        len(assert_fails_and_then_works(disk, fill_the_last_block(shards(), str(disk)), "ending")) == 50_000
    )


def test_a_step_whose_claim_does_not_fit_fails(disk):
    graph = Graph()
    targets = graph.add([shards()])
    with Session(graph, Settings(store=str(disk / "store"))) as session:
        session.plan(targets)
        session.register("launch", [])
        fill(disk)
        session.execute(targets)
    assert "is full. Make room" in session.steps[targets[0]].error
    with pytest.raises(StoreError, match=r"is full\. Make room"):
        run(shards(), store=disk / "store")
    (disk / "filler").unlink()
    assert run(shards(), store=disk / "store").path.name == "1"


def test_gc_needs_no_room_to_make_some(disk):
    shelf = Shelf(disk / "store")
    claim = shelf.make("train")
    fill(disk)
    shelf.gc(keep=[])
    assert not shelf.payload() and not shelf.is_served(claim)
