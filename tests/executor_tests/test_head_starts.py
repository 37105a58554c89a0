"""A step is handed the work of a call that differs only in arguments that it declares incidental."""

import shutil

SCRIPT = """
@step
def prepare(ctx, rows: int, extra: dict | None):
    return rows

@step(incidental=lambda arguments: ["digits", "data.extra.*"])
def fit(ctx, data: Artifact, rate: float, digits: int):
    note("reused" if ctx.earlier else "fitted")
    (ctx.out / "weights").write_text("w")
    exact = ctx.earlier.output.result[0] if ctx.earlier else data.result * rate
    return [exact, round(exact, digits)]

main(fit(prepare(rows=3, extra={"a": 1}), rate=0.125, digits=1))
"""


def test_only_incidental_changes_give_a_head_start(project):
    def after(old, new, *flags):
        project.edit("experiment.py", old, new)
        return project.run(*flags).steps["fit"]["result"], project.executed()

    project.script(SCRIPT)
    project.run()
    project.executed()
    project.edit("experiment.py", "digits=1", "digits=2")
    assert "takes over the work of" in project.run("--dry-run").steps["fit"]["why"]
    assert after('{"a": 1}', '{"b": 2}') == ([0.375, 0.38], ["reused"])
    assert after("rows=3", "rows=5") == ([0.625, 0.62], ["fitted"])
    assert after("rate=0.125", "rate=0.5") == ([2.5, 2.5], ["fitted"])
    assert after("digits=2", "digits=3", "--force", "fit") == ([2.5, 2.5], ["fitted"])
    assert after("rate=0.5, digits=3", "rate=0.125, digits=0") == ([0.625, 1], ["reused"])

    for folder in project.folder.glob("**/fit-*/1"):
        folder.chmod(0o755)
        shutil.rmtree(folder)
    assert after("digits=0", "digits=4") == ([0.625, 0.625], ["fitted"])
