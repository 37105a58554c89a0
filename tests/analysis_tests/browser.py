"""Opens a page in headless Chromium, with no way out to a network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser
        browser.close()


class Page:
    """A report. `problems` collects console errors, dialogs, and requests for anything but the file."""

    def __init__(self, browser, path):
        self.page = browser.new_page(viewport={"width": 1440, "height": 900})
        self.problems = []
        self.page.on(
            "console", lambda message: message.type == "error" and self.problems.append(message.text)
        )
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.problems.append("a dialog"), dialog.dismiss()))
        self.page.on("request", lambda sent: sent.url != path.as_uri() and self.problems.append(sent.url))
        self.page.goto(path.as_uri())
        self.wait()

    def wait(self):
        self.page.wait_for_selector("body[data-drawn=true]", timeout=120_000)

    def click(self, text):
        self.page.locator("button").get_by_text(text, exact=True).first.click()
        self.wait()

    def chart(self, metric):
        heading = self.page.get_by_role("heading", name=metric, exact=True)
        return self.page.locator("#charts .chart").filter(has=heading).locator(".plot")

    def traces(self, metric, kind="line"):
        return [
            trace for trace in self.chart(metric).evaluate("plot => plot.data") if trace.get("meta") == kind
        ]
