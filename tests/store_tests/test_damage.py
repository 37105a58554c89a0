"""Files that were deleted or cut short by hand are never taken for whole."""

import shutil

import pytest

from executor import RunFailed, Source, run
from executor.config.settings import Settings
from executor.driver.session import Session
from executor.errors import StoreError
from executor.identity.graph import Graph
from executor.plan.state import State
from executor.store import checkpoints, copies
from executor.store.bucket import open_files
from executor.store.ledger import Commit
from executor.store.outputs import Output
from executor.store.records import Outcome
from tests.store_tests.shelf import Shelf
from tests.store_tests.steps import join, shards


def test_an_input_that_is_damaged_after_the_plan_is_rebuilt_before_it_is_read(tmp_path):
    made, graph = run(shards(), store=tmp_path / "store"), Graph()
    targets = graph.add([join(shards())])
    with Session(graph, Settings(store=str(tmp_path / "store"))) as session:
        session.plan(targets)
        session.register("launch", [])
        (made.path / "b").write_text("b")
        session.execute(targets)
    assert [row.state for row in session.steps.values()] == [State.DONE, State.DONE]
    assert session.steps[targets[0]].output.result == "aabbcc"


def test_a_step_whose_input_loses_a_file_under_it_commits_nothing(tmp_path):
    (once := tmp_path / "once").touch()
    joined = join(shards(), str(once))
    with pytest.raises(RunFailed, match="changed while this step ran: b is missing"):
        run(joined, store=tmp_path / "store")
    assert run(joined, store=tmp_path / "store").result == "aabbcc"


def test_an_output_that_is_gone_from_a_bucket_is_rebuilt(bucket):
    open_files(run(shards(), store=bucket).url).remove("b")
    assert run(shards(), store=bucket).url.endswith("/2")


def test_fetched_files_are_fetched_again_if_they_are_damaged(bucket):
    shelf = Shelf(bucket)
    claim = shelf.make("train")
    source = Source(shelf.files.url(claim.folder))

    def weights():
        output = Output(shelf.ledger, claim.hash, Commit(1, claim.id), "train")
        return [output.path / "weights", source.pinned_to(source.pin()).path / "weights"]

    for harm in (lambda path: path.write_text("54321"), lambda path: shutil.rmtree(path.parent)):
        for path in weights():
            harm(path)
        assert [path.read_text() for path in weights()] == ["12345", "12345"]
    weights()[0].unlink()
    shelf.files.write(f"{claim.folder}/weights", b"1")
    with pytest.raises(StoreError, match="weights has 1 bytes in place of 5"):
        weights()


def test_a_damaged_regional_copy_is_made_again(tmp_path):
    shelf, copier = Shelf(tmp_path / "store"), copies.Copier(str(tmp_path / "west"), 60)
    claim = shelf.make("train")
    for _ in range(2):
        folder = copier.folder(claim.id, "train", shelf.files, claim.folder, {"weights": 5})
        assert copier.files.read(f"{folder}/weights") == b"12345"
        copier.files.write(f"{folder}/weights", b"1")


def test_a_resume_goes_back_far_enough_to_make_a_damaged_labelled_checkpoint_again(tmp_path):
    shelf = Shelf(tmp_path)
    claim = shelf.make("train", outcome=Outcome.LOST, saves=[(1, "early"), (2, "best"), 3])
    shelf.files.remove(f"{claim.work}/checkpoints/2")
    assert [saved.step for saved in checkpoints.intact(shelf.ledger, claim)] == [1]


PIPELINE = """
    @step
    def tokenize(ctx):
        note("tokenize")
        (ctx.out / "tokens").write_text("abc")
    @step
    def train(ctx, tokens):
        note("train")
    @dataclass
    class Pipeline:
        tokenize: object
        train: object
    pipeline = Pipeline(tokenize(), train(tokenize()))
    main(SHAPE)
"""


def lose_the_tokens(project, shape):
    project.script(PIPELINE.replace("SHAPE", shape))
    shutil.rmtree(project.folder / project.run().steps["tokenize"]["path"])


@pytest.mark.parametrize("shape", ["pipeline", "[pipeline]", "{'runs': (pipeline,)}"])
def test_a_pipelines_deleted_intermediate_is_not_rebuilt_until_it_is_needed(project, shape):
    lose_the_tokens(project, shape)
    project.run()
    assert project.notes() == ["tokenize", "train"]


def test_a_deleted_intermediate_that_is_asked_for_by_itself_is_rebuilt(project):
    lose_the_tokens(project, "[pipeline, pipeline.tokenize]")
    project.run()
    assert project.notes() == ["tokenize", "train", "tokenize"]  # It came out the same, so train stays.


def test_a_deleted_input_does_not_hide_that_only_an_edit_reruns_its_reader(project):
    lose_the_tokens(project, "pipeline")
    project.edit("experiment.py", 'note("train")', 'note("train", "again")')
    stopped = project.run(status=2, STEPWELL_ASK_SECONDS="0")
    assert "only because code changed" in stopped.err and stopped.steps["tokenize"]["state"] == "planned"
    agreed = project.run("--yes", STEPWELL_ASK_SECONDS="0")
    assert "its output is damaged" in agreed.err and "train was edited" in agreed.err
    assert project.notes() == ["tokenize", "train", "tokenize", "train again"]


@pytest.mark.parametrize(
    ("shape", "is_kept"),
    [
        ("pipeline.train", True),
        ("pipeline", False),
        ("[pipeline.train, step(lambda ctx, tokens: 0)(pipeline.tokenize)]", False),
    ],
)
def test_a_result_is_kept_over_a_deleted_input_only_if_nothing_else_needs_that(project, shape, is_kept):
    lose_the_tokens(project, "pipeline")
    project.edit("experiment.py", 'note("train")', 'note("train", "again")')
    project.edit("experiment.py", "main(pipeline)", f"run({shape}, keep=True)")
    assert ("Kept 1 step" in project.finish(project.start("experiment.py")).out) is is_kept
    assert project.notes()[2:] == ([] if is_kept else ["tokenize", "train again"])
