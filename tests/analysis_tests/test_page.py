"""What a reader does with a report. The tests share one page, of a sweep with running and pruned runs."""

import csv
import io
import itertools
import json
import math
import struct
from xml.etree import ElementTree

import pytest

from analysis import Question, Rule, read_archive, write_report
from tests.analysis_tests.archives import write_run
from tests.analysis_tests.browser import Page, chromium, needs_chromium

pytestmark = needs_chromium

MODELS = {size: f"org/a-rather-long-family-name-{size}-instruct-v0.2-merged-final" for size in ("7b", "13b")}
RATES, BETAS = (1e-6, 3e-6, 1e-5, 3e-5), (0.1, 0.2, 0.5)
BEST = "lr=1e-5, beta=0.1, model=…name-7b-instruct…"
PRUNED = "lr=1e-6, beta=0.5, model=…name-13b-instruct…"


def noisy(step, seed):
    return 3 + math.sin(step * step + seed)


def write_member(root, lr, beta, size, seed):
    name, final = f"{lr}-{beta}-{size}-{seed}", 0.2 + abs(math.log10(lr / 1e-5)) + beta / 10 + len(size) / 100
    state = "pruned" if (lr, beta) == (1e-6, 0.5) else "running" if name == "3e-05-0.5-7b-1" else "finished"
    steps = range(5 if state == "finished" else 3)
    rows = [{"_step": n, "eval/loss": (final + seed * 0.00008 * 2**0.5) * 2 ** (4 - n)} for n in steps]
    if (lr, beta, size) == (1e-5, 0.1, "7b"):
        rows += [{"_step": n, "long/noise": noisy(n, seed)} for n in range(2000)]
    if lr == 1e-6:
        rows += [{"_step": n, "rare/entropy": n * 123_456_789} for n in steps]
    config = {"lr": lr, "beta": beta, "model": MODELS[size], "seed": seed}
    folder = write_run(root, name, rows, config, state=state)
    (folder / "samples.json").write_text(json.dumps([{"prompt": "p", "base": "b", "tuned": name}]))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for member in itertools.product(RATES, BETAS, MODELS, (0, 1)):
        write_member(root, *member)
    question = Question(by=("lr", "beta", "model"), rule=Rule.of(minimize="eval/loss"))
    path = write_report(read_archive(root), root / "x.html", question).page
    with chromium() as tab:
        yield Page(tab, path, address="tab=Runs&theme=dark")  # It has no charts to draw.


@pytest.fixture
def report(shared):
    yield shared
    assert shared.problems == []


def ticks(report, chart, axis):
    return report.chart(chart).locator(f".{axis}tick text").all_text_contents()


def axis_range(report, chart, axis):
    return report.chart(chart).evaluate(f"plot => plot._fullLayout.{axis}axis.range")


def rows_of(content):
    return list(csv.DictReader(io.StringIO(content.decode())))


def test_the_overview_shows_which_setting_mattered(report):
    report.go("tab=Overview&theme=dark")  # As in the next test, which then need not draw it again.
    assert report.texts(".importance td.name")[0] == "lr"
    assert report.texts(".importance td:nth-child(2)")[0] == "100%"
    heat_map = report.chart("Final eval/loss by lr and beta")
    assert heat_map.evaluate("plot => plot.data[0].z")[0] == pytest.approx(
        [1.23, 0.753, 0.23, 0.707], abs=0.001
    )
    assert {"pruned", "◆ 0.2301"} <= set(heat_map.locator(".annotation").all_text_contents())
    assert len(report.traces("Settings and final eval/loss", "parallel")) == 22
    assert ticks(report, "Final eval/loss by model", "y") == ["…name-7b-instruct…", "…name-13b-instruct…"]
    assert report.texts(".ranking td:nth-child(4)")[0] == "0.2301 ± 0.0001"
    assert "1.2301 ± 0.0001" in report.texts(".ranking td")


def test_exports_stand_alone_and_are_light_in_the_dark_theme(report):
    report.go("theme=dark")
    content = report.download("eval/loss as SVG")
    by_class = {}
    for node in ElementTree.fromstring(content).iter():
        by_class.setdefault(node.get("class"), []).append("".join(node.itertext()))
    assert [by_class[name] for name in ("gtitle", "xtitle", "ytitle")] == [
        ["eval/loss"],
        ["step"],
        ["eval/loss"],
    ]
    assert (len(by_class["legendtext"]), by_class["legendtext"][0]) == (12, BEST)
    assert "12 of 24 groups" in by_class["annotation-text"][0]
    assert b"fill: rgb(255, 255, 255)" in content
    image = report.download("Final eval/loss by lr and beta as PNG")
    assert image.startswith(b"\x89PNG") and struct.unpack(">I", image[16:20]) == (1920,)

    data = rows_of(report.download("eval/loss as CSV"))
    assert (len(data), data[0]["run"], data[0]["step"], data[0]["eval/loss"]) == (
        118,
        "1e-05-0.1-7b-0",
        "0",
        "3.68",
    )
    assert rows_of(report.download("Final eval/loss by lr as CSV"))[0]["lr"] == "0.00001"
    ranking = rows_of(report.download("the ranking as CSV"))
    assert [(row["rank"], row["note"]) for row in ranking[-2:]] == [("", "pruned")] * 2
    assert report.download("the ranking as Markdown").count(b"|\n") == 26
    assert rb"0.2301 $\pm$ 0.0001" in report.download("the ranking as LaTeX")


def test_the_address_holds_the_tab_the_selection_and_the_zoom(report):
    report.go("tab=Core")
    assert ticks(report, "eval/loss", "x") == ["0", "1", "2", "3", "4"]
    plot, mouse = report.chart("eval/loss").locator(".nsewdrag"), report.page.mouse
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    mouse.move(box["x"] + 100, box["y"] + 80)
    mouse.down()
    mouse.move(box["x"] + 250, box["y"] + 105, steps=3)
    mouse.up()
    report.page.wait_for_url("**zoom=*")
    report.wait()
    zoomed = [pytest.approx(axis_range(report, "eval/loss", axis), abs=0.001) for axis in "xy"]
    assert zoomed[0].expected[0] > 0.5
    assert len(ticks(report, "eval/loss", "y")) >= 3
    assert all(tick.isdigit() for tick in ticks(report, "eval/loss", "x"))

    for button in (BEST, "Single runs", "Runs", "Core"):
        report.click(button)
    report.page.reload()
    report.wait()
    assert report.texts("[aria-selected=true]") == ["Core"]
    assert len(report.traces("eval/loss")) == 22
    assert [axis_range(report, "eval/loss", axis) for axis in "xy"] == zoomed
    report.click("Reset zoom")
    assert "zoom" not in report.page.url and axis_range(report, "eval/loss", "x")[0] < 0


def test_back_keeps_the_samples_under_their_runs_name(report):
    def shown():
        return report.page.locator("#sampled-run").input_value(), report.texts(".answers td")[-1]

    report.go("tab=Samples")
    for index in (1, 2):
        report.page.locator("#sampled-run").select_option(index=index)
    report.back()
    assert shown() == ("1e-05-0.1-7b-1",) * 2
    report.page.goto("about:blank")
    report.page.go_back()
    report.wait()
    assert shown() == ("1e-05-0.1-7b-1",) * 2


def test_hover_gives_logged_values_of_every_group_at_a_logged_step(report):
    report.go("tab=long")
    report.chart("long/noise").hover(force=True)
    title, rows = report.readout()
    step = int(title.removeprefix("step "))
    assert rows == {BEST: (f"{(noisy(step, 0) + noisy(step, 1)) / 2:.5g}", "mean of 2 runs")}
    assert report.texts("#readout .note") == ["Values as logged. The lines are smoothed and binned."]

    report.go("tab=Core&show=all")
    report.chart("eval/loss").locator("..").press("End")
    title, rows = report.readout()
    assert (title, len(rows), rows[PRUNED]) == ("step 4", 24, ("–", "pruned"))
    assert rows["lr=3e-5, beta=0.5, model=…name-7b-instruct…"] == ("0.74712", "1 of 2 runs")


def test_the_selection_is_stated_and_applies_to_charts_and_final_values(report):
    report.go("tab=rare")
    assert report.texts("#shown") == ["Showing the best 12 of 24 groups"]
    assert report.texts(".chart") == []
    assert report.texts("#omitted") == ["Not shown: 1 chart with no data for this selection."]
    report.click("All")
    assert len(report.traces("rare/entropy")) == 6
    report.chart("rare/entropy").locator("..").press("End")
    assert {value for value, _ in report.readout()[1].values()} == {"4.9383e+8", "–"}  # No made-up digits.
    assert (
        len(
            set(report.page.locator("#legend .dot").evaluate_all("dots => dots.map(d => d.style.background)"))
        )
        == 24
    )
    report.click("None")
    assert report.texts("#omitted") == ["No group is selected."]
    report.click("Final values")
    report.click(BEST)
    assert report.texts("#below th") == [
        "Metric",
        f"lr=1e-5, beta=0.1, model={MODELS['7b']}",
        "eval/loss",
        "long/noise",
    ]


def test_one_seed_is_shown_alone_and_its_config_opens(report):
    report.go("tab=Runs")
    report.click("3e-05-0.5-7b-1")
    assert report.texts("dialog h2") == ["3e-05-0.5-7b-1 running"]
    assert report.texts("dialog dd")[:4] == ["0.5", "3e-5", MODELS["7b"], "1"]
    report.page.locator("dialog").get_by_text("Show alone").click()
    report.wait()
    assert [(trace["name"], trace["x"]) for trace in report.traces("eval/loss")] == [
        ("3e-05-0.5-7b-1", [0, 1, 2])
    ]
    report.click("3e-05-0.5-7b-0")
    report.click("Final values")
    assert report.texts("#run-finals dd") == ["0.747121"]


def test_the_search_finds_metrics_in_any_tab(report):
    report.go("tab=Runs&show=all")
    report.press("/", *"ENTR")
    assert report.texts(".chart h3") == report.texts("#below tbody th") == ["rare/entropy"]
    report.press("z")
    assert report.texts("#omitted") == ["No metric matches “ENTRz”."]
    report.back()
    assert report.texts("[aria-selected=true]") == ["Runs"]


def test_tabs_legend_and_values_work_by_keyboard(report):
    report.go("tab=Final+values")
    report.page.get_by_role("tab", selected=True).focus()
    report.press("Home", "ArrowRight")
    assert report.texts("[aria-selected=true]") == ["Core"]
    report.page.locator("[data-select=best]").focus()
    report.press("Tab", "Home", "ArrowRight", "Enter")
    assert report.texts("#shown") == ["Showing 11 of 24 groups"]
    report.press("ArrowLeft", "Shift+Enter")
    report.press("Tab", "Tab", "Tab", "Tab", "Home", "ArrowRight")
    assert report.readout() == ("step 1", {BEST: ("1.8405", "mean of 2 runs")})
    report.press("+", "+")
    assert ticks(report, "eval/loss", "x") == ["1"]


def test_the_theme_follows_the_system_until_it_is_chosen(report):
    def grounds():
        body = report.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return body, report.chart("eval/loss").evaluate("plot => plot.layout.paper_bgcolor")

    report.page.emulate_media(color_scheme="dark")
    report.go("tab=Core")
    assert grounds() == ("rgb(17, 21, 29)", "#1a1f2a")
    report.click("Light theme")
    assert grounds() == ("rgb(246, 247, 249)", "#fff")
    report.page.emulate_media(color_scheme="light")
