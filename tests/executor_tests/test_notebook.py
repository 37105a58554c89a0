"""`run` in a real IPython kernel, on steps that are defined in its cells."""

import contextlib
import threading

import pytest

from tests.notebook import CellFailed, Notebook
from tests.project import Project, until

CELLS = [
    "%env SOME=thing\nOFFSET = 1\ntype Number = int | float",
    "%%time\ndef shifted(x: Number):\n    return x + OFFSET",
    """
    @dataclass(frozen=True)
    class Config:
        x: int = 1

        def doubled(self):
            return 2 * self.x
    """,
    """
    !true
    @step
    def work(ctx, config: Config):
        note("work")
        return shifted(config.doubled())
    """,
]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with contextlib.closing(Notebook(Project(tmp_path_factory.mktemp("notebook")))) as notebook:
        notebook.cell("from __future__ import annotations\nimport functools, typing, pydantic")
        yield notebook


def test_work_is_redone_after_an_edit_to_another_cell_and_not_after_a_restart(notebook):
    project, result = notebook.project, "run(work(Config())).result"
    with contextlib.closing(Notebook(project)) as first:
        assert first.cell("unrelated = 1", *CELLS, result) == "3"
        assert first.cell("OFFSET = 10", result) == "12"
    assert project.executed() == ["work", "work"]

    assert notebook.cell(*CELLS, result) == "3"
    assert project.executed() == []


@pytest.mark.parametrize(
    "cell, use",
    [
        ("K = {}", "K"),
        ("def helper(): return {}", "helper()"),
        ("%%time\ndef helper(): return (lambda: {})()", "helper()"),
        ("K = {}\ndef helper(k=K): return k", "helper()"),
        ("K = {}\n@functools.cache\ndef helper(k=K): return k", "helper()"),
        ("def helper(): return helper.k\nhelper.k = {}", "helper()"),
        ("from math import log{} as helper", "helper(8)"),
        ("class A:\n    def f(self): return {}\nclass B(A): pass", "B().f()"),
        ("K = {}\nclass A(typing.NamedTuple):\n    k: int = K", "A().k"),
        ("K = {}\nclass A(pydantic.BaseModel):\n    k: int = K", "A().k"),
        ("class A(pydantic.BaseModel):\n    k: int = pydantic.Field(default_factory=lambda: {})", "A().k"),
        ("@dataclass\nclass A:\n    k{}: int", "vars(A(1))"),
    ],
)
def test_the_hash_follows_what_other_cells_define(notebook, cell, use):
    notebook.cell("from executor.identity.graph import Graph", f"@step\ndef uses(ctx): return {use}")
    first, edited, restored = (notebook.cell(cell.format(k), "Graph().add([uses()])") for k in (2, 10, 2))
    assert first == restored != edited


def test_a_failure_shows_the_cells_lines_and_none_of_ours(notebook):
    with pytest.raises(CellFailed) as failed:
        notebook.cell("def helper(): return 1 / 0", "@step\ndef fails(ctx): helper()", "run(fails())")
    assert "def helper(): return 1 / 0" in str(failed.value)
    assert "ZeroDivisionError" in str(failed.value)
    assert "executor/" not in str(failed.value)


def test_an_interrupt_checkpoints_and_the_cell_resumes(notebook):
    notebook.cell("""
    @step
    def long(ctx):
        if ctx.last_checkpoint:
            return ctx.last_checkpoint.step
        while not ctx.checkpoint_due:
            note("looping")
            time.sleep(0.02)
        with ctx.checkpoint(7):
            pass
    """)
    notes = notebook.project.notes
    threading.Thread(target=lambda: until(lambda: "looping" in notes()) and notebook.interrupt()).start()
    with pytest.raises(CellFailed, match="Run the cell again"):
        notebook.cell("run(long())")
    assert notebook.cell("run(long()).result") == "7"
    notebook.project.executed()


def test_main_in_a_cell_points_to_run(notebook):
    with pytest.raises(CellFailed, match=r"In a notebook, call run\(steps\)"):
        notebook.cell("main([])")
