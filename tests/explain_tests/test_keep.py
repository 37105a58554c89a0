"""What is kept over an edit and what is not, and when a launch asks."""

import pytest

from executor.driver.reruns.prompt import RerunChoice
from executor.errors import UsageError
from executor.store.ledger import Ledger

CHAIN = """
def helper():
    return 1

@step
def prepare(ctx, text):
    return helper()

@step
def train(ctx, data, lr):
    return "train"

@step
def score(ctx, run):
    return "score"

steps = score(train(prepare(Source("corpus.txt")), 1e-5))
"""
ALL = ["prepare", "train", "score"]


@pytest.fixture
def edited(desk):
    """Three steps of five minutes each have run, and then the first one's helper was edited."""
    (desk.folder / "corpus.txt").write_text("a b")
    desk.write(CHAIN).launch(seconds=300)
    return desk.edit("return 1", "return 0 + 1")


def results(desk):
    return [row.output.result for row in desk.session().steps.values()]


def test_kept_steps_are_cached_over_one_edit_after_another(edited):
    assert edited.launch(keep=True) == []
    first = results(edited)
    assert edited.edit("helper", "aide", "score", "judge").launch(keep=True) == []
    assert results(edited) == first == results(edited.write(CHAIN))


def test_an_argument_or_a_source_is_never_kept_over(edited):
    assert edited.edit("1e-5", "2e-5").launch(keep=True) == ["train", "score"]
    (edited.folder / "corpus.txt").write_text("b c")
    assert edited.edit("0 + 1", "1 + 0").launch(keep=True) == ALL


def test_what_was_forced_out_is_not_brought_back(edited):
    edited.launch(keep=True)
    edited.launch(force=["train"], only=[])
    assert edited.launch(keep=True, only=[]) == []
    assert edited.whys() == [None, "forced", "its input train runs again"]
    assert edited.edit("0 + 1", "1 + 0").launch(keep=True) == ["train", "score"]


def test_a_step_is_not_kept_on_an_input_that_came_out_differently(edited):
    edited.launch(yes=True, only=["prepare"])
    assert edited.launch(keep=True) == ["train", "score"]


def test_a_result_from_before_an_edit_that_mattered_is_not_kept_over_a_later_one(edited):
    edited.launch(yes=True, only=[])
    assert edited.edit('"score"', '"sc" + "ore"').launch(keep=True) == ALL


def test_a_step_that_missed_a_fix_is_not_kept_over_a_later_edit_of_the_same_function(edited, monkeypatch):
    edited.launch(keep=True)
    edited.edit("1e-5", "2e-5").launch(seconds=900)
    edited.edit('"train"', '"fixed"', "2e-5", "1e-5").launch(yes=True)
    edited.edit('"fixed"', '"fix" + "ed"')
    assert edited.launch(keep=True) == []
    with pytest.raises(UsageError, match="only because code changed"):
        edited.edit("1e-5", "2e-5").launch()
    monkeypatch.setattr("executor.driver.reruns.guard.ask", lambda *_: RerunChoice(yes=True, keep=True))
    with pytest.raises(UsageError, match="train  it predates an earlier edit"):
        edited.launch()
    assert edited.launch(keep=True) == ["train", "score"]


def test_an_edit_that_was_tried_on_one_step_is_kept_for_the_others(edited):
    edited.launch(keep=True)
    edited.edit("1e-5", "2e-5").launch()
    edited.edit('"train"', '"tr" + "ain"').launch(yes=True)
    assert edited.edit("2e-5", "1e-5").launch(keep=True) == []


def test_a_variable_that_changed_without_an_edit_is_not_kept_over(desk, monkeypatch):
    monkeypatch.setenv("RATE", "1")
    desk.write("""
        RATE = float(os.environ["RATE"])
        def hinge(x):
            return x
        LOSSES = dict(hinge=hinge)
        @step
        def train(ctx):
            return LOSSES["hinge"](RATE)
        steps = train()
    """).launch(seconds=900)
    assert desk.edit("return x", "return +x").launch(keep=True) == []
    monkeypatch.setenv("RATE", "2")
    assert desk.whys() == ["the value of RATE changed"]
    assert desk.launch(keep=True) == ["train"]


def test_going_back_to_the_old_code_makes_its_results_worth_keeping_again(edited):
    edited.launch(yes=True, only=[])
    assert edited.edit("0 + 1", "1").launch() == []
    assert edited.edit("return 1", "return 2 - 1").launch(keep=True) == []


@pytest.mark.parametrize("writes", range(1, 6))
def test_a_keep_that_is_cut_short_is_finished_by_the_next(edited, monkeypatch, writes):
    left = iter(range(writes))

    def dying(write):
        def call(*args):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return write(*args)

        return call

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ledger, "acquire", dying(Ledger.acquire))
        patch.setattr(Ledger, "end", dying(Ledger.end))
        edited.launch(keep=True)
    assert edited.launch(keep=True) == []
    assert [row.attempts for row in edited.session().steps.values()] == [1, 1, 1]


def test_a_launch_asks_only_above_the_limit_and_only_once(edited):
    with pytest.raises(UsageError, match=r"redo 15 min 0 s of finished work, in 3 steps(.|\n)*yes=True"):
        edited.launch()
    edited.launch(yes=True, only=[])
    assert edited.launch(seconds=300) == ALL
    assert edited.edit("0 + 1", "1 + 0").launch(ask_seconds=1000) == ALL


def test_kept_work_still_counts_at_the_next_edit(edited):
    edited.launch(keep=True)
    with pytest.raises(UsageError, match="redo 15 min 0 s"):
        edited.edit("0 + 1", "1 + 0").launch()


def test_work_that_an_argument_or_a_force_reruns_is_not_asked_about(edited):
    assert edited.edit("1e-5", "2e-5").launch(seconds=300) == ALL
    assert edited.edit("0 + 1", "1 + 0").launch(force=["prepare"]) == ALL


def test_results_are_kept_in_a_bucket(desk, bucket):
    desk.store = bucket
    (desk.folder / "corpus.txt").write_text("a b")
    desk.write(CHAIN).launch()
    assert desk.edit("return 1", "return 0 + 1").launch(keep=True) == []
