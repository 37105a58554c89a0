"""Reports, as a reader's browser draws them."""

import itertools
import json
import math
from xml.etree import ElementTree

import pytest

from analysis import read_archive, write_report
from tests.analysis_tests.archives import history, write_run, write_sweep
from tests.analysis_tests.browser import Page, chromium, needs_chromium

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def tab():
    with chromium() as tab:
        yield tab


@pytest.fixture
def opened(tab, tmp_path):
    pages = []

    def opened(path=None):
        pages.append(Page(tab, path or write_report(read_archive(tmp_path), tmp_path / "x.html").page))
        return pages[-1]

    yield opened
    for page in pages:
        page.close()
        assert page.problems == []


def test_every_tab_and_axis_draws_its_curves(tmp_path, opened):
    write_sweep(tmp_path)
    report = opened()
    assert report.page.locator(".verdict").inner_text().startswith("Undecided")
    for selector in (".ranking", "#first-sweep .point"):
        box = report.page.locator(selector).last.bounding_box()
        assert box["y"] + box["height"] < 900
    assert report.chart("time/step").count() == 0  # not until its tab is opened
    assert report.chart("train/loss").evaluate("plot => plot.layout.yaxis.type") == "log"
    assert report.traces("eval/val/loss")[0]["mode"] == "lines+markers"

    for name, metrics in json.loads((tmp_path / "x_selection.json").read_text())["tabs"].items():
        report.click(name)
        assert report.page.locator("#charts .chart h3").all_inner_texts() == metrics
        for metric in metrics:
            assert report.chart(metric).locator("path.js-line").count() >= 4
    report.click("Timing")
    for axis, end in {"% of run": 100, "Time": 9 + 5.2 * 16, "Step": 16}.items():
        report.click(axis)
        assert [trace["x"][-1] for trace in report.traces("time/step")] == [pytest.approx(end)] * 4
    report.click("Single runs")
    assert len(report.traces("time/step")) == 8
    report.click("lr=1e-6")
    assert len(report.traces("time/step")) == 6


def test_runs_that_log_at_different_steps_or_stop_early_are_averaged_honestly(tmp_path, opened):
    write_run(tmp_path, "whole", history([1, 3, 5], steps=[0, 20, 40]), {"seed": 0})
    write_run(tmp_path, "early", history([3, 4, 6], steps=[0, 10, 30]), {"seed": 1}, state="crashed")
    report = opened()
    both, rest = report.traces("train/loss")
    assert (both["x"], both["y"], both["line"]["dash"]) == ([0, 10, 20, 30], [2, 3, 4, 5], "solid")
    assert (rest["x"], rest["y"]) == ([30, 40], [4, 5])
    assert rest["line"]["dash"] != "solid"
    assert "(1 of 2 runs)" in rest["name"]
    assert report.traces("train/loss", "band")[0]["y"] == [3, 4, 5, 6, 4, 3, 2, 1, None]
    report.click("% of run")
    assert report.traces("train/loss")[0]["x"] == [0, 25, 50, 75]  # the crashed run is not stretched


def test_long_runs_line_up_and_show_their_spikes_and_nans(tmp_path, opened):
    values = [1 + 0.01 * math.sin(step * step) for step in range(1701)]
    write_run(tmp_path, "half", history([*values[:850], -1]), {"batch_size": 128})
    values[333], values[1200] = 40, math.nan
    write_run(tmp_path, "whole", history(values), {"batch_size": 64})
    report = opened()
    assert any(40 in trace["y"] for trace in report.traces("train/loss", "spike"))
    (mark,) = report.traces("train/loss", "non-finite")
    assert (mark["text"], mark["x"]) == (["NaN"], [pytest.approx(1200, abs=4)])
    assert (
        report.chart("train/loss").evaluate("plot => plot.layout.yaxis.type") == "linear"
    )  # or -1 would vanish
    report.go("zoom=train/loss@331_333__")
    report.chart("train/loss").locator("..").press("Home")
    assert report.readout()[1]["batch_size=64"] == (f"{values[332]:.5g}", "40 nearby")
    report.click("% of run")
    assert [trace["x"][-1] for trace in report.traces("train/loss")] == [100, 100]
    assert max(len(trace["x"]) for trace in report.traces("train/loss")) <= 600


def test_a_sweep_over_a_section_has_short_labels_and_survives_odd_values(tmp_path, cli, opened):
    shared = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "dropout": 0.05}
    losses = {None: [math.nan], 4: [math.inf, 2], 8: [1, 1], 64: [0.5]}
    for (rank, values), seed in itertools.product(losses.items(), (0, 1)):
        config = {"adapter": rank and shared | {"rank": rank}, "seed": seed}
        rows = history([value + seed * 0.00008 * 2**0.5 for value in values])
        write_run(tmp_path / "runs", f"{rank}-{seed}", rows, config)
    cli("report", "runs", "--by", "adapter")
    report = opened(tmp_path / "report.html")
    assert report.texts(".ranking .name") == [
        *(f"adapter.rank={rank}" for rank in (64, 8, 4)),
        "adapter=none",
    ]
    assert "2.0001 ± 0.0001" in report.texts(".ranking td")
    report.go("tab=gone&run=gone&axis=odd&zoom=train/loss@a_b&zoom=x&config=gone")
    assert report.texts("[aria-selected=true]") == ["Overview"]
    assert len(report.traces("train/loss")) == 4


def test_users_text_stays_text(tmp_path, opened):
    text = '</script><!--<img src=x onerror=alert(1)><a href="https://x.invalid">%{y}</a>&amp;'
    for index in range(2):
        rows = [{"_step": 0, "loss": index + 1, text: 1, f"{text}/x": 1}]
        folder = write_run(
            tmp_path, text, rows, {text: text + str(index)}, folder=str(index), tags=[text], group=text
        )
        (folder / "samples.json").write_text(
            json.dumps([{"prompt": text, "base": "b", "tuned": f"t{index}"}])
        )
    report = opened()
    assert report.page.title() == text
    assert report.page.locator("#first-sweep .ytitle").text_content() == text
    report.page.locator("#first-sweep .point").last.hover(force=True)
    assert text in report.readout()[0]
    figure = ElementTree.fromstring(report.download(f"Final loss by {text} as SVG"))
    assert text in "".join(figure.itertext())
    assert not [node for node in figure.iter() if node.tag.endswith(("}a", "}img", "}script"))]
    for button in report.page.get_by_role("tab").all():
        button.click()
        report.wait()
        assert report.page.locator("main img, main a[href]").count() == 0
    report.click("Samples")
    report.page.locator("#sampled-run").select_option(index=1)
    assert report.page.locator(".answers:visible td").all_inner_texts() == [text, "b", "t1"]


def test_compare_overlays_the_two_runs(tmp_path, cli, opened):
    a, b = write_run(tmp_path, "a", history([2, 1])), write_run(tmp_path, "b", history([2, 1.5]))
    cli("compare", a, b, "--out", "both.html")
    report = opened(tmp_path / "both.html")
    report.chart("train/loss").locator("..").press("End")
    assert report.readout() == ("step 1", {"A: a": ("1", ""), "B: b": ("1.5", "")})
    assert "first diverge at step 1" in report.page.locator(".verdict").inner_text()
    assert {trace["name"]: trace["y"] for trace in report.traces("train/loss")} == {
        "A: a": [2, 1],
        "B: b": [2, 1.5],
    }
