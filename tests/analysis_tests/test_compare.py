import math
from pathlib import Path

import pytest

from analysis import AnalysisError
from tests.analysis_tests.archives import history, write_run

GATES = """\
gates:
  - {metric: throughput/tokens, take: mean, up_at_least: 10%, from_step: 1}
  - {metric: train/loss, take: area, within: 5%}
  - {metric: system/memory, take: max, up_at_most: 5%}
"""


def rows(speed=100, loss=1.0, memory=8.0, steps=20, jitter=0, every=1):
    return [
        {
            "_step": step,
            "throughput/tokens": (speed + jitter * (-1) ** step) if step else 1,  # the first step compiles
            "train/loss": loss * (1 - step / 50),
            "system/memory": memory if step == 4 else 5,
        }
        for step in range(0, steps + 1, every)
    ]


def test_compare_says_what_is_identical_and_where_the_rest_first_parts(tmp_path, cli):
    a = [{"_step": s, "same": [1, math.nan, 3][s], "drifts": 0.3, "sparse": 1, "ours": 1} for s in range(3)]
    b = [{"_step": s, "same": [1, math.nan, 3][s], "drifts": [0.3, 0.1 + 0.2, 0.5][s]} for s in range(3)]
    write_run(tmp_path / "outputs", "a", a, {"lr": 1, "opt": {"b": 1}}, {"words": 5})
    write_run(
        tmp_path / "outputs", "b", [*b[:2], b[2] | {"sparse": 1}], {"lr": 1.0, "opt": {"b": 2}}, {"words": 6}
    )
    result = cli("compare", "a", "b", "--json")
    assert result.status == 0
    found = result.json
    assert (found["identical"], found["identical_where_shared"], found["only_a"]) == (
        ["same"],
        ["sparse"],
        ["ours"],
    )
    assert found["parted"]["drifts"] == {"step": 1, "a": 0.3, "b": 0.1 + 0.2, "largest": 0.2}
    assert list(found["parted"]) == ["drifts", "words"]
    assert found["config"] == {"opt.b": {"a": 1, "b": 2}}
    text = cli("compare", "outputs/a", "outputs:b").out
    assert "first diverge at step 1, in drifts" in text
    assert "0.30000000000000004" in text


def test_runs_that_differ_only_in_timing_are_called_identical(tmp_path, cli):
    a, b = write_run(tmp_path, "a", rows()), write_run(tmp_path, "b", rows(speed=120))
    assert "Identical in 1 shared metric; only timing and memory differ" in cli("compare", a, b).out


@pytest.mark.parametrize(
    "candidate, state, statuses, exit_status",
    [
        (rows(speed=110, loss=1.04, memory=8.4), "finished", "pass pass pass", 0),
        (rows(speed=120, every=2), "finished", "pass pass pass", 0),
        (rows(speed=109), "finished", "fail pass pass", 1),
        (rows(speed=120, loss=0.9), "finished", "pass fail pass", 1),
        (rows(speed=120, memory=8.5), "finished", "pass pass fail", 1),
        (rows(speed=120, loss=math.nan), "finished", "pass fail pass", 1),
        (rows(speed=112, jitter=20), "finished", "inconclusive pass pass", 3),
        (rows(speed=112, jitter=20, memory=9), "finished", "inconclusive pass fail", 1),
        (rows(speed=120, steps=10), "finished", "inconclusive inconclusive inconclusive", 3),
        (rows(speed=120), "crashed", "inconclusive inconclusive inconclusive", 3),
        (history([1 - step / 50 for step in range(21)]), "finished", "inconclusive pass inconclusive", 3),
    ],
)
def test_gates_answer_with_the_exit_status_to_match(tmp_path, cli, candidate, state, statuses, exit_status):
    a, b = write_run(tmp_path, "a", rows()), write_run(tmp_path, "b", candidate, state=state)
    Path("gates.yaml").write_text(GATES)
    result = cli("compare", a, b, "--gates", "gates.yaml", "--json")
    assert [gate["status"] for gate in result.json["gates"]] == statuses.split()
    assert (result.status, result.json["verdict"]) == (
        exit_status,
        {0: "pass", 1: "fail", 3: "inconclusive"}[exit_status],
    )


def test_a_gate_on_different_validation_data_is_inconclusive(tmp_path, cli):
    a, b = (
        write_run(tmp_path, n, history([1], "eval/val/loss"), summary={"fingerprints/val": n}) for n in "ab"
    )
    Path("gates.yaml").write_text("- {metric: eval/val/loss, within: 1%}")
    assert cli("compare", a, b, "--gates", "gates.yaml").status == 3


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("within: 5%", "within: 0.05", "line 3: expected a number such as 2.5%"),
        ("within: 5%", "withn: 5%", "line 3: .* Did you mean 'within'"),
        (", within: 5%", "", "line 3: a gate needs"),
        ("take: max", "take: peak", "line 4: take cannot be 'peak'"),
        ("train/loss", "train/los", "Did you mean 'train/loss'"),
        (GATES, "gates: []", "no gates"),
    ],
)
def test_a_wrong_gates_file_is_refused_and_never_passes(tmp_path, cli, old, new, message):
    run = write_run(tmp_path, "a", rows())
    Path("gates.yaml").write_text(GATES.replace(old, new))
    with pytest.raises(AnalysisError, match=message):
        cli("compare", run, run, "--gates", "gates.yaml")


def test_a_name_must_pick_exactly_one_run(tmp_path, cli):
    for folder in ("x1", "x2"):
        write_run(tmp_path / "archive", "twin", rows(), folder=folder)
    for reference, message in {
        "archive": "holds 2 runs",
        "archive:twin": "x1, x2",
        "archive:twim": "'twin'",
    }.items():
        with pytest.raises(AnalysisError, match=message):
            cli("compare", reference, "archive:x1")


def test_history_files_are_compared_without_an_archive(cli):
    Path("a.csv").write_text("step,loss\n0,1\n1,0.5\n")
    Path("b.jsonl").write_text('{"step": 0, "loss": 1}\n{"step": 1, "loss": 0.5}\n')
    assert cli("compare", "a.csv", "b.jsonl", "--json").json["identical"] == ["loss"]
