import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from executor import UsageError
from executor.store.leases import LeaseWatch
from executor.store.ledger import Commit, Ledger
from executor.store.records import Claim, Outcome, new_id

HASH = "ab" * 32


@pytest.fixture(params=["disk", "bucket"])
def ledger(request, tmp_path):
    ledger = Ledger.open(request.getfixturevalue("bucket") if request.param == "bucket" else str(tmp_path))
    ledger.prepare()
    return ledger


def claim(attempt=1, hash=HASH, inputs=None):
    return Claim(hash, attempt, new_id(), "train", "train", inputs or {}, lease_seconds=10)


def test_one_of_many_racers_wins_a_claim_and_one_ending_stands(ledger):
    racers = [claim() for _ in range(8)]
    endings = [racers[0].ending(outcome) for outcome in [Outcome.DONE, Outcome.LOST] * 4]
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(ledger.acquire, racers)) == 1
        assert len({ending.nonce for ending in pool.map(ledger.end, endings)}) == 1


def test_a_commit_counts_on_its_own_inputs_until_it_or_a_later_attempt_is_retired(ledger):
    for attempt in range(1, 12):
        made = claim(attempt, inputs={"cd": "first"})
        ledger.acquire(made)
        ledger.end(made.ending(Outcome.DONE))
    head = ledger.heads([HASH])[HASH]
    assert head.built_on({"cd": "first"})[0].commit == (commit := Commit(11, made.id))
    assert not head.built_on({"cd": "second"})
    ledger.acquire(claim(12))
    assert ledger.head(HASH).built_on({"cd": "first"})[0].commit == commit and ledger.is_current(HASH, commit)
    ledger.retire(HASH, 12)
    assert not ledger.head(HASH).variants and not ledger.is_current(HASH, commit)


def test_a_commit_counts_even_if_its_holder_died_before_the_marker(ledger):
    made = claim()
    ledger.acquire(made)
    ledger.end(made.ending(Outcome.DONE))
    marker = next(name for name in ledger.files.names("records/ab") if ".made." in name)
    ledger.files.remove(f"records/ab/{marker}")
    assert ledger.head(HASH).built_on({})[0].commit == Commit(1, made.id)


def test_finding_finished_steps_reads_no_record(tmp_path, monkeypatch):
    ledger = Ledger.open(str(tmp_path))
    claims = [claim(hash=os.urandom(32).hex()) for _ in range(300)]
    for made in claims:
        ledger.acquire(made)
        ledger.end(made.ending(Outcome.DONE))
    monkeypatch.setattr(ledger.files, "read", None)
    assert all(head.built_on({}) for head in ledger.heads(made.hash for made in claims).values())


def test_a_create_whose_reply_is_lost_still_wins(bucket, monkeypatch):
    ledger = Ledger.open(bucket)
    create = ledger.files._fs.pipe_file

    def lose_the_reply(*args, **kwargs):
        create(*args, **kwargs)
        raise OSError(errno.EINVAL, "the reply was lost")

    monkeypatch.setattr(ledger.files._fs, "pipe_file", lose_the_reply)
    assert ledger.acquire(claim())
    assert not ledger.acquire(claim())


def test_unreachable_records_are_waited_for_and_never_taken_for_missing(bucket, monkeypatch):
    ledger = Ledger.open(bucket)
    ledger.acquire(claim())
    listing, outages = ledger.files._fs.ls, [ConnectionError(), TimeoutError()]

    def flaky(*args, **kwargs):
        if outages:
            raise outages.pop()
        return listing(*args, **kwargs)

    monkeypatch.setattr(ledger.files._fs, "ls", flaky)
    assert ledger.heads([HASH])[HASH].attempt == 1


def test_a_bucket_that_ignores_preconditions_is_refused(bucket, monkeypatch):
    ledger = Ledger.open(bucket)
    write = ledger.files._fs.pipe_file
    monkeypatch.setattr(ledger.files._fs, "pipe_file", lambda path, data, mode=None: write(path, data))
    with pytest.raises(UsageError, match="create-if-absent"):
        ledger.prepare()


def test_a_lease_expires_by_the_observers_clock_once_the_pulse_stands_still():
    watch = LeaseWatch(claim())
    observations = [(None, 1000), (1, 1009), (2, 1018), (2, 1027), (2, 1029)]
    assert [bool(watch.observe(*seen)) for seen in observations] == [False, False, False, False, True]


def test_two_sets_of_records_never_write_in_one_folder_of_a_region(tmp_path):
    ours, theirs = (Ledger.open(str(tmp_path / name)) for name in ("ours", "theirs"))
    ours.prepare()
    theirs.prepare()
    shares = [each.region_root(str(tmp_path / "region")) for each in (ours, theirs, ours, theirs)]
    assert shares[0] == shares[2] == str(tmp_path / "region") != shares[1] == shares[3]
