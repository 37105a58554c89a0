"""`run` in a script honours that script's launch flags, and leaves alone those that are not its own."""

import pytest

from executor.cli.script_flags import launch_flags

STEPS = """
@step
def first(ctx):
    note("first")
    return 1
@step
def second(ctx, data):
    note("second")
"""


def test_dry_run_store_and_force_hold_for_every_run_in_a_script(project):
    def launch(*flags):
        return project.finish(project.start("experiment.py", *flags))

    project.script(STEPS + "run(first(), store='own')\nrun(second(first()))\nnote('end')")
    assert "first" in launch("--dry-run").out
    assert not project.executed() and not (project.folder / "own").exists()
    launch("--store", "given")
    assert project.executed() == ["first", "second", "end"]
    assert [path.parent.name for path in project.folder.glob("*/records")] == ["given"]
    assert "--force typo matched no step" in launch("--store=given", "--force=first", "--force=typo").err
    assert project.executed() == ["first", "end"]  # Once, and with the same output as before.
    planned = project.run("--store=given", "--force=second", "--dry-run")
    assert planned.column("state") == {"first": "cached", "second": "planned"} and not project.executed()


def test_a_run_inside_build_follows_the_sweeps_flags(project):
    build = "@dataclass\nclass C:\n    x: int = 0\ndef build(c: C):\n    return second(run(first()).result)"
    project.script(STEPS + build)
    project.write("sweep.yaml", "experiment: experiment.py:build\nmatrix: {x: [1]}")
    assert "first" in project.stepwell("sweep", "sweep.yaml", "--dry-run").out
    assert not project.notes()


PARSER = "import argparse; p = argparse.ArgumentParser(); p.add_argument('--store'); "


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("name = sys.argv[1]", "True s"),
        ("dry = '--dry-run' in sys.argv", "False s"),
        (PARSER + "p.parse_known_args()", "True None"),
        (PARSER + "p.add_argument('--dry-run', action='store_true'); p.parse_args()", "False None"),
        ("def cli(): import fire", "False None"),
    ],
)
def test_a_scripts_own_flags_are_left_to_it(project, code, expected):
    show = "from executor.cli.script_flags import launch_flags\nprint((f := launch_flags()).dry_run, f.store)"
    project.write("cli.py", f"import sys\n{code}")
    project.write("experiment.py", f"import cli\n{show}")
    assert project.finish(project.start("experiment.py", "--dry-run", "--store", "s")).out.strip() == expected


def test_the_flags_of_pytest_are_left_to_it(monkeypatch):
    monkeypatch.setattr("sys.argv", ["pytest", "--dry-run", "--workers", "auto", "-h"])
    assert not launch_flags().dry_run
