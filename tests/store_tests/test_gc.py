"""What gc removes, and what it must leave."""

import itertools
import os
import shutil
import subprocess
import sys
import time

import pytest

from executor import run
from executor.config.settings import Settings
from executor.declare.sources import cache_prefix
from executor.driver.session import Session
from executor.errors import StoreError
from executor.gc import collect as collecting
from executor.gc.folders import Kind
from executor.identity.graph import Graph
from executor.plan.state import State
from executor.store import cache, checkpoints, copies
from executor.store.files import Disk, damage
from executor.store.holds import Hold, Retirement, open_round
from executor.store.records import Kept, Outcome, new_id
from tests.store_tests.shelf import DEAD, Shelf, roots
from tests.store_tests.steps import join, shards


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path / "store")


def clutter(shelf):
    """Returns the latest attempts, after one of each kind of garbage."""
    shelf.make("eval", shelf.make("data"))
    data = shelf.remake("data")
    shelf.make("eval", data)
    shelf.make("train", data, outcome=Outcome.LOST, saves=[(1, "best"), 2])
    train = shelf.make("train", data, saves=[3])
    return data, train, shelf.make("paused", data, outcome=Outcome.PAUSED, saves=[1, 2])


NEEDED = {"data/2", "eval/2", "train/2", "train/1@1", "paused/1@1", "paused/1@2"}


@pytest.mark.parametrize("service", ["disk", "bucket", "gcs_bucket"])
def test_only_what_no_launch_could_use_is_removed(service, request, tmp_path):
    shelf = Shelf(tmp_path / "store" if service == "disk" else request.getfixturevalue(service))
    clutter(shelf)
    records = shelf.files.sizes("records").items()
    removed = shelf.gc()
    assert shelf.payload() == NEEDED
    assert {each.folder.kind for each in removed} == {Kind.SUPERSEDED, Kind.SPENT, Kind.DEAD}
    assert records <= shelf.files.sizes("records").items()


@pytest.mark.parametrize("outcome", sorted(set(Outcome) - {Outcome.DONE}))
def test_a_step_that_has_not_finished_keeps_what_it_would_resume_from(shelf, outcome):
    shelf.make("train", outcome=Outcome.LOST, saves=[1, 2])
    claim = shelf.make("train", outcome=outcome, saves=[3])
    shelf.gc()
    assert [saved.step for saved in checkpoints.intact(shelf.ledger, claim)] == [2, 3]


def test_a_running_step_keeps_what_it_writes_and_reads_and_a_killed_one_does_not(shelf):
    reader = shelf.start("reader", shelf.make("middle", shelf.make("data")), saves=[1])
    shelf.remake("middle")
    shelf.start("killed", holder=DEAD, saves=[1])
    shelf.start("remote", holder={"space": "another machine"})
    shelf.gc(keep=["killed"])
    assert shelf.payload() >= {"reader/1", "reader/1@1", "middle/1", "remote/1", "killed/1@1"}
    assert "killed/1" not in shelf.payload()
    shelf.end(reader, Outcome.SUPERSEDED)
    shelf.gc(keep=[])
    assert shelf.payload() == {"remote/1"}


def test_what_is_not_reached_stops_counting_and_its_labelled_checkpoints_stay(shelf):
    data, train, paused = clutter(shelf)
    shelf.gc(keep=["data"])
    assert shelf.payload() == {"data/2", "train/1@1"}
    assert shelf.is_served(data) and not shelf.is_served(train)
    assert shelf.start("paused", data).origin != paused.origin


def test_a_folder_stays_while_a_kept_result_points_at_it(shelf):
    old = shelf.make("old")
    shelf.make("new", id=old.id, kept=Kept(old.hash, 1, old.hash, old.folder, 1, []))
    shelf.remake("old")
    shelf.gc(keep=["new"])
    assert shelf.payload() == {"old/1"}
    shelf.gc(keep=[])
    assert not shelf.payload() and all(head.retired for head in shelf.ledger.heads().values())


@pytest.mark.parametrize(
    "location", ["store/{}/checkpoints/1", "store/train-*/1/weights", "best", "picks", "pick*/*/weights"]
)
def test_a_folder_that_is_read_as_a_source_stays_however_it_is_named(shelf, tmp_path, location):
    train = shelf.make("train", saves=[1])
    (tmp_path / "best").symlink_to(shelf.files.url(train.folder))
    (tmp_path / "picks").mkdir()
    (tmp_path / "picks/first").symlink_to("../best")
    (tmp_path / "picks/loop").symlink_to(".")
    shelf.make("other")
    provenance = {"directory": str(tmp_path), "sources": {location.format(train.work): "pin"}}
    shelf.make("probe", provenance=provenance)
    shelf.gc(keep=["probe"])
    assert shelf.payload() == {"train/1", "train/1@1", "probe/1"}


def test_a_glob_into_a_bucket_store_keeps_what_it_matches(bucket):
    shelf = Shelf(bucket)
    shelf.make("train"), shelf.make("other")
    shelf.make("probe", provenance={"sources": {shelf.files.url("train-*/1/weights"): "pin"}})
    shelf.gc(keep=["probe"])
    assert shelf.payload() == {"train/1", "probe/1"}


def test_a_step_that_has_to_run_again_keeps_its_source(shelf):
    first, _ = shelf.make("train"), shelf.remake("train")
    probe = shelf.make("probe", provenance={"sources": {shelf.files.url(first.folder): "pin"}})
    shelf.ledger.retire(probe.hash, 1)
    shelf.gc(include=[Kind.UNREPLACED])
    assert shelf.payload() == {"train/1", "train/2"}


def test_a_file_that_was_edited_stays_even_if_it_is_no_longer(shelf):
    edited = shelf.files.local(f"{shelf.make('train').folder}/weights")
    edited.write_text("mine")
    os.utime(edited, (time.time() + 60,) * 2)
    shelf.remake("train")
    shelf.gc()
    assert edited.read_text() == "mine"


def test_a_region_whose_store_is_a_link_to_the_records_keeps_its_checkpoints(shelf, tmp_path):
    (region := tmp_path / "region").symlink_to(shelf.files.root)
    shelf.make("train", outcome=Outcome.STOPPED, saves=[1], store=str(region))
    shelf.gc()
    assert shelf.payload() == {"train/1@1"}


def test_files_of_other_people_stay_and_no_link_is_followed(shelf, tmp_path):
    outside = Disk(str(tmp_path / "outside"))
    outside.write("older", b"from before")
    dead = shelf.start("train", saves=[1])
    (shelf.files.local(dead.folder) / "link").symlink_to(outside.root)
    shelf.end(dead, Outcome.FAILED)
    old, grown, moved = shelf.make("train"), shelf.make("grown"), shelf.make("moved")
    time.sleep(0.2)  # File times come from a coarser clock than the records'.
    notes = [f"{key}/notes" for key in (".", dead.folder, old.folder, old.work, f"{dead.work}/checkpoints/1")]
    for key in [*notes, f"{grown.folder}/weights"]:
        shelf.files.write(key, b"my own notes")
    shutil.move(outside.local("older"), shelf.files.local(dead.folder))
    top = shelf.files.local(moved.folder).parent
    top.symlink_to(top.rename(outside.local("moved")))
    shelf.gc(keep=[], include=[Kind.PARTIAL])
    assert not shelf.gc(keep=[])
    assert all(map(shelf.files.exists, [*notes, f"{dead.folder}/older", f"{moved.folder}/weights"]))
    assert shelf.payload() == {"grown/1"}
    assert not os.path.lexists(shelf.files.url(f"{dead.folder}/link"))


def test_a_store_that_was_copied_loses_the_same_files(shelf, tmp_path):
    clutter(shelf)
    time.sleep(0.2)
    copy = Shelf(shutil.copytree(shelf.files.root, tmp_path / "copy"))
    copy.gc()
    assert copy.payload() == NEEDED < shelf.payload()


def test_a_file_that_a_dead_attempt_is_not_known_to_have_made_goes_only_on_request(shelf):
    dead = shelf.start("train", holder=DEAD)
    unknown = [f"{dead.folder}/notes", f"{dead.work}/checkpoints/notes", f"{dead.work}/tmp12345678/model"]
    for key in unknown:
        shelf.files.write(key, b"mine")
    shelf.gc()
    assert not shelf.payload() and all(map(shelf.files.exists, unknown))
    shelf.gc(include=[Kind.PARTIAL])
    assert not any(map(shelf.files.exists, unknown))


def test_a_forced_output_and_what_stands_on_it_stay_until_each_is_replaced(shelf):
    shelf.make("eval", shelf.make("train", shelf.make("data")))
    shelf.remake("data", outcome=Outcome.FAILED)
    shelf.gc()
    assert shelf.payload() == {"data/1", "train/1", "eval/1"}
    data = shelf.make("data")
    shelf.gc()
    assert shelf.payload() == {"data/3", "train/1", "eval/1"}
    shelf.make("eval", shelf.make("train", data))
    shelf.gc()
    assert shelf.payload() == {"data/3", "train/2", "eval/2"}
    shelf.force("train")
    shelf.gc(include=[Kind.UNREPLACED])
    assert shelf.payload() == {"data/3"}


def test_every_variant_stays_until_it_or_a_later_one_is_retired(shelf):
    one, two = shelf.make("data"), shelf.make("data")
    shelf.make("train", one, outcome=Outcome.PAUSED, saves=[1])
    shelf.make("train", two, outcome=Outcome.PAUSED, saves=[2])
    shelf.make("eval", one), shelf.make("eval", two)
    shelf.gc()
    assert shelf.payload() == {"data/1", "data/2", "train/1@1", "train/2@2", "eval/1", "eval/2"}
    shelf.make("eval", shelf.remake("data"))
    shelf.gc()
    assert shelf.payload() == {"data/3", "eval/3"}


def test_a_commit_counts_while_any_attempt_that_repeats_its_id_does(shelf):
    data = shelf.make("data")
    shelf.make("train", data, outcome=Outcome.PAUSED, saves=[1])
    shelf.make("eval", data), shelf.make("eval", shelf.make("other"))
    shelf.remake("data", id=data.id)
    shelf.gc()
    assert shelf.payload() == {"data/2", "other/1", "train/1@1", "eval/1", "eval/2"}


def test_checkpoints_stay_while_their_input_may_yet_be_carried_over(shelf):
    shelf.make("train", shelf.make("tokens", shelf.make("data")), outcome=Outcome.PAUSED, saves=[1])
    shelf.remake("data")
    shelf.gc()
    assert shelf.payload() == {"data/2", "tokens/1", "train/1@1"}


def test_gc_retires_no_attempt_above_one_that_counts(shelf):
    good = shelf.make("eval", shelf.make("good"))
    shelf.make("eval", shelf.make("bad"))
    shelf.remake("bad")
    shelf.gc(include=[Kind.UNREPLACED])
    assert "eval/1" in shelf.payload() and not any(shelf.ledger.is_retired(good.hash, n) for n in (1, 2))


def copy_into(region, shelf, claim):
    return copies.Copier(region, 60).folder(
        claim.id, claim.name, shelf.ledger.home(claim.store), claim.folder, {"weights": 5}
    )


def test_copies_go_from_our_share_of_a_region_unless_they_are_needed(shelf, tmp_path):
    theirs = Shelf(tmp_path / "theirs")
    for store in (theirs, shelf):
        east, west = (store.ledger.region_root(str(tmp_path / name)) for name in ("east", "west"))
        made = {name: store.make(name, store=east) for name in ("spare", "read", "last")}
        for claim in made.values():
            copy_into(west, store, claim)
    shelf.start("reader", made["read"], store=west)
    shelf.ledger.home(east).remove(made["last"].folder)
    shelf.gc()
    assert shelf.payload(west) == {"reader/1", "copy_of_read/1", "copy_of_last/1"}
    assert len(shelf.payload(str(tmp_path / "west"))) == 3
    assert copies.existing(west, made["spare"].id) is None
    assert copy_into(west, shelf, made["spare"]).endswith("/2")


def test_the_last_copy_of_a_kept_result_stays(shelf, tmp_path):
    east, west = (shelf.ledger.region_root(str(tmp_path / name)) for name in ("east", "west"))
    for maker, keeper in ["ab", "dc"]:  # Either may be read first.
        old = shelf.make(maker, store=east)
        shelf.make(keeper, id=old.id, store=east, kept=Kept(old.hash, 1, old.hash, old.folder, 1, []))
        copy_into(west, shelf, old)
        shelf.ledger.home(east).remove(old.folder)
    shelf.make("reader", store=west)
    shelf.gc(keep="bc")
    assert shelf.payload(west) == {"copy_of_a/1", "copy_of_d/1"}


def test_this_machines_cache_loses_what_is_the_stores_and_is_not_in_use(shelf):
    here = Disk(str(cache.cache_root()))
    spare, used = shelf.make("spare", provenance={"sources": {"s3://a": "pin"}}), shelf.make("used")
    killed, running = shelf.start("killed", holder=DEAD), shelf.start("running")
    staying = [f"outputs/{used.id}", f"outputs/{new_id()}", f"scratch/{running.id}-0"]
    going = [f"outputs/{spare.id}", f"outputs/{spare.id}.draft-x", f"scratch/{killed.id}-0"]
    going.append(f"sources/{cache_prefix('pin')}-x")
    for folder in [*staying, *going]:
        here.write(f"{folder}/weights", b"12345")
    use = "from executor.store.fetched import Manifest, cached; "
    use += f"cached('outputs', '{used.id}', None, Manifest({{}})); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", use], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as user:
        user.stdout.readline()
        shelf.gc()
        user.communicate(b"\n")
    assert [folder for folder in [*staying, *going] if here.exists(folder)] == staying
    assert [each.folder.step for each in shelf.gc()] == ["used"]


class Killed(BaseException):
    pass


@pytest.fixture
def interrupt(monkeypatch):
    """`interrupt(n, action)` calls `action` just before the nth request to a disk from then on."""
    plan = {}

    def watched(request):
        def wrapper(disk, key, *arguments, **options):
            is_a_shard = key.startswith("records/") and len(key) == len("records/ab")  # There are 256.
            if plan and not is_a_shard and next(plan["count"]) == plan["at"]:
                action = plan["action"]
                plan.clear()
                action()
            return request(disk, key, *arguments, **options)

        return wrapper

    def arm(at, action, requests=("write", "create", "unlink", "remove")):
        for name in set(requests) - patched:
            monkeypatch.setattr(Disk, name, watched(getattr(Disk, name)))
            patched.add(name)
        plan.update(count=itertools.count(), at=at, action=action)
        return plan

    patched = set()
    return arm


def test_gc_can_be_killed_at_any_point(tmp_path, interrupt):
    def kill():
        raise Killed

    for moment in itertools.count():
        shelf = Shelf(tmp_path / str(moment))
        data, train, paused = clutter(shelf)
        waiting = interrupt(moment, kill)
        try:
            shelf.gc(keep=["data"])
            break
        except Killed:
            pass
        Hold(shelf.ledger).take(id := new_id(), "launch", [])
        shelf.files.remove(f"holds/{id}.json")
        for claim in filter(shelf.is_served, (data, train)):
            assert not damage(shelf.files, claim.folder, {"weights": 5})
        if checkpoints.resumable(shelf.ledger, paused.hash, 1, paused.inputs):
            assert len(checkpoints.intact(shelf.ledger, paused)) == 2
        shelf.gc(keep=["data"])
        assert shelf.payload() == {"data/2", "train/1@1"}
    waiting.clear()
    assert moment > 10


def test_a_launch_that_starts_at_any_point_of_gc_finds_what_it_has_planned_on(tmp_path, interrupt):
    def launch():
        still_stands = hold.take(new_id(), "launch", [data.hash])
        relies_on_it.append(still_stands or shelf.is_served(data))

    relies_on_it = []
    for moment in itertools.count():
        shelf = Shelf(tmp_path / str(moment))
        data, hold, garbage = shelf.make("data"), Hold(shelf.ledger), shelf.garbage(keep=[])
        waiting = interrupt(moment, launch, ["write", "create", "unlink", "remove", "names", "stats"])
        collecting.collect(shelf.ledger, garbage, roots([]))
        if waiting:
            break
        assert relies_on_it[-1] == shelf.is_served(data) == bool(shelf.payload())
    waiting.clear()
    assert relies_on_it[0] and not relies_on_it[-1]


def test_a_launch_plans_again_after_gc_and_is_safe_from_it_once_it_is_announced(shelf):
    run(shards(), store=shelf.files.root)
    graph = Graph()
    targets = graph.add([join(shards())])
    with Session(graph, Settings(store=shelf.files.root)) as session:
        session.plan(targets)
        assert shelf.gc(keep=[], include=[Kind.OTHERS])
        session.register("launch", [])
        assert [row.state for row in session.steps.values()] == [State.PLANNED, State.PLANNED]
        session.execute(targets)
        assert not shelf.gc(keep=[], include=[Kind.OTHERS])
    assert shelf.gc(keep=[], include=[Kind.OTHERS])


def test_a_launch_carries_out_the_verdict_of_a_gc_that_has_frozen(shelf):
    data, round = shelf.make("data"), open_round(shelf.ledger)
    shelf.files.create(f"gc/{round}.json", Retirement([(data.hash, 1)]).to_bytes())
    assert not Hold(shelf.ledger).take(new_id(), "launch", [data.hash])
    assert not shelf.is_served(data)


def test_gc_gives_way_to_launches_that_keep_starting(shelf, monkeypatch):
    def look_as_a_launch_starts(*arguments):
        Hold(shelf.ledger).take(new_id(), "launch", [])
        return look(*arguments)

    look = collecting.take_inventory
    monkeypatch.setattr(collecting, "take_inventory", look_as_a_launch_starts)
    shelf.make("data")
    with pytest.raises(StoreError, match="Launches kept starting"):
        shelf.gc(keep=[])
    assert shelf.payload() == {"data/1"}


def test_only_what_was_shown_is_removed(shelf):
    shelf.make("early", outcome=Outcome.FAILED)
    shown = shelf.garbage()
    shelf.make("late", outcome=Outcome.FAILED)
    collecting.collect(shelf.ledger, shown)
    assert shelf.payload() == {"late/1"}


def test_the_command_removes_nothing_until_it_is_told_to(shelf, stepwell, monkeypatch):
    def gc(*flags):
        return stepwell("gc", "--store", shelf.files.root, *flags)

    clutter(shelf)
    before = shelf.files.stats("")
    assert "To remove 26 B, run it again with --yes" in gc().out
    assert gc("--dry-run", "--yes", "--json").json["removed_bytes"] == 0
    typing, terminal = os.openpty()
    with open(terminal) as stdin, open(typing, "wb", buffering=0) as keyboard:
        monkeypatch.setattr(sys, "stdin", stdin)
        keyboard.write(b"\ny\n")
        assert "Remove 26 B? [y/N]" in gc().err
        assert shelf.files.stats("") == before
        assert gc("--json").json["removed_bytes"] == 26
    assert shelf.payload() == NEEDED
