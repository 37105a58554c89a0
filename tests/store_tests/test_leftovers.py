"""What a program makes is kept, wherever Stepwell told it to write."""

import json
import sys

import pytest

from executor import RunFailed, command, run
from executor.store.bucket import open_files


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SAVE = "cd {checkpoints}; mkdir final; echo model > final/w; ln -s $PWD/final best; ln -s reported latest"


def test_files_that_are_left_in_checkpoints_join_the_output():
    folder = run(command(["sh", "-c", SAVE])).path / "checkpoints"
    assert {it.name: (it / "w").read_text() for it in folder.iterdir()} == {
        "final": "model\n",
        "best": "model\n",
    }


@pytest.mark.parametrize("in_bucket", [False, True])
def test_they_outlast_a_failure_and_gc(request, stepwell, in_bucket):
    store = request.getfixturevalue("bucket") if in_bucket else "store"
    with pytest.raises(RunFailed):
        run(command(["sh", "-c", f"{SAVE}; exit 1"]), store=store)
    stepwell("gc", "--yes", "--store", store)
    files = open_files(store)
    (top,) = (name for name in files.names("") if name[-13:-12] == "-")
    assert files.read(f"{top}/1/checkpoints/final/w") == b"model\n"


PROGRAM = """
import pathlib, wandb
run = wandb.init()
for text in ("first", "second"):
    pathlib.Path("model.txt").write_text(text)
    run.log_artifact("model.txt", name="model", type="model")
run.log({"samples": wandb.Table(columns=["text"], data=[["hello"]]), "page": wandb.Html("<p>hi</p>")})
pathlib.Path(run.dir, "final.txt").write_text("final")
run.finish()
"""


def test_wandb_artifacts_tables_and_media_join_the_output(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    folder = run(command([sys.executable, "train.py"])).path / "wandb"
    assert {it.name for it in folder.iterdir()} == {"artifacts", "media", "final.txt"}
    assert [(folder / f"artifacts/model/v{n}/model.txt").read_text() for n in (0, 1)] == ["first", "second"]
    assert json.loads(next(folder.glob("media/table/samples*")).read_text())["data"] == [["hello"]]
    assert "<p>hi</p>" in next(folder.glob("media/html/page*")).read_text()
