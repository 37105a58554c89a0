"""A committed output stays as it was committed."""

import hashlib
import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from executor import RunFailed, Source, command, run
from executor.declare.source_watch import SourceWatch
from executor.store import copies, manifests
from executor.store.bucket import open_files
from executor.worker.gang import Gang
from executor.worker.jobs import RankInfo
from executor.worker.workspace import Workspace
from tests.store_tests.shelf import Shelf
from tests.store_tests.steps import join, python_in, shards, shell_in


@pytest.fixture(params=["disk", "bucket"])
def store(request, tmp_path):
    return str(tmp_path / "store") if request.param == "disk" else request.getfixturevalue("bucket")


def test_a_commit_records_each_files_digest(store):
    made = run(shards(), store=store).output.ending
    assert made.digests == {name: hashlib.sha256(2 * name.encode()).hexdigest() for name in "abc"}
    assert all(made.stamps[name] for name in "abc")


def test_a_gangs_commit_describes_the_files_of_every_rank(store):
    def host(rank):
        workspace = Workspace(shelf.ledger, claim, Gang(RankInfo(rank, 2, "127.0.0.1", (port,), b"key")))
        folder = workspace.fresh_folder(claim.folder)
        for name in (f"shard{rank}", "both"):
            (folder / name).write_text(str(rank))
        return workspace.publish_output(durable=True)

    claim = (shelf := Shelf(store)).start("train")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor() as pool:
        made, _ = pool.map(host, (0, 1))
    names = ("shard0", "shard1", "both")
    assert made.digests == {name: shelf.files.sha256(f"{claim.folder}/{name}") for name in names}
    assert made.stamps.keys() == set(names)


def test_python_code_cannot_change_its_input(tmp_path):
    refused = [
        *("(d / 'new').touch()", "(d / 'a').write_text('xx')", "open(d / 'a', 'r+b')", "(d / 'a').unlink()"),
        *("(d / 'new').mkdir()", "shutil.move(d / 'a', out)", "shutil.rmtree(d)", "os.truncate(d / 'a', 0)"),
        *("(out / 'l').symlink_to(d / 'a'); open(out / 'l', 'a')", "os.chdir(d); open('new', 'x')"),
    ]
    allowed = [
        *("(out / 'l').unlink()", "shutil.copytree(d, out / 'copy'); (out / 'copy/a').write_text('mine')"),
        *("os.link(d / 'b', out / 'b')", "d.mkdir(exist_ok=True)", "import numpy; numpy.memmap(d / 'a')"),
    ]
    errors = run(python_in(shards(), refused + allowed), store=tmp_path).result
    assert all("cannot change its input shards" in error for error in errors[: len(refused)])
    assert errors[len(refused) :] == [None] * len(allowed)
    assert run(join(shards()), store=tmp_path).result == "aabbcc"
    assert run(shards(), store=tmp_path).url.endswith("/1")


def test_readers_that_keep_locks_or_caches_beside_their_files_can_read_an_input(project):
    project.script("""
        import sqlite3, datasets, filelock
        datasets.Dataset.from_dict({"a": [1]}).save_to_disk("rows")
        @step
        def make(ctx):
            datasets.load_from_disk("rows").save_to_disk(ctx.out)
            database = sqlite3.connect(ctx.out / "db")
            database.executescript("pragma journal_mode=wal; create table t as select 7")
            database.close()
        @step
        def use(ctx, made, source):
            rows = [datasets.load_from_disk(it.path).map(lambda row: {"a": 2})[0] for it in (made, source)]
            ctx.database = database = sqlite3.connect(made.path / "db")
            with filelock.FileLock(made.path / "db.lock"):
                return rows, database.execute("select * from t").fetchone()
        main(use(make(), Source("rows")))
    """)
    assert project.run().steps["use"]["result"] == [[{"a": 2}, {"a": 2}], [7]]
    assert not list(project.folder.rglob("cache-*"))


def test_a_python_program_cannot_change_its_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import sys; open(sys.argv[1] + '/a', 'w').write('xx')")
    with pytest.raises(RunFailed, match="cannot change its input shards"):
        run(command([sys.executable, "train.py", shards()]))
    assert run(shards()).url.endswith("/1")


@pytest.mark.parametrize(
    ("script", "problem", "attempt"),
    [
        ("printf xx > a", "a has other content", 2),
        ("cp -p a $OUT; printf xx > a; touch -r $OUT/a a", "a has other content", 2),
        ("printf xx > a; printf aa > a", "a was written to", 1),
        ("printf xx > new", "new was added", 1),
    ],
)
def test_a_program_that_changes_its_input_fails_and_no_later_step_sees_it(tmp_path, script, problem, attempt):
    with pytest.raises(RunFailed, match=f"shards was changed while this step ran: {problem}"):
        run(shell_in(shards(), script), store=tmp_path)
    made, joined = run([shards(), join(shards())], store=tmp_path)
    assert (joined.result, made.url[-1]) == ("aabbcc", str(attempt))


def test_a_fetched_copy_that_was_changed_is_fetched_again(bucket):
    with pytest.raises(RunFailed, match="a has other content"):
        run(shell_in(shards(), "printf xx > a"), store=bucket)
    made, joined = run([shards(), join(shards())], store=bucket)
    assert (joined.result, made.url[-1]) == ("aabbcc", "1")


def test_an_output_that_was_edited_by_hand_is_rebuilt(store):
    open_files(run(shards(), store=store).url).write("a", b"xx")
    assert (run(shards(), store=store).path / "a").read_text() == "aa"


def test_an_output_with_no_digests_is_guarded_once_a_step_has_read_it(tmp_path):
    run(shards(), store=tmp_path)
    (record,) = tmp_path.glob("records/*/*.end")
    ending = json.loads(record.read_text())
    record.write_text(json.dumps({key: ending[key] for key in ending if key not in ("digests", "stamps")}))
    with pytest.raises(RunFailed, match="a has other content"):
        run(shell_in(shards(), "printf xx > a"), store=tmp_path)
    assert run(join(shards()), store=tmp_path).result == "aabbcc"


def test_a_users_file_beside_an_output_stays_unseen_and_costs_no_rerun(tmp_path):
    folder = run(shards(), store=tmp_path).path
    (folder / "notes").write_text("mine")
    (folder / "gone").symlink_to("nowhere")
    (folder / "loop").symlink_to(".")
    made, joined = run([shards(), join(shards())], store=tmp_path)
    assert (made.path, joined.result, (folder / "notes").read_text()) == (folder, "aabbcc", "mine")


def test_files_are_read_only_when_their_metadata_has_changed_and_then_once(tmp_path, monkeypatch):
    read, digest_files = [], manifests.digest_files
    monkeypatch.setattr(manifests, "digest_files", lambda *it: read.append(it) or digest_files(*it))
    run(shards(), store=tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    (tmp_path / "first").rename(tmp_path / "moved")
    time.sleep(0.1)
    for name, reads in [("moved", 0), ("copy", 1), ("copy", 1)]:
        assert run(shards(), store=tmp_path / name).url.endswith("/1") and len(read) == reads


def test_links_inside_an_output_survive_a_move(tmp_path):
    linked = shell_in(shards(), "cd $OUT; mkdir v1; echo hi > v1/f; ln -s $OUT/v1 last; ln -s $OUT/v1/f old")
    old = run(linked, store=tmp_path / "first").path / "old"
    old.unlink()
    old.symlink_to(old.parent / "v1/f")  # As early versions left it.
    (tmp_path / "first").rename(tmp_path / "moved")
    folder = run(linked, store=tmp_path / "moved").path
    assert (folder.name, (folder / "last/f").read_text(), (folder / "old").read_text()) == (
        "1",
        "hi\n",
        "hi\n",
    )


@pytest.mark.parametrize("name", ["weights", "added"])
def test_a_regional_copy_that_was_changed_is_made_again(tmp_path, name):
    shelf, copier = Shelf(tmp_path / "store"), copies.Copier(str(tmp_path / "west"), 60)
    claim = shelf.make("train")
    for _ in range(2):
        folder = copier.files.local(
            copier.folder(claim.id, "train", shelf.files, claim.folder, {"weights": 5})
        )
        assert {path.name: path.read_text() for path in folder.iterdir()} == {"weights": "12345"}
        (folder / name).write_text("54321")


def test_steps_that_share_a_fetched_source_do_not_disturb_each_other(bucket):
    open_files(bucket).write("data/a", b"aa")
    source = Source(f"{bucket}/data")
    first, second = (source.pinned_to(source.pin()) for _ in range(2))
    first.watch()
    assert first.path == second.path
    first.check_unchanged()


def test_a_step_whose_source_changes_and_changes_back_commits_nothing(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text("aa")
    with pytest.raises(RunFailed, match=r"changed while this step ran: something wrote to .*data/a"):
        run(shell_in(Source(tmp_path / "data"), "printf xx > a; printf aa > a"), store=tmp_path / "store")


@pytest.mark.parametrize(
    ("script", "is_noticed"),
    [
        ("cp -p a ../b; echo x > a; cp -p ../b a", True),
        ("mv a ../b; mv ../b a", True),
        ("touch new; rm new", True),
        ("cat a; ln a ../b; chmod 600 a; mkdir __pycache__", False),
    ],
)
def test_what_counts_as_a_change_to_a_source(tmp_path, script, is_noticed):
    (folder := tmp_path / "data").mkdir()
    (folder / "a").write_text("aa")
    watch = SourceWatch(str(folder))
    subprocess.run(script, shell=True, cwd=folder, check=True)
    assert bool(watch.change()) is is_noticed
