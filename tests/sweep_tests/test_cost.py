from pathlib import Path

import pytest

from tests.billing import stop_the_clock_in
from tests.sweep_tests.conftest import members

SELECT = "select: {maximize: score, winner_only: export}\n"


@pytest.fixture
def priced(lab):
    """A second costs a dollar. Training is quoted at a second a step."""
    lab.project.write("stepwell.toml", "prices = {cpu = 3600}")
    for function, estimate in [
        ("prepare", "lambda: 5"),
        ("train", "lambda steps: steps"),
        ("export", "lambda: 9"),
    ]:
        lab.project.edit(
            "experiment.py", f"@step\ndef {function}", f"@step(estimate={estimate})\ndef {function}"
        )
    return lab


def test_a_sweep_is_quoted_for_shared_steps_once_and_for_what_halving_will_leave(priced):
    priced.write(f"matrix: {{lr: [1, 2, 3, 4, 5, 6, 7, 8, 9]}}\n{SELECT}")
    full = priced.sweep("--dry-run")
    assert [member["quote"]["usd"] for member in members(full).values()] == pytest.approx([12 + 1] * 9)
    assert (full.json["quote"]["shared"]["usd"], full.json["quote"]["usd"]) == pytest.approx((5, 122))
    halved = priced.sweep("--dry-run", "--halving", "--budget", "50", status=2)
    assert halved.json["quote"]["usd"] == pytest.approx(5 + 3.5 * 12 + 9) and "above its budget" in halved.err


def test_halving_pays_for_every_start_and_only_survivors_run_what_follows(priced):
    priced.project.edit(
        "experiment.py", "lambda steps: steps", "lambda steps: Estimate(steps, setup_seconds=100)"
    )
    priced.write("matrix: {lr: [1, 2, 3, 4, 5, 6, 7, 8, 9]}\nselect: {maximize: score}")
    quote = priced.sweep("--dry-run", "--halving").json["quote"]
    assert (quote["setup_seconds"], quote["seconds"]) == pytest.approx(((9 + 3 + 1) * 100, 5 + 3.5 * 12 + 9))


def test_one_budget_lasts_over_all_rounds_and_pruned_members_are_not_quoted_again(lab):
    lab.project.write("stepwell.toml", "prices = {cpu = 3600}")
    # The second round and the third each cost less than the budget, and together more.
    costly = """if lr == 5 and n in (5, 15):
            spend(700)
            if n == 15: until(lambda: ctx.stopping)
        weight = weight *"""
    lab.project.edit("experiment.py", "weight = weight *", costly)
    stop_the_clock_in(lab.project)
    lab.write(
        f"base: {{steps: 20, seed: 1}}\nmatrix: {{lr: [1, 5]}}\nhalving: {{at: [1, 12], keep: 1/2}}\n{SELECT}"
    )
    paused = lab.sweep("--budget", "1200", status=1)
    assert paused.json["cost"]["paused"] and paused.json["winner"] is None
    assert paused.json["cost"]["usd"] == 1400
    assert lab.sweep().json["winner"] == {"lr": 5}
    assert [int(n) for lr, _, n in lab.executed("train") if lr == "5.0"] == list(range(1, 21))
    assert lab.sweep("--budget", "0").json["cost"]["usd"] == 0


def test_sweep_and_rank_agree_on_a_failed_seed_and_a_part_has_a_report_of_its_own(lab):
    lab.project.edit("experiment.py", "unused: int = 0", "smoke: bool = False")
    lab.project.write("diverge-5.0-2", "")
    lab.write(f"base: {{steps: 2}}\nmatrix: {{lr: [1, 5], seed: [1, 2]}}\n{SELECT}")
    whole = lab.sweep(status=1).json
    ranked = lab.project.stepwell("rank", "outputs", "--by", "lr", "--maximize", "score", "--json").json
    assert [g["key"]["lr"] for g in whole["ranking"]] == [g["key"]["lr"] for g in ranked["groups"]] == [1, 5]
    assert ranked["groups"][1]["metrics"]["score"] > ranked["groups"][0]["metrics"]["score"]

    page = Path(whole["report"]).read_bytes()
    assert Path(lab.sweep("--only", "lr=1").json["report"]).name == "sweep.only.html"
    assert Path(lab.sweep("--smoke", status=1).json["report"]).name == "sweep.smoke.html"
    assert Path(whole["report"]).read_bytes() == page
