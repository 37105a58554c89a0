"""Logs and histories of any length are read and published in blocks."""

import gzip
import json
import math
import random
import sys
import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import pytest

from analysis import read_archive
from executor.api import logs
from executor.errors import StoreError
from executor.store import appended
from executor.store.launches import Launch, Member, record_launch
from executor.store.ledger import Ledger
from executor.tracking.publish import refresh_runs
from executor.tracking.uploader import Uploader
from executor.worker.history import History
from stepwell_common import secrets
from tests.store_tests.attempts import Attempt
from tests.store_tests.shelf import Shelf

FACTS = {"provenance": {"sources": {}}}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(appended, "BLOCK_BYTES", 100)
    monkeypatch.setattr(logs, "BLOCK_BYTES", 100)
    monkeypatch.setattr(logs, "_LONGEST_LINE", 300)
    monkeypatch.setattr("executor.tracking.histories._MAX_BYTES_HELD", 200)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def published(shelf, claims):
    member = Member("run", {}, [claim.hash for claim in claims])
    record_launch(shelf.ledger, Launch("run", {}, [member]))
    refresh_runs(shelf.ledger)
    return shelf.files.local(f"runs/{member.id}")


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(12))
def test_a_run_has_its_steps_rows_in_order_however_they_were_logged(tmp_path, small_blocks, seed):
    shelf, dice, claims, expected, finals = Shelf(tmp_path), random.Random(seed), [], [], {}
    for name in "abc"[: 1 + seed % 3]:
        steps = dice.choices(range(30), k=dice.choice([2, 60]))
        steps = sorted(steps) if dice.random() < 0.5 else steps
        rows = [{"_step": step, "_runtime": dice.random(), f"{name}/loss": dice.random()} for step in steps]
        claims.append(shelf.make(name, **FACTS))
        shelf.files.write(claims[-1].history, as_lines(rows) + b'{"_step": 31, "cut o')
        expected, finals = expected + rows, finals | rows[-1]
    expected.sort(key=lambda row: row["_step"])
    run = published(shelf, claims)
    assert gzip.decompress((run / "history.jsonl.gz").read_bytes()) == as_lines(expected)
    clocks = {name: expected[-1][name] for name in ("_step", "_runtime")}
    assert json.loads((run / "summary.json").read_text()) == finals | clocks


@pytest.mark.parametrize("order", [1, -1])
def test_publishing_and_resuming_a_longer_history_takes_no_more_memory(tmp_path, monkeypatch, order):
    monkeypatch.setattr(appended, "BLOCK_BYTES", 2**14)

    def peak(count):
        shelf = Shelf(tmp_path / str(count))
        claim = shelf.make("train", **FACTS)
        rows = [{"_step": step, "_runtime": 0, "loss": 1 / (step + 1)} for step in range(count)]
        shelf.files.write(claim.history, as_lines(rows[::order]))
        resumed = History(str(tmp_path / f"resumed{count}"))
        return peak_bytes(
            lambda: (
                published(shelf, [claim]),
                resumed.restore(appended.read_rows(shelf.files, claim.history)),
            )
        )

    assert peak(12_000) < 1.3 * peak(4000)


@pytest.mark.parametrize("line", [b"", b"\0" * 9, b'{"_st{"_step": 4}', b"\xff", b"7", b'{"a": 1}'])
def test_a_damaged_line_of_a_history_is_named(tmp_path, small_blocks, line):
    claim = (shelf := Shelf(tmp_path)).make("train", **FACTS)
    rows = as_lines({"_step": step, "loss": 0.5} for step in range(9))
    shelf.files.write(claim.history, rows + line + b"\n" + rows)
    with pytest.raises(StoreError, match=r"history\.jsonl is damaged at line 10\. Delete"):
        published(shelf, [claim])


def test_an_integer_that_no_float_holds_counts_as_infinite(tmp_path, stepwell):
    (attempt := Attempt(Ledger.open(str(tmp_path / "running")))).ctx.log({"loss": 10**400})
    assert attempt.ctx.status.loss == math.inf
    claim = (shelf := Shelf(tmp_path / "outputs")).make("train", **FACTS)
    shelf.files.write(claim.history, as_lines({"_step": n, "loss": 1, "big": -(10**400)} for n in range(12)))
    assert set(read_archive(published(shelf, [claim]))[0].curves()["big"].values) == {-math.inf}
    assert stepwell("rank", shelf.files.root, "--minimize", "loss", "--json").json["used"]


def test_the_uploader_parses_only_the_new_rows_of_a_running_step(tmp_path, monkeypatch):
    def poll():
        parsed.clear()
        uploader.sync(last=False)
        return len(parsed)

    def log(attempt, steps, loss):
        for step in steps:
            attempt.ctx.log({"loss": loss}, step)

    parsed, sent, parse = [], [], appended.history_rows
    monkeypatch.setattr(appended, "history_rows", lambda data: parsed.extend(rows := parse(data)) or rows)
    run = Mock(tags=[], summary={}, offline=True, log=lambda row, step, commit: sent.append(step))
    monkeypatch.setitem(sys.modules, "wandb", Mock(init=lambda **_: run))
    first = Attempt(ledger := Ledger.open(str(tmp_path)))
    facts, claim = {"accelerator": None, "config": {"lr": 1}}, Ledger.claim
    monkeypatch.setattr(Ledger, "claim", lambda *of: (it := claim(*of)) and replace(it, provenance=facts))
    uploader = Uploader(str(tmp_path), "project")
    uploader.steps[first.claim.hash] = "train", None
    log(first, range(4), 3)
    with first.ctx.checkpoint(3):
        pass
    assert poll() and sent == [0, 1, 2] and not poll()
    log(first, [4, 5], 2)
    assert (poll(), run.summary["loss"], run.summary["global_step"]) == (2, 2, 5)
    log(Attempt(ledger), [4], 1)
    assert poll() and (sent, run.summary["loss"], run.summary["global_step"]) == ([0, 1, 2], 1, 4)


def test_each_row_can_be_read_at_once_and_a_resume_keeps_those_before_the_checkpoint(tmp_path):
    def losses(attempt):
        return [row.get("loss") for row in appended.read_history(ledger.files, attempt.claim.history)]

    first = Attempt(ledger := Ledger.open(str(tmp_path)))
    for loss in (3, 2.5):
        first.ctx.log({"loss": loss})
    with first.ctx.checkpoint(2) as folder:
        (folder / "state").write_text("state")
    first.ctx.log({"loss": math.inf})
    assert losses(first) == [3, 2.5, math.inf]
    second = Attempt(ledger)
    second.ctx.log({"loss": 1})
    assert losses(second) == [3, 2.5, 1]


@pytest.mark.parametrize("value", [1, -0.0, 1e-7, 1e22, 10**400, math.nan, -math.inf, True, None, "text"])
def test_a_row_is_written_as_json_writes_it(tmp_path, value):
    history = History(str(tmp_path / "history.jsonl"))
    rows = [history.append({'top 1%s "é"': value}, step) for step in (0, 1)]
    assert (tmp_path / "history.jsonl").read_bytes() == as_lines(rows)


def test_a_name_that_turns_out_to_hold_a_secret_is_masked_from_then_on():
    history, metrics = History(None), {"score/q7Zr2mXw9kLp": 1}
    assert "score/q7Zr2mXw9kLp" in history.append(metrics, 0)
    secrets.remember_values(["q7Zr2mXw9kLp"])
    assert f"score/{secrets.MASK}" in history.append(metrics, 1)


@pytest.mark.parametrize(
    "text, shown",
    [
        ("", ""),
        ("naïve é\r\n" * 99, "naïve é\n" * 99),
        ("é" * 999, "é" * 999 + "\n"),
        ("word " * 300 + "\nend", "word " * 300 + "\nend\n"),
        ("start\n" + "".join(f"{n}%\r" for n in range(400)) + "\n\x1b[0m", "start\n399%\n\\x1b[0m\n"),
    ],
    ids=["empty", "lines", "one word", "one line", "a progress bar"],
)
def test_a_log_is_printed_the_same_wherever_its_blocks_end(tmp_path, small_blocks, stepwell, text, shown):
    shelf = Shelf(tmp_path / "outputs")
    claim = shelf.make("train")
    shelf.files.write(claim.log, text.encode())
    words = ["logs", claim.hash[:12], "--store", shelf.files.root]
    assert stepwell(*words).out.partition("\n")[2] == f"{shown}--- done\n"
    assert stepwell(*words, "--json").json == {"logs": [{"attempt": 1, "log": text}]}
    assert max(len(chunk.text) for chunk in logs.read_logs(shelf.ledger, claim.hash, False)) < 500


@pytest.mark.parametrize("service", ["bucket", "gcs_bucket"])
def test_a_file_in_a_bucket_is_written_and_read_in_blocks(service, request, monkeypatch):
    files = Ledger.open(request.getfixturevalue(service)).files
    monkeypatch.setattr(appended, "_BUCKET_BLOCK_BYTES", 4)
    monkeypatch.setattr("executor.store.bucket._LARGEST_WRITE_BYTES", 8)
    for data in (b"", b"12345678", b"1234567890"):
        files.write_blocks("log.txt", [data[:3], data[3:]])
        assert b"".join(appended.read_blocks(files, "log.txt")) == data
        assert b"".join(appended.read_blocks(files, "log.txt", len(data))) == b""
    assert list(appended.read_blocks(files, "missing.txt")) == []
