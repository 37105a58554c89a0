"""A page that is open on file:// follows a running sweep, or any source under `report --watch`."""

import json
import signal

import psutil
import pytest

from tests.analysis_tests.archives import history, write_run
from tests.analysis_tests.browser import Page, chromium, needs_chromium
from tests.project import is_gone, until

pytestmark = needs_chromium

EXPERIMENT = """
@dataclass(frozen=True)
class Config:
    lr: int = 1

@step
def train(ctx, lr: int):
    for n in range(ctx.last_checkpoint.step + 1 if ctx.last_checkpoint else 1, 9):
        ctx.log({"loss": lr / n}, step=n)
        ctx.progress(n, 8)
        if ctx.checkpoint_due:
            with ctx.checkpoint(n) as folder:
                (folder / "state").touch()
        while n in (6, 7) and not os.path.exists(f"after-{n}"):
            time.sleep(0.05)

def build(config: Config):
    return train(config.lr)
"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as tab:
        yield tab


def follow(tab, path):
    until(lambda: path.with_name(f"{path.stem}_live.js").exists(), 120)
    return Page(tab, path, loads=[f"{path.stem}_live.js", f"{path.stem}_update.js"])


def test_an_open_page_follows_a_sweep_and_keeps_its_view(lab, tab):
    lab.project.script(EXPERIMENT)
    lab.project.write("stepwell.toml", "prices = { cpu = 3600 }")
    lab.write("matrix: {lr: [1, 2]}\nselect: {minimize: loss}\nhalving: true")
    sweep = lab.start()
    printed = next(line for line in sweep.stderr if line.startswith("Report: "))
    report = follow(tab, lab.project.folder / printed.removeprefix("Report: ").strip())
    page = report.page
    page.locator(".members tr", has_text="train: 6 of 8").wait_for()
    report.wait()
    assert report.texts(".members .badge") == ["running", "pruned"]
    assert all(float(cost.removeprefix("$")) > 0 for cost in report.texts(".members td.number"))
    assert report.texts(".verdict h2")[0].startswith("So far")
    assert "may change" in report.texts(".progress")[0]

    report.go("tab=Core&zoom=loss@2_7.5__")
    report.click("lr=2")
    page.evaluate("window.wasNotReloaded = true")
    lab.project.write("after-6", "")
    page.wait_for_function("document.querySelector('#charts .plot').data[0].x.length === 7")
    assert page.evaluate("[window.wasNotReloaded, document.activeElement.textContent]") == [True, "lr=2"]
    assert report.texts("#live .badge") == ["Live"]

    lab.project.write("after-7", "")
    assert lab.project.finish(sweep).json["winner"] == {"lr": 1}
    page.locator(".progress").wait_for(state="detached")
    report.wait()
    assert report.texts("[aria-selected=true]") == ["Core"]
    assert [(trace["name"], trace["x"][-1]) for trace in report.traces("loss")] == [("lr=1", 8)]
    assert report.chart("loss").evaluate("plot => plot.layout.xaxis.range") == [2, 7.5]
    report.click("Runs")
    assert report.texts(".members .badge") == ["finished", "pruned"]
    assert report.problems == []
    report.close()


def test_a_sweep_that_is_killed_leaves_nothing_updating_its_report(lab):
    lab.project.script(EXPERIMENT)
    lab.write("matrix: {lr: [1]}")
    sweep = lab.start()

    def followers():
        children = psutil.Process(sweep.pid).children(recursive=True)
        return [child for child in children if not is_gone(child) and "follow()" in " ".join(child.cmdline())]

    (follower,) = until(followers)
    sweep.kill()
    lab.project.write("after-6", "")
    lab.project.write("after-7", "")
    until(lambda: is_gone(follower))


def test_watch_follows_an_archive_from_before_its_first_run(project, tab):
    archive, path = project.folder / "archive", project.folder / "my #1 page.html"
    archive.mkdir()
    watch = project.start(
        "-P", "-m", "stepwell", "report", "archive", "--watch", "--out", path.name, "--json"
    )
    report = follow(tab, path)
    report.page.locator("#live", has_text="holds no runs").wait_for()

    text = "<img src=x onerror=alert(1)></script>"
    write_run(project.folder, text, history([3, 2]), {"lr": 1}, folder="a", state="running").rename(
        archive / "a"
    )
    report.page.locator(".members").wait_for()
    assert report.texts(".members td") == [text, "running", "step 1", "unknown"]

    (archive / "a/config.json").write_text('{"lr": ')  # As if it were being written.
    report.page.locator("#live", has_text="config.json").wait_for()
    assert report.traces("train/loss")[0]["y"] == [3, 2]
    (archive / "a/config.json").write_text(json.dumps({"lr": 1}))

    watch.send_signal(signal.SIGINT)
    assert project.finish(watch).json["report"] == path.name
    report.page.locator(".progress").wait_for(state="detached")
    assert b"_live.js" not in path.read_bytes()
    assert not list(project.folder.glob("*_update.js"))
    assert report.problems == []
    report.close()
