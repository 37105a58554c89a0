"""Thousands of finished steps are read in bulk, and nothing that has changed since is missed."""

import json
import os
import shutil
import time

import pytest

from executor.api import Store
from executor.store import bucket, derived
from executor.store.cache import cache_root
from executor.store.derived import MANY, Derived
from executor.store.files import Disk
from executor.store.launches import Launch, Member, record_launch
from executor.store.ledger import Commit
from executor.store.manifests import describe
from executor.store.outputs import intact_commits
from executor.store.records import Outcome
from executor.tracking.publish import refresh_runs
from tests.store_tests.shelf import Shelf

FACTS = {"provenance": {"sources": {}}}


@pytest.fixture
def shelf(tmp_path):
    shelf = Shelf(tmp_path / "outputs")
    shelf.data = shelf.make("data", **FACTS)
    claims = [shelf.make(f"train{n}", shelf.data, **FACTS) for n in range(MANY + 8)]
    members = [Member(claim.name, {}, [shelf.data.hash, claim.hash]) for claim in claims]
    record_launch(shelf.ledger, Launch("sweep", {}, members))
    return shelf


@pytest.fixture
def records_read(monkeypatch):
    keys, read = [], Disk.read

    def noting(disk, key):
        keys.extend([key] if key.startswith("records/") else [])
        return read(disk, key)

    monkeypatch.setattr(Disk, "read", noting)
    return keys


def run_states(shelf):
    refresh_runs(shelf.ledger)
    found = (json.loads(path.read_text()) for path in shelf.files.local("runs").glob("*/run_metadata.json"))
    return {run["name"]: run["state"] for run in found}


def test_status_reads_a_finished_step_once_and_still_sees_it_replaced(shelf, records_read):
    store = Store(shelf.files.root)
    first = store.steps()
    records_read.clear()
    assert store.steps() == first and not records_read
    shelf.remake("train0", shelf.data, outcome=Outcome.FAILED)
    shelf.force("train1")
    states = {step["name"]: step["state"] for step in store.steps()}
    assert [states[f"train{n}"] for n in range(3)] == ["failed", "stale", "done"]
    shelf.remake("data")
    assert [step["name"] for step in store.steps() if step["state"] == "done"] == ["data"]


@pytest.mark.parametrize("kind", ["claim", "end"])
def test_the_cache_does_not_stand_in_for_a_record_that_was_deleted(shelf, kind):
    store = Store(shelf.files.root)
    before = store.steps()
    (record,) = shelf.files.local("records").glob(f"*/{before[-1]['hash']}.1.{kind}")
    record.unlink()
    assert [hash for hash, head in shelf.ledger.heads().items() if head.lacks_records] == [before[-1]["hash"]]
    assert before[-1] not in store.steps()


def test_runs_that_are_up_to_date_cost_no_record_and_the_others_are_written_again(shelf, records_read):
    assert set(run_states(shelf).values()) == {"finished"}
    records_read.clear()
    assert len(run_states(shelf)) == len(Store(shelf.files.root).steps()) - 1 and not records_read
    shelf.force("train1")
    running = shelf.start("train1", shelf.data, **FACTS)
    assert run_states(shelf)["train1"] == "running"
    shelf.end(running)
    assert set(run_states(shelf).values()) == {"finished"}
    shelf.force("data")
    assert set(run_states(shelf).values()) == {"stale"}


def test_derived_values_survive_merging_and_damage_but_not_an_edit_to_their_code(tmp_path):
    (code := tmp_path / "code.py").touch()
    os.utime(code, (1, 1))
    shutil.rmtree(cache_root() / "derived", ignore_errors=True)
    for number in range(70):
        Derived("kind", "store", [tmp_path]).update({"latest": number, str(number): [number]})
    files = sorted((cache_root() / "derived").glob("*/*"))
    assert len(files) <= 32 and len(Derived("kind", "store", [tmp_path]).read()) == 71
    whole = files[-1].read_bytes()
    for damaged in (whole[:-3], whole.replace(bytes([69]), bytes([96])), b"N"):
        files[-1].write_bytes(damaged)
        assert Derived("kind", "store", [tmp_path]).read()["latest"] == 68
    assert Derived("kind", "another store", [tmp_path]).read() == {}
    code.write_text("edited = True")
    os.utime(code, (1, 1))
    assert Derived("kind", "store", [tmp_path]).read() == {}


def test_derived_values_go_with_age_beyond_a_total_size_and_with_gc(shelf, monkeypatch):
    def stores_known():
        return [store for store in ("a", "b", "c", shelf.files.root) if Derived("kind", store).read()]

    def add(store, days_ago):
        before = set(cache_root().glob("derived/*"))
        Derived("kind", store).update({"value": bytes(1000)})
        (folder,) = set(cache_root().glob("derived/*")) - before
        os.utime(folder, (time.time() - days_ago * 86400,) * 2)

    shutil.rmtree(cache_root() / "derived", ignore_errors=True)
    monkeypatch.setattr(derived, "_MAX_TOTAL_BYTES", 2500)
    add("a", days_ago=31)
    add("b", days_ago=2)
    assert stores_known() == ["b"]
    add("c", days_ago=1)
    add(shelf.files.root, days_ago=0)
    assert stores_known() == ["c", shelf.files.root]
    shelf.gc()
    assert stores_known() == ["c"]


@pytest.mark.parametrize("service", ["bucket", "gcs_bucket"])
def test_many_outputs_in_a_bucket_are_checked_in_one_listing(service, request, monkeypatch):
    for module in ("endings", "outputs"):
        monkeypatch.setattr(f"executor.store.{module}.MANY", 4)
    monkeypatch.setattr(bucket, "_MIN_FOLDERS_A_PAGE", 2)
    shelf = Shelf(request.getfixturevalue(service))
    claims = [shelf.start(f"train{n}") for n in range(5)]
    for claim in claims:
        digests = {"weights": shelf.files.sha256(f"{claim.folder}/weights")}
        manifest = describe(shelf.files, claim.folder, {"weights": 5}, digests)
        shelf.ledger.end(claim.ending(Outcome.DONE, **vars(manifest)))
    commits = {claim.hash: Commit(1, claim.id) for claim in claims}
    assert intact_commits(shelf.ledger, commits) == commits.keys()
    with monkeypatch.context() as patch:
        for request_of_one_output in ("read", "versions", "sha256"):
            patch.setattr(shelf.files, request_of_one_output, None)
        assert intact_commits(shelf.ledger, commits) == commits.keys()
    shelf.files.write(f"{claims[0].folder}/weights", b"54321")
    shelf.files.unlink(f"{claims[4].folder}/weights")
    assert intact_commits(shelf.ledger, commits) == {claim.hash for claim in claims[1:4]}


def test_a_folder_that_spans_two_pages_of_a_listing_is_listed_whole(monkeypatch):
    keys = [f"b/step{folder:02}/1/{name}" for folder in range(40) for name in "xyz"]

    def page(prefix, start):
        rest = [key for key in keys if key > start]
        return {key: {"size": 1} for key in rest[:32]}, not rest[32:]

    files = object.__new__(bucket.Bucket)
    vars(files).update(_prefix="b", _is_flat=True, _page=page)
    found = files.neighbouring_versions({f"step{folder:02}/1": "xyz" for folder in range(40)})
    assert len(found) == 40 and all(list(names) == list("xyz") for names in found.values())
