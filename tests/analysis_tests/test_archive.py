import gzip
import math

import fsspec
import pytest

import analysis
from analysis import AnalysisError, Run, read_archive
from analysis.archive import json_lines
from analysis.archive.locations import Local
from analysis.archive.redact import redact, redact_text
from tests.analysis_tests.archives import history, write_run


def points(run, metric):
    curve = run.curves()[metric]
    return list(zip(curve.steps, curve.values, strict=True))


def logged(*rows, **fields):
    return Run("id", "name", rows=lambda: rows, **fields)


def test_a_store_is_read_in_its_runs_folder_alone(tmp_path):
    write_run(tmp_path / "runs", "member", history([1, 2]), {"adapter": {"rank": 64}})
    write_run(tmp_path / "train-0123456789ab", "an output that looks like a run")
    (run,) = read_archive(tmp_path)
    assert (run.name, run.config, run.final) == ("member", {"adapter.rank": 64}, {"train/loss": 2})


def test_an_archive_from_another_script_opens_without_a_manifest_or_a_summary(tmp_path):
    folder = tmp_path / "export" / "2026" / "old run"
    (folder / "files" / "nested").mkdir(parents=True)
    (folder / "files" / "nested" / "run_metadata.json").write_text("{}")
    (tmp_path / "canonical_runs_manifest.json").write_text("[]")
    (folder / "config.json").write_text('{"lr": {"value": 0.1, "desc": null}, "_wandb": {}}', "utf-8-sig")
    (folder / "history.jsonl").write_text('{"_step": 0, "a": {"b": "NaN"}}\r\n\r\n{"_step": 1, "c": 2}\r\n')
    (run,) = read_archive(tmp_path)
    assert (run.name, run.config, run.final["c"]) == ("old run", {"lr": 0.1}, 2)
    assert math.isnan(run.final["a.b"])


def test_an_archive_in_a_bucket_reads_like_a_local_one(tmp_path):
    write_run(tmp_path / "archive", "a", history([3, 2]))
    fsspec.filesystem("memory").put(str(tmp_path / "archive"), f"/{tmp_path.name}", recursive=True)
    (run,) = read_archive(f"memory://{tmp_path.name}")
    assert points(run, "train/loss") == [(0, 3), (1, 2)]


@pytest.mark.parametrize("state", ["running", "finished"])
def test_only_an_unfinished_history_may_be_cut_off(tmp_path, state):
    path = write_run(tmp_path, "a", history(range(5000)), state=state) / "history.jsonl.gz"
    path.write_bytes(path.read_bytes()[:-4000])
    (run,) = read_archive(tmp_path)
    if state == "running":
        assert 3000 < len(list(run.rows())) < 5000
    else:
        with pytest.raises(AnalysisError, match=r"history.jsonl.gz is damaged at line \d+"):
            run.curves()


def test_a_broken_row_is_named_by_file_and_line(tmp_path):
    path = write_run(tmp_path, "a", history([1])) / "history.jsonl.gz"
    path.write_bytes(gzip.compress(b'{"_step": 0}\n{oops}\n{"_step": 2}\n'))
    with pytest.raises(AnalysisError, match="damaged at line 2"):
        read_archive(tmp_path)[0].curves()


def test_the_training_step_is_preferred_to_the_count_of_calls():
    run = logged({"_step": 0, "train/global_step": 10, "loss": 1}, {"_step": 1, "eval": 5})
    assert (points(run, "loss"), points(run, "eval")) == ([(10, 1)], [(10, 5)])


def test_a_replayed_step_counts_once_with_its_last_value():
    run = logged(*history([1, 2, 3]), {"_step": 1, "train/loss": 20, "other": 0}, *history([30], steps=[2]))
    assert points(run, "train/loss") == [(0, 1), (1, 20), (2, 30)]


def test_text_and_media_are_not_metrics(tmp_path):
    row = {"_step": 0, "note": "hi", "gap": None, "image": {"_type": "image-file", "width": 8}, "loss": 1}
    write_run(tmp_path, "a", [row])
    (run,) = read_archive(tmp_path)
    assert list(run.curves()) == list(run.final) == ["loss"]


def test_system_samples_are_placed_between_the_steps_around_them():
    run = logged(
        *history([1, 1], steps=[0, 10]), system_rows=lambda: [{"_runtime": 5, "system.gpu.0.gpu": 97}]
    )
    assert points(run, "system/gpu.0.gpu") == [(2.5, 97)]


def test_dataframes_keep_nan_apart_from_missing(tmp_path):
    write_run(tmp_path, "a", [{"_step": 0, "x": math.nan}, {"_step": 1, "y": math.inf}], {"lr": 0.1})
    write_run(tmp_path, "results only", summary={"words": 7})
    runs, values = analysis.load(tmp_path)
    assert list(runs["name"]) == ["a", "results only"]
    assert (runs.loc[0, "config.lr"], runs.loc[1, "words"]) == (0.1, 7)
    assert (
        str(values[["run", "metric", "step", "value"]].values.tolist())
        == "[[0, 'x', 0.0, nan], [0, 'y', 1.0, inf]]"
    )


@pytest.mark.parametrize(
    "text, cleaned",
    [
        ("by a.b+c@lab.example.", "by [removed]."),
        ("https://me:hunter2@host/x", "https://[removed]@host/x"),
        ("export WANDB_API_KEY=" + "a1" * 20, "export WANDB_API_KEY=[removed]"),
        ('{"api_key": "abcdef123456789"}', '{"api_key": "[removed]"}'),
        ('["--hf-token", "abcdef123456789"]', '["--hf-token", "[removed]"]'),
        ("using hf_" + "x" * 34, "using [removed]"),
    ],
)
def test_secrets_are_removed_from_text(text, cleaned):
    assert redact_text(text) == cleaned


def test_what_only_looks_like_a_secret_stays():
    config = {
        "pad_token": "<pad>",
        "max_tokens": 5,
        "commit": "a1" * 20,
        "remote": "git@host.example:lab/repo.git",
        "model": "lab/model@v1.2",
        "code": "api_key = read_key_from_file2(path)",
    }
    assert redact(config | {"hub": {"token": "abc"}}) == config | {"hub": {"token": "[removed]"}}


def test_a_run_of_alike_rows_gives_the_same_curves_whatever_interrupts_it(tmp_path):
    odd = [{"a": "NaN"}, {"a": math.inf}, {"a": None}, {"b": True}, {"c": 1}, {"a": {"d": 1}}, {'"': 2}, {}]
    rows = [{"_step": n, "a": n / 3, "b": n} | (odd[n // 12] if n % 12 == 11 else {}) for n in range(96)]
    rows += [{"b": n, "_step": n, '"': 1} for n in range(90, 110)] + [{"_step": 110}]
    write_run(tmp_path, "a", rows)
    (run,) = read_archive(tmp_path)
    assert repr(run.curves()) == repr(logged(*run.rows()).curves())
    a, b = dict(points(run, "a")), dict(points(run, "b"))
    assert (a[10], a[23], 35 in a, b[47], len(b), points(run, "a.d")) == (
        10 / 3,
        math.inf,
        False,
        1,
        110,
        [(71, 1)],
    )


def test_bad_bytes_are_reported_at_their_line_unless_a_kill_cut_a_character(tmp_path):
    def read(data, complete):
        (path := tmp_path / "history.jsonl").write_bytes(b'{"loss": 1}\n' * 20_000 + data)
        return list(json_lines.read_rows(Local(), str(path), complete))

    cut = '{"note": "é'.encode()[:-1]
    assert len(read(cut, complete=False)) == 20_000
    for data, complete in ((cut, True), (b'{"note": "\xff"}\n{}\n', False)):
        with pytest.raises(AnalysisError, match="damaged at line 20001:"):
            read(data, complete)


def test_nan_is_read_with_a_msgspec_whose_errors_are_no_value_errors(tmp_path, monkeypatch):
    def refuse(_):
        raise pytest.importorskip("msgspec").MsgspecError

    monkeypatch.setattr(json_lines, "_row_parser", lambda: refuse)
    (path := tmp_path / "history.jsonl").write_text('{"loss": NaN}')
    rows = [json_lines.parse_json(path.read_bytes()), *json_lines.read_rows(Local(), str(path), True)]
    assert [str(row["loss"]) for row in rows] == ["nan", "nan"]
