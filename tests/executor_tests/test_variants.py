"""Results at one hash that differ in what they read without declaring it."""

from pathlib import Path

import pytest

from tests.project import Project, until

SCRIPT = """
@step
def load(ctx):
    note("load")
    (ctx.out / "prompt").write_text(text := Path("prompt.txt").read_text())
    return text

@step
def shout(ctx, prompt: Artifact):
    note("shout")
    if os.environ.get("HOLD"):
        wait_for("go")
    return (prompt.path / "prompt").read_text().upper()

main(shout(load()))
"""
TRAINING = """
@step
def train(ctx):
    last, rate = ctx.last_checkpoint, int(Path("rate.txt").read_text())
    total = int((last.path / "total").read_text()) if last else 0
    for n in range(last.step + 1 if last else 1, 5):
        note(n)
        total += rate * (int(Path("late.txt").read_text()) if n == 2 else 1)
        with ctx.checkpoint(n) as folder:
            (folder / "total").write_text(str(total))
        if os.environ.get("FAIL_AT") == str(n):
            raise RuntimeError
    return total

main(train())
"""


@pytest.fixture
def project(project):
    project.env["STEPWELL_UNTRACKED"] = "[HOLD, go, FAIL_AT]"
    return project


def launch(project, prompt, *flags):
    project.write("prompt.txt", prompt)
    return project.run(*flags).steps["shout"]["result"], project.executed()


def test_going_back_to_the_old_content_finds_the_old_result(project):
    project.script(SCRIPT)
    assert launch(project, "one") == ("ONE", ["load", "shout"])
    project.write("prompt.txt", "two")
    assert "prompt.txt" in project.run("--dry-run").steps["load"]["why"]
    assert launch(project, "two") == ("TWO", ["load", "shout"])
    for prompt in ("one", "two", "one"):
        assert launch(project, prompt) == (prompt.upper(), [])
        assert Path(project.stepwell("path", "load").out.strip(), "prompt").read_text() == prompt
    project.stepwell("gc", "--yes")
    assert launch(project, "two") == ("TWO", [])


def test_a_forced_step_leaves_no_variant_behind(project):
    project.script(SCRIPT)
    launch(project, "one")
    assert launch(project, "two", "--force", "load") == ("TWO", ["load", "shout"])
    assert launch(project, "one") == ("ONE", ["load"])


def test_two_people_with_different_files_do_not_displace_each_other(project, tmp_path):
    project.env["STEPWELL_STORE"] = str(tmp_path / "store")
    other = Project(tmp_path / "other", project.env)
    for each, prompt in ((project, "one"), (other, "two")):
        each.script(SCRIPT)
        each.write("prompt.txt", prompt)
    first = project.start("experiment.py", "--json", HOLD="1")
    until(lambda: "shout" in project.notes())
    second = other.start("experiment.py", "--json")
    until(lambda: "load" in other.notes())
    project.write("go", "")
    assert project.finish(first).steps["shout"]["result"] == "ONE"
    assert other.finish(second).steps["shout"]["result"] == "TWO"
    assert project.executed() == other.executed() == ["load", "shout"]
    assert (launch(project, "one"), launch(other, "two")) == (("ONE", []), ("TWO", []))


def test_a_resume_uses_only_checkpoints_whose_reads_still_hold(project):
    def train(rate, late, fail_at=""):
        project.write("rate.txt", rate)
        project.write("late.txt", late)
        result = project.run(status=int(bool(fail_at)), FAIL_AT=fail_at).steps["train"]["result"]
        return result, "".join(project.executed())

    project.script(TRAINING)
    assert train("1", "1", fail_at="2") == (None, "12")
    assert train("10", "1") == (40, "1234")
    assert train("1", "5", fail_at="3") == (None, "23")
    assert train("1", "5") == (8, "4")
    # The last attempt did not read late.txt itself, but the checkpoint that it resumed had.
    assert train("1", "6") == (9, "1234")


def test_keep_does_not_carry_a_result_over_a_changed_file(project):
    project.script(SCRIPT)
    launch(project, "one")
    project.edit("experiment.py", "return text", "return text + ''")
    project.write("prompt.txt", "two")
    assert "prompt.txt" in project.stepwell("keep", "experiment.py", status=2).err


def test_steps_that_differ_only_in_env_are_neither_merged_nor_run_twice(project):
    def run(*kernels):
        project.script(f"""
            @step
            def attend(ctx):
                note(os.environ["ATTN"])
                return os.environ["ATTN"]
            main([attend().options(name=name, env={{"ATTN": name}}) for name in {kernels}])
        """)
        assert project.run().column("result") == {name: name for name in kernels}
        return sorted(project.executed())

    assert run("sdpa", "flash") == ["flash", "sdpa"]
    assert run("flash") == run("flash", "sdpa") == run("sdpa") == []
