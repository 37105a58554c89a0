"""Grouping, the verdict and the notices, as `stepwell rank` shows them."""

import math

import pytest

from analysis import AnalysisError
from analysis.study.question import read_sources
from tests.analysis_tests.archives import history, write_run

ACCURACY = "eval/val/dpo_accuracy"


@pytest.fixture
def add(tmp_path):
    def add(name, accuracy, config, summary=None, root="archive", steps=100, **metadata):
        final = {"eval/val/pairs": 5000, "fingerprints/val": "abc"} | (summary or {})
        final = {key: value for key, value in final.items() if value is not None}
        write_run(tmp_path / root, name, history([accuracy], ACCURACY, [steps]), config, final, **metadata)

    return add


@pytest.fixture
def grid(add):
    def grid(accuracies, summary=None):
        for lr, values in accuracies.items():
            for seed, value in enumerate(values):
                add(f"lr{lr}_seed{seed}", value, {"lr": lr, "seed": seed}, summary)

    return grid


@pytest.fixture
def rank(cli):
    return lambda *more: cli("rank", "archive", "--by", "lr", "--maximize", ACCURACY, "--json", *more).json


def kinds(ranking):
    return {notice["kind"]: notice["text"] for notice in ranking["notices"]}


def test_groups_come_best_first_with_their_key_count_and_means(grid, rank):
    grid({1e-6: [0.6, 0.7], 1e-5: [0.8, 0.9]})
    ranking = rank()
    found = [(group["key"], group["runs"], group["metrics"][ACCURACY]) for group in ranking["groups"]]
    assert found == [({"lr": 1e-5}, 2, pytest.approx(0.85)), ({"lr": 1e-6}, 2, pytest.approx(0.65))]
    assert ranking["notices"] == []


@pytest.mark.parametrize(
    "accuracies, summary, status",
    [
        ({1: [0.90, 0.91], 2: [0.80, 0.81]}, {}, "decided"),
        ({1: [0.90, 0.91], 2: [0.80, 0.81]}, {"eval/val/pairs": 30}, "undecided"),
        ({1: [1.0, 1.0], 2: [29 / 30, 29 / 30]}, {"eval/val/pairs": 30}, "undecided"),
        ({1: [0.95, 0.86], 2: [0.85, 0.76]}, {}, "undecided"),
        ({1: [0.90, 0.90], 2: [0.80, 0.80], 3: [0.95, 0.55]}, {}, "undecided"),
        ({1: [0.90, 0.91], 2: [0.80, 0.81]}, {"eval/val/pairs": None}, "likely"),
        (
            {1: [0.90, 0.91], 2: [0.80, 0.81]},
            {"eval/val/pairs": None, f"{ACCURACY}_stderr": 0.1},
            "undecided",
        ),
        ({1: [0.90, 0.91], 2: [0.80, 0.81]}, {"fingerprints/val": None}, "likely"),
        ({1: [0.90], 2: [0.80]}, {}, "likely"),
        ({1: [0.90], 2: [0.80]}, {"eval/val/pairs": None}, "undecided"),
        ({1: [0.90, 0.91]}, {}, "none"),
    ],
)
def test_a_lead_is_decided_only_beyond_both_kinds_of_noise(grid, rank, accuracies, summary, status):
    grid(accuracies, summary)
    assert rank()["verdict"]["status"] == status


@pytest.mark.parametrize(
    "other", [{"fingerprints/val": "xyz"}, {"fingerprints/val": None, "eval/val/pairs": 40}]
)
def test_groups_evaluated_on_different_data_have_no_winner(add, rank, other):
    add("a", 0.996, {"lr": 1})
    add("b", 0.848, {"lr": 2}, other)
    ranking = rank()
    assert ranking["verdict"]["status"] == "incomparable"
    assert "'val'" in kinds(ranking)["different_data"]


def test_without_fingerprints_it_cannot_tell_and_names_suspect_keys(add, rank):
    add("a", 0.9, {"lr": 1, "val_data": "x.jsonl"}, {"fingerprints/val": None})
    add("b", 0.8, {"lr": 2, "val_data": "y.jsonl"}, {"fingerprints/val": None})
    assert "val_data" in kinds(rank())["unknown_data"]


@pytest.mark.parametrize("state", ["pruned", "failed", "crashed", "running"])
def test_an_unfinished_runs_last_value_is_never_ranked(grid, add, rank, state):
    grid({1: [0.7, 0.7], 2: [0.6]})
    add("half", 0.99, {"lr": 2, "seed": 1}, state=state)
    add("alone", 0.99, {"lr": 3, "seed": 0}, state=state)
    ranking = rank()
    assert [(g["key"]["lr"], g["runs"], g["metrics"][ACCURACY]) for g in ranking["groups"]] == [
        (1, 2, 0.7),
        (2, 1, 0.6),
    ]
    assert {run["name"] for run in ranking["not_ranked"]} == {"half", "alone"}
    assert {"unfinished", "seeds"} == set(kinds(ranking))


def test_a_diverged_seed_puts_its_group_last(grid, rank):
    grid({1: [0.99, math.nan], 2: [0.6, 0.6]})
    ranking = rank()
    assert [group["metrics"][ACCURACY] for group in ranking["groups"]] == [0.6, "NaN"]
    assert "non_finite" in kinds(ranking)


def test_a_probe_is_split_from_its_group_and_the_key_is_named(grid, add, rank):
    grid({1: [0.8, 0.8]})
    add("probe", 0.5, {"lr": 1, "seed": 0, "steps": 10}, steps=10)
    ranking = rank()
    assert [(g["key"], g["runs"]) for g in ranking["groups"]] == [
        ({"lr": 1, "steps": None}, 2),
        ({"lr": 1, "steps": 10}, 1),
    ]
    assert "steps" in kinds(ranking)["split"]
    assert "probe ends at step 10" in kinds(ranking)["shorter"]
    assert [group["runs"] for group in rank("--ignore", "steps")["groups"]] == [3]


def test_a_quarter_of_the_steps_at_four_times_the_batch_is_not_shorter(add, rank):
    add("a", 0.8, {"lr": 1, "batch_size": 64}, steps=1700)
    add("b", 0.8, {"lr": 2, "batch_size": 256}, steps=425)
    assert "shorter" not in kinds(rank())


@pytest.mark.parametrize("digest", ["code", "inputs"])
def test_an_older_version_is_split_off_and_called_older(add, rank, digest):
    add("new", 0.9, {"lr": 1, "seed": 0}, created_at="2026-02-01", **{digest: "b" * 64})
    add("old", 0.8, {"lr": 1, "seed": 1}, created_at="2026-01-01", **{digest: "a" * 64})
    labels = [group["label"] for group in rank()["groups"]]
    assert labels == [f"lr=1, {digest} version bbbbbbb", f"lr=1, {digest} version aaaaaaa (older)"]
    assert [group["runs"] for group in rank("--ignore", digest)["groups"]] == [2]


def test_seeds_labels_and_ways_of_running_split_nothing(add, rank):
    for i, lr in enumerate([1, 1.0]):
        running = {"resources": {"accelerator": f"v5p-{i}"}, "micro_batch_size": i, "output_dir": f"out/{i}"}
        add(
            f"r{i}", 0.8, {"lr": lr, "data_seed": i, "trainer": {"seed": i, "id": i}, "run_name": i} | running
        )
    assert [group["runs"] for group in rank()["groups"]] == [2]


def test_a_models_name_is_a_setting(add, rank):
    for name in "ab":
        add(name, 0.8, {"lr": 1, "model": {"name": name}})
    assert [group["runs"] for group in rank()["groups"]] == [1, 1]


def test_runs_without_a_config_are_not_taken_for_seeds(add, cli):
    add("a", 0.9, {})
    add("b", 0.8, {})
    add("c", 0.7, {"lr": 1})
    assert [group["label"] for group in cli("rank", "archive", "--json").json["groups"]] == ["a", "b", "c"]


def test_a_run_that_is_in_two_archives_counts_once(add, cli):
    add("a", 0.9, {"lr": 1})
    add("a", 0.9, {"lr": 1}, root="copy")
    assert [group["runs"] for group in cli("rank", "archive", "copy", "--json").json["groups"]] == [1]


def test_the_same_steps_under_two_names_count_once(tmp_path, cli):
    steps = [{"function": "train", "hash": "t"}, {"function": "export", "hash": "e"}]
    for name, count in {"member": 1, "launch": 2}.items():
        write_run(
            tmp_path / "store", name, history([0.9], ACCURACY), {"lr": 1}, steps=steps[:count], code=name
        )
    ranking = cli("rank", "store", "--json").json
    assert [group["runs"] for group in ranking["groups"]] == [1]
    assert [run["why"] for run in ranking["left_out"]] == ["the same work as launch in store"]


def test_of_two_copies_the_one_that_matches_the_other_seeds_is_kept(tmp_path, cli):
    for name, seed, hashes in [("launch", 0, "ae"), ("member0", 0, "a"), ("member2", 2, "b")]:
        about = {"steps": [{"hash": hashed} for hashed in hashes], "code": name[:6]}
        write_run(tmp_path / "store", name, history([0.9], ACCURACY), {"lr": 1, "seed": seed}, **about)
    assert [group["runs"] for group in cli("rank", "store", "--json").json["groups"]] == [2]


def test_a_stale_run_is_left_out(grid, add, rank):
    grid({1: [0.8]})
    add("before", 0.99, {"lr": 2}, state="stale")
    assert [run["name"] for run in rank()["left_out"]] == ["before"]


def test_a_metric_that_the_summary_lacks_comes_from_the_history(tmp_path, rank):
    folder = write_run(tmp_path / "archive", "a", history([0.9, 0.7], ACCURACY), {"lr": 1})
    (folder / "summary.json").write_text(f'{{"{ACCURACY}": {{"max": 0.9}}}}')
    assert rank()["groups"][0]["metrics"][ACCURACY] == 0.7


@pytest.mark.parametrize(
    "arguments, names",
    [
        (["--where", "lr=0.00001"], "ab"),
        (["--where", "lr=1e-5", "--where", "seed!=0"], "b"),
        (["--where", "lr=1e-5,2e-5"], "abc"),
        (["--where", "lr>1e-5"], "c"),
        (["--where", "tag=debug"], "b"),
        (["--where", "adapter=null"], "ab"),
        (["--where", "note=007"], "a"),
        (["--exclude", "[ab]"], "c"),
        (["--exclude", "seed=1", "--exclude", "adapter.rank=8"], "a"),
    ],
)
def test_filters_read_text_by_the_kind_of_value(add, rank, arguments, names):
    add("a", 0.8, {"lr": 1e-5, "seed": 0, "adapter": None, "note": "007"})
    add("b", 0.8, {"lr": 1e-5, "seed": 1, "adapter": None, "note": "7"}, tags=["x", "debug"])
    add("c", 0.8, {"lr": 2e-5, "seed": 0, "adapter": {"rank": 8}, "name": "a"})
    assert sorted(run["name"] for run in rank(*arguments)["used"]) == list(names)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["archive", "--maximize", "eval/val/dpo_acuracy"], f"Did you mean '{ACCURACY}'"),
        (["archive", "--maximize", "dpo_accuracy"], f"Did you mean '{ACCURACY}'"),
        (["archive", "--by", "sed"], "Did you mean 'seed'"),
        (["archive", "--exclude", "lrr=1"], "Did you mean 'lr'"),
        (["archive", "--where", "lr=5"], "No run is left"),
        (["archive", "--where", "lr>big"], "needs a number"),
        (["nowhere"], "does not exist"),
    ],
)
def test_a_slip_is_named_with_its_fix(grid, cli, arguments, message):
    grid({1: [0.8]})
    with pytest.raises(AnalysisError, match=message):
        cli("rank", *arguments)


def test_a_name_cannot_steer_the_terminal(add, cli):
    add("a", 0.8, {"lr": "\x1b[2J\n[bold]"})
    assert "lr=\\x1b[2J\\n[bold]" in cli("rank", "archive", "--by", "lr").out


REPORT_FILE = """\
sources:
  new: ../archive
  old:
    path: ../old
    metrics: {eval/*: eval/val/*, eval/acc: eval/val/dpo_accuracy}
    config: {optimizer.learning_rate: lr}
    step_offset: 1
select: {maximize: eval/val/dpo_accuracy}
exclude: [{lr: 3e-6, seed: 1}]
groups:
  Full DPO: {source: old}
  LoRA at 10× the rate: {source: new, where: {lr: 5e-6}}
  best LoRA: {source: new, best: yes}
"""


@pytest.fixture
def report_file(tmp_path, grid):
    grid({5e-6: [0.90, 0.91], 3e-6: [0.7, 0.7]})
    rows = [{"_step": 99, "eval/acc": 0.6, "eval/loss": 0.4}]
    write_run(tmp_path / "old", "full", rows, {"optimizer": {"learning_rate": 5e-7}})
    (tmp_path / "reports").mkdir()
    return tmp_path / "reports" / "r.yaml"


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_report_file_lines_old_runs_up_with_new_ones(report_file, cli, encoding, newline):
    report_file.write_text(REPORT_FILE, encoding, newline=newline)
    ranking = cli("rank", report_file, "--json").json
    found = [(group["label"], group["metrics"][ACCURACY]) for group in ranking["groups"]]
    assert found == [("LoRA at 10× the rate", 0.905), ("best LoRA", 0.905), ("Full DPO", 0.6)]
    assert "ahead of Full DPO" in ranking["verdict"]["detail"]  # and not tied with itself
    assert [run["why"] for run in ranking["left_out"]] == [
        "not the best of 'best LoRA'",
        "excluded by lr=3e-6 and seed=1",
    ]

    refreshed = []
    old = read_sources([report_file], refreshed.append)[0][-1]
    assert (old.config, list(old.curves()["eval/val/loss"].steps)) == ({"lr": 5e-7}, [100])
    assert [source.rpartition("/")[2] for source in refreshed] == ["archive", "old"]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("select:", "selct:", "line 8: the file has the unknown key 'selct'. Did you mean 'select'"),
        ("best LoRA:", "Full DPO:", "line 13: 'Full DPO' is already set on line 11"),
        ("{source: old}", "{source: olde}", "line 11: no source is called 'olde'"),
        ("eval/acc:", "eval/ac:", "line 5: .* Did you mean 'eval/acc'"),
        ("step_offset: 1", "step_offset: one", "line 7: step_offset must be a number"),
        ("step_offset: 1", "step_offset: 1%", "line 7: step_offset must be a number"),
        ("step_offset: 1", "step: tokens", "line 7: no run of this source logged 'tokens'"),
        ("../archive", "../archiv", "line 2: .* does not exist"),
        ("lr: 5e-6", "lr: 6e-6", "'LoRA at 10× the rate' is empty"),
        ("  new:", "\tnew:", "line 2: not valid YAML"),
    ],
)
def test_a_slip_in_a_report_file_is_named_by_its_line(report_file, cli, old, new, message):
    report_file.write_text(REPORT_FILE.replace(old, new), "utf-8")
    with pytest.raises(AnalysisError, match=message):
        cli("rank", report_file)


def test_no_lead_is_called_within_a_noise_that_is_unknown(grid, rank):
    grid({1: [0.9], 2: [0.1]}, {"eval/val/pairs": None})
    ranking = rank()
    assert ranking["groups"][1]["within_noise"] is None
    assert ranking["verdict"]["status"] == "undecided"
    assert ranking["verdict"]["headline"].endswith("the noise is unknown")


def test_seeds_that_different_scripts_saved_are_one_group(add, rank):
    add("a", 0.8, {"lr": 1e-5, "seed": 0, "logdir": "a", "label": "first"})
    add("b", 0.6, {"lr": "1e-5", "seed": 1, "logdir": "b", "label": "again"}, state="COMPLETED")
    (group,) = rank()["groups"]
    assert (group["runs"], group["metrics"][ACCURACY]) == (2, pytest.approx(0.7))


@pytest.mark.parametrize(
    "lr, script, notices",
    [
        (1, {"train": "t", "export": "e"}, set()),
        (2, {"train": "t", "export": "e"}, {"seeds"}),
        (2, {"train": "edited", "export": "e"}, {"seeds", "code"}),
        (1, {"clean": "c", "train": "t"}, {"seeds", "split"}),
    ],
)
def test_steps_that_only_some_runs_end_with_are_no_other_version_of_the_code(
    tmp_path, rank, lr, script, notices
):
    def add(seed, lr, codes, version):
        steps = [{"function": name, "hash": f"{seed}{name}", "code": code} for name, code in codes.items()]
        rows, config = history([0.9], ACCURACY), {"lr": lr, "seed": seed}
        write_run(
            tmp_path / "archive",
            f"{seed}",
            rows,
            config,
            {"fingerprints/val": "a"},
            steps=steps,
            code=version,
        )

    add(0, 1, {"train": "t"}, "sweep")
    add(1, 1, {"train": "t"} | ({"export": "e"} if "export" in script else {}), "sweep")
    add(2, lr, script, "script")
    assert set(kinds(rank())) == notices
