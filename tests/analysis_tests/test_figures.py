"""Figures and tables for a paper, and the measure of which setting mattered."""

import csv
import itertools
import math
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest

from analysis import AnalysisError, Question, Run
from analysis.report.ranking_files import ranking_files
from analysis.report.sweep_charts import sweep_charts
from analysis.report.swept import effects, swept_keys
from analysis.study.groups import make_study
from analysis.study.significance import make_verdict
from tests.analysis_tests.archives import history, write_run


def study_of(configs, loss):
    runs = [
        Run(str(i), str(i), config=config, summary={"loss": loss(config)}) for i, config in enumerate(configs)
    ]
    return make_study(runs, Question())


def test_figures_are_complete_and_their_data_is_what_was_logged(tmp_path, cli):
    name = r"=cost $\frac$ <b>"
    for lr, seed in itertools.product((1, 2), (0, 1)):
        values = [lr + seed + math.sin(step * step) / 2 for step in range(700)]
        state, values = ("pruned", [*values[:99], math.nan]) if lr == seed == 1 else ("finished", values)
        write_run(
            tmp_path / "a", f"{lr}-{seed}", history(values, name), {name: lr, "seed": seed}, state=state
        )
    files = cli("report", "a", "--minimize", name, "--figures", "paper", "--json").json["figures"]
    assert sorted(Path(file).suffix for file in files) == sorted(
        [".csv", ".md", ".tex"] + [".csv", ".png", ".svg", ".pdf"] * 2
    )
    texts = [
        node.text for node in ElementTree.parse("paper/cost_frac_b.svg").iter() if node.tag.endswith("}text")
    ]
    assert texts.count(name) == 2  # The title and the y axis.
    assert {"step", f"{name}=1", f"{name}=2"} <= set(texts)
    assert any("Dashed" in text and "NaN" in text and "smoothed" in text for text in texts)
    head, *rows = csv.reader(Path("paper/cost_frac_b.csv").read_text().splitlines())
    assert (head[-1], len(rows)) == (f"'{name}", 2200)
    assert rows[333] == [f"'{name}=1", "1-0", "333", "666.0", repr(1 + math.sin(333 * 333) / 2)]
    with pytest.raises(AnalysisError, match="No run has a curve of 'lost'"):
        cli("report", "a", "--figures", "paper", "--metric", "lost")


def test_a_sweep_of_several_settings_gets_a_heat_map_and_parallel_coordinates(tmp_path, cli):
    for index, (lr, rank, model) in enumerate(itertools.product((1, 2), (4, 8), "ab")):
        config = {"lr": lr, "rank": rank, "alpha": 2 * rank, "model": model}
        write_run(tmp_path / "a", str(index), config=config, summary={"loss": lr + rank})
    cli("report", "a", "--figures", ".")
    assert {path.stem.removeprefix("Final_loss_by_") for path in tmp_path.glob("*.png")} == {
        *("rank_and_lr", "rank", "lr", "model", "Settings_and_final_loss")
    }


def test_names_stay_text_in_the_ranking_files():
    label = "=1+1 | [a](b) <i> 50% a_b \\input{x} $&\nnext"
    study = study_of([{label: 1}, {label: -2}], lambda config: config[label])
    files = ranking_files(study, make_verdict(study))
    assert list(csv.reader(files["csv"].splitlines(keepends=True)))[1][:3] == ["1", f"'{label}=-2", "-2"]
    assert r"| =1+1 \| \[a\](b) \<i\> 50% a\_b \\input{x} \$\& next=-2 |" in files["md"]
    assert (
        r"{[}a{]}(b) \textless{}i\textgreater{} 50\% a\_b \textbackslash{}input\{x\} \$\& next"
        in files["tex"]
    )


def test_the_setting_that_mattered_is_found_in_a_grid_and_in_a_random_search():
    grid = study_of([{"a": a, "b": b} for a in (0, 1) for b in (0, 1)], lambda c: c["a"] + 2 * c["b"])
    assert [(e.key, e.share) for e in effects(grid, swept_keys(grid))] == [("b", 0.8), ("a", 0.2)]
    draw = random.Random(0).random
    search = study_of([{"idle": draw(), "lr": draw()} for _ in range(40)], lambda c: (c["lr"] - 0.3) ** 2)
    first, second = effects(search, swept_keys(search))
    assert (first.key, first.share > 0.7, second.share < 0.2) == ("lr", True, True)
    assert [chart["kind"] for chart in sweep_charts(search)] == ["parallel", "against", "against"]
