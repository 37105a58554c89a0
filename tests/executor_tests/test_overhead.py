"""What the executor costs, counted in requests and calls. scripts/bench_executor.py has the times."""

import cProfile
import os
import pstats
import subprocess
import sys
import threading

import pytest

from analysis import read_archive
from executor import run, step
from executor.config.settings import Settings
from executor.driver.dispatch import Dispatch
from executor.hardware.places import Place
from executor.identity.graph import Graph
from executor.store.heartbeat import Heartbeat, HeartbeatThread
from executor.store.launches import Launch, Member, read_launches, record_launch
from executor.store.ledger import Commit, Ledger
from executor.store.records import Claim, Outcome, new_id
from stepwell_common.secrets import MASK, scrub


@step
def stage(ctx, number: int, after=None):
    return {"number": number}


def members(count):
    shared = stage(-1, stage(-2))
    return [stage(2, stage(1, stage(seed, shared))) for seed in range(count)]


def chain(length):
    last = None
    for number in range(length):
        last = stage(number, last)
    return last


def finish(steps, ledger):
    """Write the records that running `steps` would leave."""
    graph, commits = Graph(), {}
    graph.add(steps if isinstance(steps, list) else [steps])
    dispatch = Dispatch(graph, Settings(), [])
    for hash, node in graph.nodes.items():
        claim = dispatch.job(hash, 1, {other: commits[other] for other in node.inputs}, Place()).claim
        ledger.acquire(claim)
        ledger.end(claim.ending(Outcome.DONE, result={"number": node.step.arguments["number"]}))
        commits[hash] = Commit(1, claim.id)


@pytest.fixture
def s3(bucket, monkeypatch):
    """`put(key, data)` writes without a request. `requests` has every request, and each page of a listing."""
    from moto.s3.models import s3_backends
    from moto.server import DomainDispatcherApplication as Server

    class S3:
        url, requests = bucket, []

        def put(self, key, data=b""):
            s3_backends["123456789012"]["aws"].put_object(bucket.removeprefix("s3://"), key, data)

    serve = Server.__call__
    monkeypatch.setattr(Server, "__call__", lambda *args: S3.requests.append(args[1]) or serve(*args))
    return S3()


def test_a_cached_launch_on_a_bucket_makes_a_request_for_every_30_steps_at_most(s3, tmp_path):
    steps, ledger = members(300), Ledger.open(str(tmp_path))
    ledger.prepare()
    finish(steps, ledger)
    run(steps, store=tmp_path)
    for pattern in ("*.json", "records/*/*.made.*", "launches/*", "runs/*/run_metadata.json"):
        for path in tmp_path.glob(pattern):
            s3.put(str(path.relative_to(tmp_path)), path.read_bytes())
    for same_or_other_launch in (steps, steps[1:], steps):
        s3.requests.clear()
        assert all(each.finished for each in run(same_or_other_launch, store=s3.url))
        assert 0 < len(s3.requests) <= 30


def test_a_few_steps_are_found_without_listing_the_rest_of_a_bucket(s3):
    ours = ["ab" * 32, "ac" * 32]
    for hash in [*ours, *("ab" + os.urandom(31).hex() for _ in range(1100))]:
        s3.put(f"records/{hash[:2]}/{hash}.1.claim")
    ledger = Ledger.open(s3.url)
    s3.requests.clear()
    assert sorted(ledger.heads([*ours, "cd" * 32])) == ours
    assert len(s3.requests) == 3
    assert len(ledger.heads()) == 1102


@pytest.mark.parametrize("count", [1, 2, 40])
def test_every_way_of_listing_finds_the_same_steps_on_gcs(gcs_bucket, count):
    ledger, hashes = Ledger.open(gcs_bucket), [f"a{n // 2 % 16:x}{n:062x}" for n in range(count)]
    for hash in hashes:
        ledger.files.mark(f"records/{hash[:2]}/{hash}.1.claim")
    assert ledger.heads([*hashes, "cd" * 32]).keys() == set(hashes)


@pytest.mark.parametrize("shape", [members, chain])
def test_four_times_the_steps_take_four_times_the_calls(shape, tmp_path):
    def calls(size):
        ledger = Ledger.open(str(tmp_path / str(size)))
        ledger.prepare()
        with cProfile.Profile() as profile:
            finish(shape(size), ledger)
            run(shape(size), store=ledger.files.root)
        return pstats.Stats(profile).total_calls

    calls(2)  # Imports, and fills caches.
    base, small, large = calls(3), calls(53), calls(203)
    assert large - base < 4.2 * (small - base)


def test_the_end_of_a_chain_keeps_the_name_that_all_its_steps_use(tmp_path):
    finish(chain(1500), Ledger.open(str(tmp_path)))
    run(chain(1500), store=tmp_path)
    (found,) = read_archive(str(tmp_path))
    assert (found.summary["number"], found.summary["stage.1499/number"]) == (1499, 1498)


def test_the_latest_launch_is_read_without_the_others(tmp_path, monkeypatch):
    ledger, reads = Ledger.open(str(tmp_path)), []
    for number in range(20):
        record_launch(ledger, Launch(str(number), {}, [Member("one", {}, [])]))
    read = ledger.files.read
    monkeypatch.setattr(ledger.files, "read", lambda key: reads.append(key) or read(key))
    assert (next(read_launches(ledger)).name, len(reads)) == ("19", 1)
    assert [int(launch.name) for launch in read_launches(ledger)] == list(range(19, -1, -1))


def test_brief_attempts_start_no_thread_and_a_long_one_after_them_is_renewed(tmp_path, monkeypatch):
    ledger, heartbeat_thread, beaten, started = (
        Ledger.open(str(tmp_path)),
        HeartbeatThread(),
        threading.Event(),
        [],
    )
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread) or start(thread))

    def heartbeat(lease_seconds):
        claim = Claim("ab" * 32, 1, new_id(), "stage", "stage", {}, lease_seconds)
        return Heartbeat(ledger, claim, lambda: beaten.set() or {}, heartbeat_thread=heartbeat_thread)

    for _ in range(1000):
        heartbeat(600).stop()
    assert not started
    long = heartbeat(0.6)
    assert beaten.wait(30)
    long.stop()


def test_a_worker_imports_nothing_of_the_driver():
    code = "import sys, executor.backends.local.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {
        "executor.driver.session",
        "executor.external",
        "executor.identity.graph",
        "fsspec",
        "rich",
    } & set(loaded)


def test_calls_of_one_function_share_its_pickle_and_none_of_its_state(project):
    project.write(
        "experiment.py",
        """
        from executor import run, step

        SEEN = []

        def note(number):
            SEEN.append(number)

        @step
        def visit(ctx, how, number: int):
            how(number)
            return SEEN

        print([each.result for each in run([visit(note, number) for number in range(3)], workers=1)])
        """,
    )
    assert "[[0], [1], [2]]" in project.run().out


def test_a_secret_after_its_name_in_a_list_is_masked():
    identity = {"dict": [["api_key", "abc"], ["eos_token", "</s>"]], "argv": ["go", "--api-key", "abc"]}
    assert scrub(identity) == {
        "dict": [["api_key", MASK], ["eos_token", "</s>"]],
        "argv": ["go", "--api-key", MASK],
    }
    assert scrub(["password", "user", "host"]) == ["password", "user", "host"]
