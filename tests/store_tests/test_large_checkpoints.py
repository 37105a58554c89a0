"""Checkpoints larger than the disk: a real disk of 2 MB, and a bucket that can be held up."""

import hashlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from executor import Resources, UsageError
from executor.declare.steps import Options
from executor.errors import StoreError
from executor.hardware.accelerators import demand
from executor.hardware.places import Place
from executor.store import cache
from executor.store.fetched import cached
from executor.store.ledger import Ledger
from executor.store.manifests import Manifest, verify
from executor.store.records import Outcome
from executor.worker import limits
from executor.worker.context import StopAttempt
from executor.worker.jobs import RankInfo
from tests.project import until
from tests.store_tests.attempts import Attempt

PIECE = 150_000
NAMES = [f"piece-{n:02}" for n in range(16)]


@pytest.fixture
def small_cache(disk, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(disk))
    return disk


@pytest.fixture
def ledger(bucket):
    return Ledger.open(bucket)


def content(step, name):
    return hashlib.shake_128(f"{step} {name}".encode()).digest(PIECE)


def save(ctx, step, keep=None, names=NAMES):
    with ctx.checkpoint(step, keep) as folder:
        (folder / "step").write_text(str(step))
        for name in names:
            ctx.write_in_background(folder / name, lambda path: path.write_bytes(content(step, path.name)))


def test_a_checkpoint_larger_than_the_disk_is_saved_behind_the_step_resumed_and_kept(
    ledger, small_cache, monkeypatch
):
    first, flowing, publish = Attempt(ledger, checkpoint_seconds=0), threading.Event(), ledger.files.publish

    def throttled(source, folder, names, durable=True):
        assert "step" in names or flowing.wait(60)
        publish(source, folder, names)

    monkeypatch.setattr(ledger.files, "publish", throttled)
    save(first.ctx, 1, keep="best")
    assert (
        not first.ctx.checkpoint_due and first.saved_steps == []
    )  # The step goes on, and nothing counts yet.
    flowing.set()
    until(lambda: first.ctx.checkpoint_due)
    assert first.saved_steps == [1] and not list(small_cache.rglob("piece-*"))

    second = Attempt(ledger)
    assert second.ctx.last_checkpoint.names == [*NAMES, "step"]
    with second.ctx.last_checkpoint.open(NAMES[3:5]) as folder:
        assert sorted(os.listdir(folder)) == NAMES[3:5]
        assert (folder / NAMES[3]).read_bytes() == content(1, NAMES[3])
    assert not list(small_cache.rglob("piece-*"))
    second.ctx.write_in_background(second.ctx.out / "model", lambda path: path.write_text("weights"))
    second.ctx.finish()
    output = second.workspace.publish_output(durable=True)
    assert output.digests.keys() == {"model", *(f"checkpoints/best/{name}" for name in [*NAMES, "step"])}
    assert not verify(ledger.files, second.claim.folder, Manifest(output.files, output.digests))


def test_ordinary_checkpoints_leave_a_small_disk_once_they_are_uploaded(ledger, small_cache):
    ctx = Attempt(ledger).ctx
    for step in (1, 2, 3):
        with ctx.checkpoint(step) as folder:
            (folder / "state").write_bytes(bytes([step]) * 1_200_000)
    assert (ctx.last_checkpoint.path / "state").read_bytes()[0] == 3


@pytest.mark.parametrize("kind", ["disk", "bucket"])
def test_a_notice_waits_for_the_upload_and_silent_damage_costs_one_checkpoint(kind, request, tmp_path):
    ledger = Ledger.open(request.getfixturevalue("bucket") if kind == "bucket" else str(tmp_path / "store"))
    first = Attempt(ledger)
    save(first.ctx, 1, names=NAMES[:2])
    first.ctx.notice.set()
    with pytest.raises(StopAttempt) as stop:
        save(first.ctx, 2, names=NAMES[:2])
    assert stop.value.outcome is Outcome.STOPPED and first.saved_steps == [1, 2]
    ledger.files.write(f"{first.claim.work}/checkpoints/000002-step-2/{NAMES[0]}", bytes(PIECE))
    with pytest.raises(StoreError, match="piece-00 is not as it was saved"):
        Attempt(ledger).ctx.last_checkpoint.path  # noqa: B018
    assert (Attempt(ledger).ctx.last_checkpoint.path / "step").read_text() == "1"


@pytest.mark.parametrize("kind", ["disk", "bucket"])
def test_a_gangs_checkpoint_counts_only_when_its_slowest_rank_has_uploaded(kind, request, tmp_path):
    ledger = Ledger.open(request.getfixturevalue("bucket") if kind == "bucket" else str(tmp_path / "store"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ports, flowing = probe.getsockname()[1:], threading.Event()

    def run(rank):
        attempt = Attempt(
            ledger, rank_info=RankInfo(rank, 2, "127.0.0.1", ports, b"key"), checkpoint_seconds=0
        )
        ctx = attempt.ctx
        with ctx.checkpoint(1, keep="best") as folder:
            (folder / f"small-{rank}").write_text("a")
            ctx.write_in_background(
                folder / f"large-{rank}", lambda to: (flowing.wait(60 * rank), to.touch())
            )
        early = ctx.checkpoint_due, attempt.saved_steps
        ctx.stopping  # noqa: B018  (a barrier)
        flowing.set()
        until(lambda: ctx.checkpoint_due)
        ctx.write_in_background(ctx.out / f"state-{rank}", lambda to: to.write_text("b"))
        ctx.finish()
        return early, attempt.workspace.publish_output(durable=True), attempt.claim.folder

    with ThreadPoolExecutor(2) as pool:
        (early, output, folder), (other, *_) = pool.map(run, range(2))
    assert early == other == (False, [])
    kept = {f"checkpoints/best/{name}-{rank}" for name in ("small", "large") for rank in range(2)}
    assert output.digests.keys() == output.files.keys() == {"state-0", "state-1", *kept}
    assert not verify(ledger.files, folder, Manifest(output.files, output.digests))


def test_a_checkpoint_whose_background_file_fails_never_counts(tmp_path):
    attempt = Attempt(Ledger.open(str(tmp_path / "store")))
    with pytest.raises(ZeroDivisionError):
        with attempt.ctx.checkpoint(1) as folder:
            attempt.ctx.write_in_background(folder / "state", lambda path: 1 / 0)
        attempt.ctx.finish()
    assert attempt.saved_steps == []
    with pytest.raises(UsageError, match="neither in"):
        attempt.ctx.write_in_background(folder / "late", print)


def test_a_step_that_would_fill_its_disk_fails_before_it_starts(ledger, small_cache):
    Attempt(ledger, estimate={"disk": 10**6})
    for needs in ({"estimate": {"disk": 3 * 10**6}}, {"how": Options(resources=Resources(disk="3MB"))}):
        with pytest.raises(UsageError, match=r"needs 3.* of disk.*XDG_CACHE_HOME"):
            Attempt(ledger, **needs)


def test_the_cache_evicts_the_oldest_folders_that_nobody_uses(small_cache):
    def fetch(name):
        return cached("outputs", name, lambda to: (to / "file").write_bytes(bytes(400_000)), known)

    known = Manifest({"file": 400_000})
    in_use = fetch("first")
    for name in "abcdefgh":
        cache.release_all()
        cache.use(in_use)
        newest = fetch(name)
    cache.release_all()
    assert {path.parent for path in small_cache.rglob("file")} == {in_use, newest, newest.with_name("g")}


def test_only_idle_set_up_on_billed_accelerators_and_an_endless_upload_count_as_stalls(tmp_path, monkeypatch):
    ledger, slice_ = Ledger.open(str(tmp_path / "store")), Place("east", demand(Resources(), "v5p-8"))
    billed, busy, free = (Attempt(ledger, place, stall_seconds=600).ctx for place in (slice_, slice_, None))
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now + 10**5)
    monkeypatch.setattr(busy._cpu, "idle_seconds", lambda: 0)
    assert [ctx.is_stalled() for ctx in (billed, busy, free)] == [True, False, False]
    (free.out / "model").write_bytes(bytes(5 * 10**6))
    free.finish()
    for seconds, is_stalled in [(604, False), (606, True)]:
        monkeypatch.setattr(time, "monotonic", lambda seconds=seconds: now + 10**5 + seconds)
        assert free.is_stalled() is is_stalled


def test_work_resets_the_idle_time():
    watch = limits.CpuWatch()
    sum(range(10**6))
    assert watch.idle_seconds() == 0
