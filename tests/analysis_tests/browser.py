"""Opens a page in headless Chromium, with no way out to a network."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # Emulating one costs CPU time.


@contextmanager
def chromium():
    """Yield a tab. Pages take turns in it, since a new window costs more than a report does."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET + NO_GPU)
        yield browser.new_page(viewport={"width": 1440, "height": 900})
        browser.close()


class Page:
    """A report. `problems` collects console errors, dialogs, and requests for files not in `loads`."""

    def __init__(self, tab, path, loads=(), address=""):
        self.page, self.problems = tab, []
        own = (path.as_uri(), "blob:", *(path.with_name(name).as_uri() for name in loads))
        self._listeners = {
            "console": lambda message: message.type == "error" and self.problems.append(message.text),
            "pageerror": lambda error: self.problems.append(str(error)),
            "dialog": lambda dialog: (self.problems.append("a dialog"), dialog.dismiss()),
            "request": lambda sent: sent.url.startswith(own) or self.problems.append(sent.url),
        }
        tab.set_default_timeout(120_000)
        tab.goto("about:blank")  # The last page's requests are not this one's problems.
        for event, listener in self._listeners.items():
            tab.on(event, listener)
        tab.goto(path.as_uri() + (address and f"#{address}"))
        self.wait()

    def close(self):
        for event, listener in self._listeners.items():
            self.page.remove_listener(event, listener)

    def wait(self):
        self.page.wait_for_selector("body[data-drawn=true]")

    def go(self, address=""):
        """Follow a link to a view of this page."""
        self.page.evaluate(
            "hash => new Promise(done => { addEventListener('popstate', done); location.hash = hash })",
            address,
        )
        self.wait()

    def back(self):
        self.page.evaluate("new Promise(done => { addEventListener('popstate', done); history.back() })")
        self.wait()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.wait()

    def texts(self, selector):
        return self.page.locator(f"{selector} >> visible=true").all_text_contents()

    def download(self, label):
        with self.page.expect_download() as started:
            self.page.get_by_label(f"Download {label}", exact=True).click()
        return started.value.path().read_bytes()

    def readout(self):
        """The title of the values that are being read, and each row's value and note by its name."""
        rows = self.page.locator("#readout tr").evaluate_all(
            "rows => rows.map(r => [...r.cells].map(c => c.textContent))"
        )
        return self.texts("#readout b")[0], {name: (value, note) for name, value, note in rows}

    def click(self, text):
        self.page.locator("button:visible").get_by_text(text, exact=True).first.click()
        self.wait()

    def chart(self, metric):
        heading = self.page.get_by_role("heading", name=metric, exact=True)
        return self.page.locator(".chart").filter(has=heading).locator(".plot")

    def traces(self, metric, kind="line"):
        return [
            trace for trace in self.chart(metric).evaluate("plot => plot.data") if trace.get("meta") == kind
        ]
