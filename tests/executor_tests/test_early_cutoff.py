"""A step that runs again and makes the same output costs nothing downstream."""

import shutil
from collections import Counter

import pytest

from tests.sweep_tests.conftest import EXPERIMENT, Lab, states

CHAIN = """
@step
def prepare(ctx, threads: int = 1):
    note("prepare")
    (ctx.out / "words").write_text("a b")
    return {"rows": 2}

@step
def train(ctx, data: Artifact):
    note("train")
    return (data.path / "words").read_text() * data.result["rows"]

@step
def score(ctx, model: Artifact):
    note("score")
    return model.result.upper()

main(score(train(prepare())))
"""


@pytest.fixture
def chain(project):
    project.script(CHAIN)
    project.run()
    project.executed()
    return project


def launch(project, *flags):
    return project.run(*flags).steps["score"]["result"], project.executed()


def edit(project, old, new):
    project.edit("experiment.py", old, new)
    return launch(project)


def test_a_print_or_an_idle_argument_costs_that_step_alone(chain):
    assert edit(chain, 'note("prepare")', 'note("prepare"); print(1)') == ("A BA B", ["prepare"])
    assert edit(chain, "prepare()", "prepare(8)") == ("A BA B", ["prepare"])
    assert set(chain.run().column("state").values()) == {"cached"}
    assert "its inputs came out the same" in chain.stepwell("why", "train").out


def test_other_bytes_of_the_same_size_or_another_result_rerun_what_follows(chain):
    assert edit(chain, '"a b"', '"a c"') == ("A CA C", ["prepare", "train", "score"])
    assert edit(chain, '"rows": 2', '"rows": 1') == ("A C", ["prepare", "train", "score"])


def test_the_cutoff_can_come_further_down_and_finds_work_older_than_the_last(chain):
    assert edit(chain, '"rows": 2', '"rows": 2, "unused": 0') == ("A BA B", ["prepare", "train"])
    assert edit(chain, '"a b"', '"x y"')[0] == "X YX Y"
    assert edit(chain, '"x y"', '"a " + "b"') == ("A BA B", ["prepare"])


def test_an_edited_or_forced_step_runs_though_its_inputs_are_the_same(chain):
    chain.edit("experiment.py", 'note("prepare")', 'note("prepare"); print(1)')
    assert edit(chain, ".upper()", ".title()") == ("A Ba B", ["prepare", "score"])
    assert launch(chain, "--force", "prepare") == ("A Ba B", ["prepare"])
    assert launch(chain, "--force", "prepare", "--force", "train") == ("A Ba B", ["prepare", "train"])


def test_earlier_work_that_has_lost_its_files_is_not_taken_over(project):
    project.script(CHAIN.replace('note("train")', 'note("train"); (ctx.out / "w").write_text("w")'))
    shutil.rmtree(project.run().steps["train"]["path"])
    project.executed()
    assert edit(project, "prepare()", "prepare(8)") == ("A BA B", ["prepare", "train"])


def test_work_that_is_older_than_the_index_is_found(chain):
    shutil.rmtree(chain.folder / "outputs/index")
    assert edit(chain, 'note("prepare")', 'note("prepare"); print(1)') == ("A BA B", ["prepare"])


def test_a_halved_sweep_trains_nothing_again_and_its_pruned_members_still_resume(project):
    project.script(EXPERIMENT.replace('note("prepare", size)', 'note("prepare", size)\n    return size'))
    lab = Lab(project)
    lab.write("matrix: {lr: [1, 2, 3, 4, 5, 6]}\nselect: {maximize: score}\nhalving: true")
    before = lab.sweep()
    project.executed()
    project.edit("experiment.py", 'note("prepare", size)', 'note("prepare", size); print(size)')
    after = lab.sweep()
    assert project.executed() == ["prepare 1"]
    assert after.json["ranking"] == before.json["ranking"]
    assert Counter(states(after).values())["pruned"] == 5
    lab.sweep("--only", "lr6")
    assert [int(step) for *_, step in lab.executed("train")] == list(range(4, 13))


def test_there_is_no_cutoff_after_a_mere_effect_or_for_a_result_that_names_the_old_input(project):
    project.script("""
        @step
        def load(ctx): os.system("echo one > table")
        @step
        def query(ctx, after): return os.popen("cat tab''le").read()  # Unseen, as a database would be.
        @step
        def make(ctx): (ctx.out / "a").touch(); print("one")
        @step
        def where(ctx, made): return str(made.path)
        main([query(load()), where(make())])
    """)
    before = project.run().column("result")
    project.edit("experiment.py", "one", "two")
    after = project.run().column("result")
    assert after["query"] == "two\n" and after["where"] != before["where"]
