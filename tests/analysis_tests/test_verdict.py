"""The verdict on runs with per-example values, and on ties and the edges of a range."""

import json
import math
import random
import re
import runpy
from pathlib import Path

import pytest

from analysis import AnalysisError, read_archive
from analysis.study.students_t import t_critical
from executor import run, step
from tests.analysis_tests.archives import write_run

ACCURACY, LOSS = "eval/val/dpo_accuracy", "eval/val/loss"
SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "scripts/simulate_verdicts.py"))


@pytest.fixture
def add(tmp_path):
    def add(lr, seed, rows=(), root="archive", **summary):
        for metric in {name for row in rows for name in row} - {"id", "text", "weight"}:
            weights = [row.get("weight", 1) for row in rows]
            mean = sum(w * row[metric] for w, row in zip(weights, rows, strict=True)) / sum(weights)
            summary.setdefault(metric, mean)
        folder = write_run(tmp_path / root, f"lr{lr}_seed{seed}", [], {"lr": lr, "seed": seed}, summary)
        if rows:
            (folder / "per_example.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return folder

    return add


@pytest.fixture
def verdict(cli):
    return lambda *rule: cli("rank", "archive", *(rule or ("--minimize", LOSS)), "--json").json["verdict"]


def losses(shift, seed, size=40, jitter=0.02):
    """Examples whose difficulty varies far more than any two runs do, each run's in its own order."""
    noise = random.Random(f"{shift}/{seed}")
    rows = [{"id": n, LOSS: n % 10 / 5 + shift + noise.gauss(0, jitter)} for n in range(size)]
    return noise.sample(rows, size)


def test_a_tie_is_judged_on_the_metric_that_broke_it(add, verdict):
    for lr, loss in {1: 0.53, 2: 0.20}.items():
        for seed in range(3):
            final = {ACCURACY: 1, LOSS: loss + seed / 100, f"{LOSS}_stderr": 0.03, "eval/val/pairs": 30}
            add(lr, seed, **final, **{"fingerprints/val": "a"})
    found = verdict("--maximize", ACCURACY, "--then-minimize", LOSS)
    assert (found["status"], found["headline"]) == ("decided", "lr=2 wins, by more than noise")
    assert f"Noise in {LOSS}" in found["detail"]


def test_a_lead_that_the_examples_spread_hides_is_decided_in_pairs(add, verdict, tmp_path):
    known = {f"{LOSS}_stderr": 0.09, "fingerprints/val": "a"}
    for lr, seed in [(1, 0), (1, 1), (2, 0), (2, 1)]:
        add(lr, seed, losses(lr / 20, seed), **known)
    assert verdict()["status"] == "decided"
    assert "40 validation examples compared in pairs" in verdict()["detail"]
    (tmp_path / "archive/lr2_seed1/per_example.jsonl").unlink()
    assert verdict()["status"] == "undecided"
    assert "Some runs of lr=2 have no per-example values" in verdict()["detail"]


def test_with_one_seed_the_noise_is_that_of_the_paired_t_test(add, cli):
    from scipy.stats import ttest_rel

    sides = [sorted(losses(lr / 200, 0), key=lambda row: row["id"]) for lr in (1, 2)]
    for lr, rows in enumerate(sides):
        add(lr, 0, rows)
    low, high = ttest_rel(*([row[LOSS] for row in rows] for rows in sides)).confidence_interval()
    assert f"is ±{(high - low) / 2:.2g} from" in cli("rank", "archive", "--minimize", LOSS).out


@pytest.mark.parametrize("wins, status", [(4, "undecided"), (7, "decided")])
@pytest.mark.parametrize("scores", [(False, True), (-1, 1), (0, 10)])
def test_a_few_examples_to_none_are_no_lead(add, verdict, wins, status, scores):
    for lr, seed in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        add(lr, seed, [{"id": n, ACCURACY: scores[n >= wins * lr]} for n in range(30)])
    assert verdict("--maximize", ACCURACY)["status"] == status


def test_rows_of_one_id_are_one_example_and_weights_count(add, verdict):
    for lr in (1, 2):
        rows = [row | {"weight": 1 + row["id"]} for row in losses(lr / 10, 0, size=8)]
        add(lr, 0, rows * 5)
    assert "from 8 validation examples compared in pairs" in verdict()["detail"]


@pytest.mark.parametrize(
    "text, status, message",
    [
        ('{"id": "other", "eval/val/loss": 2}', "incomparable", "different ids"),
        ('{"id": 0, "eval/val/loss": 5}', "undecided", f"the mean 5, but its {LOSS} is 2"),
        ('{"eval/val/loss": 2}', "undecided", "has no id"),
        ('{"id": 0, "eval/val/loss": NaN}', "undecided", "example 0 is not usable"),
        ("{oops\n", "undecided", "damaged at line 1"),
    ],
)
def test_values_that_cannot_be_paired_are_not_and_it_says_why(add, verdict, text, status, message):
    add(1, 0, losses(0, 0))
    (add(2, 0, **{LOSS: 2}) / "per_example.jsonl").write_text(text)
    found = verdict()
    assert found["status"] == status
    assert message in found["detail"]


@pytest.mark.parametrize(
    "spread, error, advice",
    [
        (0.05, 0.001, r"about 4 seeds a group would settle it; more validation data alone would not"),
        (0.001, 0.05, r"about 200 validation examples would settle it; more seeds alone would not"),
        (0.05, 0.05, r"\d+ seeds a group and \d+ validation examples would settle it; neither"),
        (5, 5, "too small for 30 seeds"),
    ],
)
def test_an_undecided_result_says_what_would_settle_it(add, verdict, spread, error, advice):
    for lr, seed in [(1, 0), (1, 1), (2, 0), (2, 1)]:
        add(lr, seed, **{LOSS: lr / 10 + seed * spread * 1.4, f"{LOSS}_stderr": error, "eval/val/pairs": 100})
    assert re.search(advice, verdict()["detail"])


@pytest.mark.parametrize(
    "worst, status", [((7, 90), "decided"), ((1e200, 1e250), "decided"), ((0.21, 90), "undecided")]
)
def test_a_group_that_diverged_on_every_seed_does_not_hide_a_lead(add, verdict, worst, status):
    for lr, values in enumerate([(0.2, 0.201), (0.4, 0.402), worst]):
        for seed, value in enumerate(values):
            add(lr, seed, loss=value)
    assert verdict("--minimize", "loss")["status"] == status


@pytest.mark.parametrize("loss, status", [(0.1, "undecided"), (5, "decided")])
def test_no_group_wins_while_one_that_lacks_a_seed_is_ahead(tmp_path, verdict, loss, status):
    for name, value in {"10": 1, "11": 1.01, "20": 2, "21": 2.01, "30": loss, "31": None}.items():
        about = {"group": "sweep", "steps": [{"hash": name}], "state": "finished" if value else "failed"}
        config = {"lr": int(name[0]), "seed": int(name[1])}
        write_run(tmp_path / "archive", name, [], config, {"loss": value}, **about)
    found = verdict("--minimize", "loss")
    assert (found["status"], "lr=3" in found["headline"]) == (status, status == "undecided")


@pytest.mark.parametrize("fingerprinted", [False, True])
@pytest.mark.parametrize("folds, status", [("ab", "decided"), ("ac", "incomparable")])
def test_groups_that_average_over_the_same_folds_are_compared(add, verdict, fingerprinted, folds, status):
    for lr, own in {1: "ab", 2: folds}.items():
        for seed, fold in enumerate(own):
            if fingerprinted:
                add(lr, seed, **{LOSS: lr + seed / 100, f"{LOSS}_stderr": 0.01, "fingerprints/val": fold})
            else:
                add(lr, seed, [row | {"id": f"{fold}{row['id']}"} for row in losses(lr, seed)])
    assert verdict()["status"] == ("likely" if status == "decided" and not fingerprinted else status)


@pytest.mark.parametrize("metric, runs", [("lm_eval/macro_loss", 1), ("eval/macro_f1", 2)])
def test_a_changed_macro_score_is_another_result_unless_it_averages_suites(tmp_path, metric, runs):
    write_run(tmp_path, "first", summary={metric: 0.5}, training="same")
    write_run(tmp_path, "again", summary={metric: 0.7, "more": 1}, training="same")
    assert len(read_archive(tmp_path)) == runs


@pytest.mark.parametrize("best, edges", [(1, {"lr": "lowest"}), (2, {}), (3, {"lr": "highest"})])
def test_a_winner_at_the_edge_of_the_range_is_called_so(add, verdict, best, edges):
    for lr in (1, 2, 3):
        add(lr, 0, **{LOSS: abs(lr - best)})
    found = verdict()
    assert found["edges"] == edges
    assert ("edge of the range" in found["detail"]) == bool(edges)


def test_the_best_of_groups_that_are_out_of_sight_needs_a_larger_lead(add, cli):
    known = {f"{LOSS}_stderr": 0.03, "fingerprints/val": "a"}
    for lr in range(10):
        add(lr, 0, **{LOSS: 0.9 + lr / 100}, **known)
    add(99, 0, root="old", **{LOSS: 1}, **known)
    statuses = []
    for pick in ("where: {lr: 0}", "best: true"):
        groups = f"groups: {{Old: {{source: old}}, New: {{source: archive, {pick}}}}}"
        Path("r.yaml").write_text(f"sources: [archive, old]\nselect: {{minimize: {LOSS}}}\n{groups}")
        statuses.append(cli("rank", "r.yaml", "--json").json["verdict"]["status"])
    assert statuses == ["likely", "undecided"]


@pytest.mark.parametrize("dof", [1, 2, 3, 6, 29, 500])
@pytest.mark.parametrize("alpha", [0.05, 0.002])
def test_students_t_agrees_with_scipy(dof, alpha):
    from scipy.stats import t

    assert t_critical(dof, alpha) == pytest.approx(t.isf(alpha / 2, dof))


def test_in_simulation_equal_groups_seldom_win_and_pairs_find_a_lead_sooner():
    sweep, share, rule = SIMULATION["Sweep"], SIMULATION["share_decided"], SIMULATION["RULES"]["loss"]
    assert share(sweep(groups=4, seeds=2, examples=20), rule, 200) <= 0.05
    real = sweep(lead=0.15, examples=60)
    assert share(real, rule, 40, paired=False) < 0.1 < 0.7 < share(real, rule, 40)


def test_compare_lists_the_examples_that_differ_most(add, cli):
    rows = [{"id": f"q{n}", "text": f"Question {n}?", LOSS: 1, ACCURACY: 1} for n in range(30)]
    a = add(1, 0, rows)
    b = add(2, 0, [row | {LOSS: {3: 1.5, 7: 0}.get(n, 1)} for n, row in enumerate(rows)])
    found = cli("compare", a, b, "--json").json["examples"]
    assert [(each["id"], each["b"], each["text"]) for each in found["largest"]] == [
        ("q7", 0, "Question 7?"),
        ("q3", 1.5, "Question 3?"),
    ]
    assert "higher in A on 1 and in B on 1" in (text := cli("compare", a, b, "--out", "page.html").out)
    assert "Question 7?" in text
    assert "Question 7?" in Path("page.html").read_text()
    assert cli("compare", a, b, "--examples", ACCURACY, "--json").json["examples"]["largest"] == []
    with pytest.raises(AnalysisError, match=f"Did you mean '{LOSS}'"):
        cli("compare", a, b, "--examples", "loss")


@step
def fit(ctx, lr: float, seed: int):
    for n in (1, 2):
        ctx.log({"train/loss": lr / n}, step=n)


@step
def score(ctx, fitted, lr: float, sets: list[str], scale: float = 1):
    rows = [{"id": n, f"eval/{name}/loss": scale * (lr + math.sin(n))} for name in sets for n in range(5)]
    (ctx.out / "per_example.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {f"eval/{name}/loss": scale * (lr + sum(map(math.sin, range(5))) / 5) for name in sets}


def test_evaluating_again_adds_to_the_run_unless_it_changes_a_result(tmp_path, cli, capsys):
    store = tmp_path / "outputs"
    grid = [(lr, seed) for lr in (1, 2) for seed in (0, 1)]
    run({f"{lr}{seed}": score(fit(lr, seed), lr, ["val"]) for lr, seed in grid}, store=store)
    before = {each.name: each.id for each in read_archive(store)}
    for sets in (["val", "test"], ["val", "hard"]):
        run(score(fit(1, 0), 1, sets), store=store)
    runs = read_archive(store)
    assert {each.name: each.id for each in runs} == before
    metrics = {f"eval/{name}/loss" for name in ("val", "test", "hard")}
    (again,) = (each for each in runs if "eval/test/loss" in each.final)
    assert {name for row in again.examples() for name in row} == {"id", *metrics}
    assert [sum(metric in row for row in again.examples()) for metric in metrics] == [5, 5, 5]
    assert metrics <= again.final.keys()
    capsys.readouterr()
    ranking = cli("rank", store, "--minimize", LOSS, "--json").json
    assert ([group["runs"] for group in ranking["groups"]], ranking["notices"]) == ([2, 2], [])
    assert ranking["verdict"]["status"] == "decided"
    assert "eval/test/loss" in cli("compare", f"{store}:{again.name}", runs[0].folder).out

    run(score(fit(1, 0), 1, ["val", "test"], scale=2), store=store)
    assert len(read_archive(store)) == 5
