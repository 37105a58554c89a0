"""How a launch's steps are joined into runs."""

from analysis import read_archive
from executor import run, step


@step
def fit(ctx, rate: float, start=None):
    for n in (1, 2):
        ctx.log({"loss": rate / n}, step=n)
    return {"steps": 2}


@step
def score(ctx, fitted, accuracy: float):
    return {"accuracy": accuracy}


def test_a_later_step_keeps_a_shared_name_and_neither_of_two_siblings_does(tmp_path):
    tuned = fit(4, fit(8).options(name="sft"))
    run({"all": [score(tuned, 0.5), score(tuned, 0.7).options(name="test")]}, store=tmp_path)
    (found,) = read_archive(str(tmp_path))
    results = {
        name: value for name, value in found.summary.items() if name[0] != "_" and "system" not in name
    }
    assert results == {"sft/loss": 4, "loss": 2, "steps": 2, "score/accuracy": 0.5, "test/accuracy": 0.7}
    assert [list(found.curves()[name][1]) for name in ("sft/loss", "loss")] == [[8, 4], [4, 2]]


def test_copies_of_a_pipeline_in_one_script_are_separate_runs(tmp_path):
    run([score(fit(rate), rate) for rate in (1, 2)], store=tmp_path)
    runs = read_archive(str(tmp_path))
    assert sorted((each.get("fit.rate"), each.summary["accuracy"]) for each in runs) == [(1, 1), (2, 2)]
