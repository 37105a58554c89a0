"""`--debug`, and calling a step's body in a unit test."""

import os
import pty
import select
import subprocess
import sys
from unittest import mock

import pytest

from executor import Source, UsageError, setting, step
from executor.driver.display.progress import brief
from executor.testing import FakeInput, ScratchContext

EXPERIMENT = """
@step
def prepare(ctx):
    note("prepare")
    (ctx.out / "data").write_text("real input")

@step
def train(ctx, data: Artifact):
    text = (data.path / "data").read_text()
    if ctx.last_checkpoint is None:
        with ctx.checkpoint(7) as folder:
            (folder / "state").write_text("saved")
    breakpoint()
    return 1 / len(text)

main(train(prepare()))
"""


def debug(project, *argv, typed):
    command = [sys.executable, *argv]
    return subprocess.run(
        command, cwd=project.folder, input=typed, capture_output=True, text=True, timeout=120
    )


def test_a_step_is_debugged_from_its_checkpoint_and_nothing_is_cached(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    project.script(EXPERIMENT)
    assert "run with --debug train" in project.run(status=1).err

    done = debug(project, "experiment.py", "--debug", "train", typed="p text.upper()\n!text = 'ab'\nc\n")
    assert done.returncode == 0, done.stderr
    assert "REAL INPUT" in done.stdout and "train returned 0.5" in done.stdout
    assert "from its checkpoint at step 7" in done.stdout
    assert project.run("--dry-run").column("state") == {"prepare": "cached", "train": "planned"}


def test_on_a_terminal_the_inputs_run_first_and_an_error_opens_pdb(project, tmp_path):
    project.script(EXPERIMENT.replace("breakpoint()", "(data.path / 'data').write_text('')"))
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "experiment.py", "--debug", "train"],
        cwd=project.folder,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
    )
    project.started.append(process)

    def read_until(text):
        seen = ""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096).decode(errors="replace")
        return seen

    assert "cannot change its input prepare" in read_until("(Pdb)")
    os.write(ours, b"p 6 * 7\n")
    read_until("42")
    os.write(ours, b"q\n")
    assert process.wait(60) == 1
    assert project.executed() == ["prepare"]
    os.close(ours)
    os.close(theirs)


def test_a_program_stops_at_its_breakpoint(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    project.write("tool.py", "answer = 6 * 7\nbreakpoint()\nprint('went on')\n")
    project.script('run(command([sys.executable, "tool.py"]).options(name="tool"))\nnote("after")')
    done = debug(project, "experiment.py", "--debug", "tool", typed="p answer * 1000\nc\n")
    assert done.returncode == 0, done.stderr
    assert "42000" in done.stdout and "went on" in done.stdout
    assert not project.executed()


def test_a_programs_error_opens_pdb_in_its_own_frame(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    project.write("tool.py", "answer = 6 * 7\n1 / 0\n")
    project.script('main(command([sys.executable, "tool.py"]))')
    done = debug(project, "experiment.py", "--debug", "tool", typed="p answer * 1000\nq\n")
    assert done.returncode == 1
    assert "42000" in done.stdout and "runner.py" not in done.stdout


def download():
    raise ConnectionError


@step
def train(ctx, data, steps: int = setting(3, identity=False)):
    last = ctx.last_checkpoint
    for n in range(last.step + 1 if last else 1, steps + 1):
        ctx.log({"loss": download() / n}, step=n)
        if ctx.checkpoint_due:
            with ctx.checkpoint(n, keep="best") as folder:
                (folder / "n").write_text(str(n))
    return (data.result, steps)


def test_a_body_is_called_with_mocks_and_resumes(tmp_path):
    first = ScratchContext(tmp_path, always_checkpoint=True)
    with mock.patch(f"{__name__}.download", side_effect=[6, 6, OSError]), pytest.raises(OSError):
        first.call(train, FakeInput(result="a"))
    assert [row["loss"] for row in first.history] == [6, 3]

    second = ScratchContext(tmp_path, resume_from=first.last_checkpoint, always_checkpoint=True)
    with mock.patch(f"{__name__}.download", return_value=6):
        assert second.call(train, mock.Mock(result="a")) == ["a", 3]
    assert [row["_step"] for row in second.history] == [3]
    assert (second.out / "checkpoints/best/n").read_text() == "3"


def test_a_body_reads_a_source_and_must_return_json(tmp_path):
    (file := tmp_path / "a.txt").write_text("abc")
    read = step(lambda ctx, text, kind=str: kind(text.path.read_text()))
    assert ScratchContext(tmp_path).call(read, Source(str(file))) == "abc"
    with pytest.raises(UsageError, match="must return a JSON value"):
        ScratchContext(tmp_path).call(read, FakeInput(file), set)


@pytest.mark.parametrize(
    ("why", "shown"),
    [
        ("lr: 1 → 2; seed: 0 → 1", "lr: 1 → 2; seed: 0 → 1"),
        (f"upstream a/tokenize: val_data: {'x' * 40} → {'y' * 40}; lr: 1 → 2", "val_data changed, and more"),
        ("z" * 200, "z" * 49 + "…"),
    ],
)
def test_a_progress_line_has_a_few_words_of_reason(why, shown):
    assert brief(why) == shown
