"""Wraps a page's content in one HTML document, with its controls, style and scripts."""

from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from analysis.report.markup import Html, script_json, tag
from analysis.report.page import Content

# The browser itself then refuses any request that the page might try to make.
POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; "
    "script-src 'unsafe-inline' 'unsafe-eval'"
)
LIVE_POLICY = f"{POLICY} 'self' file:"
SCRIPTS = "dom state series axes curves finals readout export cards controls runs live page"


def document(content: Content, data: Html, revision: str, live_files: list[str] | None) -> bytes:
    """Build the document. `live_files` names the stamp and the update that a live page loads."""

    def part(name: str, id: str, **attributes: str) -> Html:
        return tag(name, content.parts[id], id=id, **attributes)

    live = live_files and {"revision": revision, "files": list(map(quote, live_files))}
    body = tag(
        "main",
        tag(
            "header",
            part("div", "heading"),
            tag("span.note", id="live"),
            tag("button.small", "Dark theme", id="theme"),
        ),
        part("div", "summary"),
        tag(
            "nav",
            part("div", "tabs", role="tablist"),
            tag(
                "input", id="search", type="search", placeholder="Search metrics", aria_label="Search metrics"
            ),
        ),
        tag(
            "div",
            part("div", "above"),
            _controls(),
            tag("div.charts", id="charts"),
            tag("p.note", id="omitted"),
            part("div", "below"),
            tag("div.card", id="run-finals", hidden=""),
            id="view",
            role="tabpanel",
        ),
        tag("dialog", id="config", aria_label="A run's config"),
        tag("div", id="readout", role="status", hidden=""),
    )
    scripts = {
        ' type="application/json" id="study"': data,
        ' type="application/json" id="following"': script_json(live),
        ' id="plotly"': _plotly(),
        "": '"use strict";\n' + "".join(_asset(f"{name}.js") for name in SCRIPTS.split()),
    }
    head = [
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{LIVE_POLICY if live else POLICY}">'),
        Html('<link rel="icon" href="data:,">'),
        tag("title", content.title),
        tag("style", _asset("page.css")),
    ]
    # Joined once, since the scripts are megabytes and each nested `tag` would copy them.
    pieces = ['<!doctype html>\n<html lang="en">', tag("head", *head), "<body>", body]
    for attributes, script in scripts.items():
        pieces += [f"<script{attributes}>", script, "</script>"]
    return b"".join(piece.encode(errors="replace") for piece in [*pieces, "</body></html>\n"])


def _plotly() -> str:
    """Read Plotly's script from its package. `get_plotlyjs` would spend longer on imports than on that."""
    [folder] = find_spec("plotly").submodule_search_locations  # type: ignore[misc, union-attr]
    return Path(folder, "package_data", "plotly.min.js").read_text(encoding="utf-8")


def _asset(name: str) -> Html:
    return Html(Path(__file__).with_name("browser").joinpath(name).read_text(encoding="utf-8"))


def _controls() -> Html:
    axes = {"step": "Step", "percent": "% of run", "time": "Time"}
    options = {"single": "Single runs", "band": "Spread", "smooth": "Smooth", "log": "Log losses"}
    key = (
        "Line: mean over a group's runs. Band: lowest to highest value. "
        "Dashed: some runs have not finished. ×: NaN or infinity."
    )
    return tag(
        "div",
        tag(
            "div.options",
            tag("div.segments", *(tag("button", text, data_axis=axis) for axis, text in axes.items())),
            tag("div.toggles", *(tag("button", text, data_option=name) for name, text in options.items())),
            tag("span.note", key),
            id="options",
        ),
        tag(
            "div.selection",
            tag("span", id="shown", role="status"),
            *(tag("button.small", text, data_select=text.lower()) for text in ("All", "None", "Best")),
            tag("div.legend", id="legend", role="group", aria_label="Groups"),
        ),
        id="controls",
    )
