from collections import Counter

from tests.project import until
from tests.sweep_tests.conftest import members, states

NINE = """
matrix: {lr: [1, 2, 3, 4, 5, 6, 7, 8, 9], seed: [0, 2]}
select: {maximize: score, mean_over: seed}
halving: true
"""
# The steps that each seed of each learning rate gets through.
REACHED = {1: 3, 2: 3, 3: 3, 4: 6, 5: 12, 6: 6, 7: 3, 8: 3, 9: 3}


def reached(notes):
    steps = Counter((float(lr), seed) for lr, seed, _ in notes)
    assert all(steps[lr, "0"] == steps[lr, "2"] for lr, _ in steps)
    return {lr: count for (lr, _), count in steps.items()}


def test_halving_spends_under_40_percent_and_a_survivor_is_as_if_unpruned(lab):
    lab.write(NINE)
    halved = lab.sweep()
    notes = lab.project.notes()
    assert reached(lab.executed("train")) == REACHED
    assert sum(REACHED.values()) / (9 * 12) < 0.4
    assert notes.count("export") == 2
    assert halved.json["winner"] == {"lr": 5}
    assert Counter(states(halved).values()) == {"pruned": 16, "done": 2}
    assert halved.steps["lr4_seed0/train"]["state"] == halved.steps["lr4_seed0/export"]["state"] == "pruned"
    assert halved.steps["lr4_seed0/train"]["result"] is None

    alone = lab.project.run("lr=5", "seed=2", "--store", "other").steps["train"]
    survivor = halved.steps["lr5_seed2/train"]
    assert (survivor["hash"], survivor["result"]) == (alone["hash"], alone["result"])

    lab.project.executed()
    assert Counter(states(lab.sweep("--dry-run")).values()) == {"pruned": 16, "cached": 2}
    assert lab.sweep().json["winner"] == {"lr": 5}
    assert lab.project.executed() == []

    assert states(lab.sweep("--only", "lr4_seed0")) == {"lr4_seed0": "done"}
    assert [int(step) for *_, step in lab.executed("train")] == [7, 8, 9, 10, 11, 12]


def test_killing_the_driver_does_not_change_the_decisions(lab):
    lab.write(NINE)
    hang = lab.project.write("hang-at-5", "")
    driver = lab.start("--workers", "2")
    until(lambda: lab.project.notes().count("hanging") == 2)
    driver.kill()
    driver.wait()
    hang.unlink()
    lab.project.executed()

    again = lab.sweep("--workers", "1")
    assert reached(lab.executed("train")) == {4: 3, 5: 9, 6: 3}
    assert again.json["winner"] == {"lr": 5}


def test_a_member_that_ran_to_its_end_is_judged_at_the_rung_like_the_others(lab):
    lab.write(NINE.replace("halving: true", ""))
    lab.sweep("--only", "lr=1")  # Its final score is above everyone's at the first rung.
    lab.project.executed()
    lab.sweep("--halving")
    assert reached(lab.executed("train")) == {lr: steps for lr, steps in REACHED.items() if lr != 1}


def test_a_group_with_a_diverged_seed_does_not_go_on(lab):
    lab.write("""
        matrix: {lr: [3, 5, 6], seed: [0, 2]}
        select: {maximize: score}
        halving: {at: 4, keep: 1/3}
    """)
    lab.project.write("diverge-5.0-2", "")
    finished = lab.sweep(status=1)
    assert finished.json["winner"] == {"lr": 6}
    assert (states(finished)["lr5_seed0"], states(finished)["lr5_seed2"]) == ("pruned", "failed")
    assert finished.steps["lr5_seed2/export"]["state"] == "skipped"


def test_a_step_that_cannot_pause_still_spares_the_steps_after_it(lab):
    lab.project.edit("experiment.py", "n < steps and ctx.checkpoint_due", "False")
    lab.write("matrix: {lr: [3, 5, 6], seed: 1}\nselect: {maximize: score}\nhalving: true")
    assert states(lab.sweep()) == {"lr3": "pruned", "lr5": "done", "lr6": "pruned"}
    assert len(lab.executed("export")) == 1


def test_a_member_that_could_not_be_stopped_is_not_called_pruned(lab):
    lab.project.edit("experiment.py", "ctx.progress(n, steps)", "pass")
    lab.project.edit("experiment.py", "return export(", "return (")
    lab.write("matrix: {lr: [3, 5], seed: 1}\nselect: {maximize: score}\nhalving: {at: 50%}")
    finished = lab.sweep()
    assert set(states(finished).values()) == {"done"}
    assert "has finished" in finished.err and "report its progress" in finished.err
    assert "pruned" not in finished.err


def test_nothing_is_pruned_without_a_curve_to_judge_by(lab):
    lab.write("matrix: {lr: [3, 5]}\nselect: {maximize: weight}")
    finished = lab.sweep("--halving")
    assert set(states(finished).values()) == {"done"}
    assert "cannot score" in finished.err


def test_history_from_replaced_inputs_decides_nothing(lab):
    lab.project.edit("experiment.py", 'note("prepare", size)', "return os.urandom(8).hex()")
    lab.write("matrix: {lr: [3, 5], seed: 1}\nselect: {maximize: score}\nhalving: {at: 50%}")
    lab.sweep()
    lab.project.executed()
    assert len(members(lab.sweep("--force", "prepare"))) == 2
    assert Counter(lr for lr, *_ in lab.executed("train")) == {"3.0": 6, "5.0": 12}


def test_the_plan_promises_no_head_start_that_halving_would_undo(lab):
    declared = 'incidental=lambda a: ["label", "adapter"], curve_inputs=lambda a, metric: ["label"]'
    lab.project.edit("experiment.py", "@step\ndef train", f"@step({declared})\ndef train")
    lab.write("matrix: {lr: [1, 5]}\nbase: {steps: 4}\nselect: {maximize: score}\nhalving: true")
    lab.sweep("--no-halving")
    changed, other = (
        lab.sweep("--dry-run", each).steps["lr5/train"] for each in ("label=b", "adapter.rank=8")
    )
    assert "start over, since halving needs the curve of score" in changed["why"]
    assert "takes over" in other["why"] and "takes over" not in changed["why"]
    assert other["quote"]["seconds"] < changed["quote"]["seconds"]
