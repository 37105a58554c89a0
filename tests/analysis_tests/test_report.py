import json
import math

import numpy as np
import pytest

from analysis import AnalysisError, Question, Rule, read_archive, write_report
from analysis.report.chart_data import page_data
from analysis.report.downsampling import collect_curves, downsample
from analysis.runs.metric_names import assign_tabs, guess_rule
from analysis.runs.run import Curve
from analysis.study.groups import make_study
from tests.analysis_tests.archives import history, write_run, write_sweep


def test_the_selection_records_what_was_used_and_why(tmp_path, cli):
    archive = write_sweep(tmp_path / "archive")
    write_run(archive, "pruned", history([1], "odd/metric"), {"lr": 1}, state="pruned")
    write_run(archive, "results only", config={"lr": 2}, summary={"words": 3})
    question = [archive, "--by", "lr", "--exclude", "lr=1e-6", "--minimize", "eval/val/loss"]
    assert cli("report", *question, "--out", "out/x.html").status == 0
    selection = json.loads((tmp_path / "out" / "x_selection.json").read_text())
    assert selection["groups"] == cli("rank", *question, "--json").json["groups"]
    assert selection["rule"] == {"minimize": "eval/val/loss"}
    assert [run["why"] for run in selection["left_out"]] == ["excluded by lr=1e-6"] * 2
    assert {run["name"] for run in selection["not_ranked"]} == {"pruned", "results only"}
    assert len(selection["used"]) == 8
    logged = {name for run in read_archive(archive) for name in run.curves()}
    assert {name for names in selection["tabs"].values() for name in names} == logged
    assert set(selection["metrics"]) == logged | {"words", "before/eval/val/dpo_accuracy"}


def test_a_report_does_not_depend_on_when_it_is_made_and_holds_no_secret(tmp_path):
    write_run(tmp_path / "archive", "a", history([1]), {"api_key": "k3y-material", "owner": "me@lab.example"})
    first, second = (
        write_report(read_archive(tmp_path / "archive"), tmp_path / f"{n}.html").page for n in "ab"
    )
    assert first.read_bytes() == second.read_bytes()
    assert b"k3y-material" not in first.read_bytes()
    assert b"me@lab.example" not in first.read_bytes()


def test_a_sweep_in_which_nothing_finished_still_gets_a_report(tmp_path):
    write_run(tmp_path / "archive", "a", history([1]), {"lr": 1}, state="failed")
    question = Question(by=("lr",), rule=Rule.of(maximize="eval/val/dpo_accuracy"))
    assert (
        write_report(read_archive(tmp_path / "archive"), tmp_path / "x.html", question).verdict.status
        == "none"
    )


def test_a_run_that_stopped_early_is_drawn_against_its_planned_end(tmp_path):
    for name, last, config, state in [
        ("whole", 100, {"lr": 1, "batch_size": 8, "seed": 0}, "finished"),
        ("sibling", 10, {"lr": 1, "batch_size": 8, "seed": 1}, "failed"),
        ("stated", 10, {"lr": 2, "batch_size": 8, "max_steps": 70}, "failed"),
        ("same batch", 10, {"lr": 3, "batch_size": 8}, "failed"),
        ("double batch", 10, {"lr": 4, "batch_size": 16}, "failed"),
    ]:
        write_run(tmp_path, name, history([2, 1], steps=[0, last]), config, state=state)
    study = make_study(read_archive(tmp_path), Question(by=("lr",)))
    data = page_data(study, collect_curves(study.runs), dict.fromkeys(study.groups, "red"))
    lengths = {run["name"]: run["length"] for run in data["runs"]}
    assert lengths == {"whole": 100, "sibling": 100, "stated": 70, "same batch": 100, "double batch": 50}


def test_a_history_that_an_export_lost_is_pointed_out(tmp_path):
    write_run(tmp_path / "archive", "a", summary={"_step": 99, "loss": "0.5", "fingerprints/val": "1234"})
    report = write_report(read_archive(tmp_path / "archive"), tmp_path / "x.html")
    assert [notice.kind for notice in report.notices] == ["no_history"]
    assert json.loads(report.selection.read_text())["groups"][0]["metrics"] == {"loss": 0.5}


def test_a_report_never_overwrites_the_file_that_describes_it(tmp_path, cli):
    write_run(tmp_path / "archive", "a", history([1]))
    with pytest.raises(AnalysisError, match=r"ends in \.html"):
        cli("report", "archive", "--out", "report.yaml")


def test_every_metric_is_in_one_tab_named_for_it():
    expected = {
        "Core DPO": ["eval/val/dpo_accuracy", "eval/val/loss", "train/loss"],
        "LM summary": ["lm_eval/loss", "lm_eval/paloma/macro_bpb"],
        "LM bpb": ["lm_eval/prose/bpb"],
        "paloma bpb": ["lm_eval/paloma/c4/bpb"],
        "paloma loss": ["lm_eval/paloma/c4/loss"],
        "Training": ["train/grad_norm"],
        "rollout": ["rollout/length"],
        "Other": ["mystery"],
        "Timing": ["lm_eval/total_time", "throughput/tokens_per_second"],
        "System": ["system/peak_memory"],
        "Sample sizes": ["eval/val/loss_stderr", "eval/val/pairs"],
    }
    assert list(assign_tabs([name for names in expected.values() for name in names]).items()) == list(
        expected.items()
    )


@pytest.mark.parametrize(
    "names, rule",
    [
        (
            "eval/test/dpo_accuracy eval/val/dpo_accuracy before/eval/val/loss",
            "highest eval/val/dpo_accuracy",
        ),
        (
            "train/accuracy train/loss lm_eval/a/loss eval/val/loss_stderr eval/val/loss",
            "lowest eval/val/loss",
        ),
        ("loss test_acc val_acc val_loss", "highest val_acc, then lowest val_loss"),
        ("words", "None"),
    ],
)
def test_a_guessed_rule_prefers_validation(names, rule):
    assert str(guess_rule(names.split())) == rule


@pytest.mark.parametrize("length", [101, 102, 199, 2000, 100_003])
def test_thinning_keeps_spikes_ends_and_non_finite_values(length):
    values = np.random.default_rng(0).normal(size=length)
    values[[length // 3, length // 2, length // 4, length // 5]] = 50, -50, math.nan, math.inf
    steps, _, packed = downsample(Curve(range(length), values, range(length)), 100)
    means, lows, highs, logged = packed.reshape(4, -1)
    assert 50 <= len(steps) <= 100
    np.testing.assert_array_equal(logged, values[steps.astype(int)])
    shorter, _, _ = downsample(Curve(range(length // 3), values[: length // 3], range(length // 3)), 100)
    assert set(steps[steps < length // 3]) <= set(shorter)
    assert (np.diff(steps) > 0).all()
    assert (steps[0], steps[-1], means[0], means[-1]) == (0, length - 1, values[0], values[-1])
    assert (np.nanmax(highs), np.nanmin(lows), np.isnan(means).sum(), np.isinf(means).sum()) == (
        50,
        -50,
        1,
        1,
    )


def test_a_section_is_labelled_by_what_differs_and_a_small_spread_is_not_zero(tmp_path, cli):
    shared = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "dropout": 0.05}
    for index, adapter in enumerate([None, shared | {"rank": 8}, shared | {"rank": 64}]):
        for seed in (0, 1):
            rows = history([index + 1 + seed * 0.00008 * 2**0.5])
            write_run(tmp_path / "archive", f"{index}-{seed}", rows, {"adapter": adapter, "seed": seed})
    labels = [group["label"] for group in cli("rank", "archive", "--by", "adapter", "--json").json["groups"]]
    assert labels == ["adapter=none", "adapter.rank=8", "adapter.rank=64"]
    assert "1.000 ± 8e-05" in cli("rank", "archive", "--by", "adapter").out
