"""Lays the page out: the verdict and notices on top, then the tabs."""

from collections.abc import Sequence
from importlib.resources import files

from plotly.offline import get_plotlyjs

from analysis.report import tables
from analysis.report.chart_data import colours, page_data, swept_keys, tab_data
from analysis.report.downsampling import Curves
from analysis.report.markup import Html, card, data_block, join, tag
from analysis.runs.config import differing_keys
from analysis.runs.metric_names import assign_tabs
from analysis.study.groups import Study
from analysis.study.notices import Notice
from analysis.study.significance import Verdict
from stepwell_common.text import count, listed

# The browser itself then refuses any request that the page might try to make.
POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; "
    "style-src 'unsafe-inline'; img-src data: blob:"
)
OVERVIEW_CURVES = 6
TONES = {"decided": "good", "likely": "fair", "undecided": "unsure", "incomparable": "bad", "none": "plain"}
TONES |= {"pass": "good", "inconclusive": "unsure", "fail": "bad"}


def render(
    study: Study, curves: Curves, verdict: Verdict, notices: Sequence[Notice], intro: str | None
) -> tuple[str, dict[str, list[str]]]:
    """Render the page. Returns its HTML, and the metrics of each tab."""
    colour = colours(study)
    metric_tabs = assign_tabs(curves.metrics)
    ranked_by = (
        [goal.metric for goal in study.rule.goals if goal.metric in curves.metrics] if study.rule else []
    )
    leading = [*ranked_by, *({"train/loss"} & curves.metrics.keys()), *next(iter(metric_tabs.values()), [])]
    overview = list(dict.fromkeys(leading))[:OVERVIEW_CURVES]

    panels: list[tuple[str, Html | None, list[str]]] = [
        ("Overview", Html(intro) if intro else _overview(study, verdict, colour), overview),
        *((title, Html(), names) for title, names in metric_tabs.items()),
        ("Samples", card("Answers before and after training", tables.samples(study)), []),
        (
            "Final values",
            card("Mean ± standard deviation over finished runs", tables.final_values(study, colour)),
            [],
        ),
        ("Runs", _runs(study, curves, colour), []),
    ]
    panels = [panel for panel in panels if panel[1] is not None]
    title = study.question.title or _title(study)
    body = [
        tag("header", tag("h1", title), tag("p.faint", _subtitle(study))),
        None if intro else banner(verdict.status, verdict.headline, verdict.detail),
        tag("ul.notices", *(tag("li", tag("b", f"{n.title}. "), n.text) for n in notices))
        if notices
        else None,
        tag(
            "nav",
            *(tag("button", name, role="tab", data_tab=i) for i, (name, _, _) in enumerate(panels)),
            role="tablist",
        ),
        *(
            tag("section.panel", html, hidden="" if i else None, role="tabpanel")
            for i, (_, html, _) in enumerate(panels)
        ),
        _controls(study, colour),
        tag("div.charts", id="charts"),
    ]
    scripts = [
        data_block("study", page_data(study, curves)),
        *(
            data_block(f"tab-{i}", tab_data(names, study.runs, curves))
            for i, (_, _, names) in enumerate(panels)
        ),
        tag("script", Html(get_plotlyjs())),
        tag("script", *map(_asset, ("series.js", "charts.js", "page.js"))),
    ]
    head = [
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html(
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}"><link rel="icon" href="data:,">'
        ),
        tag("title", title),
        tag("style", _asset("page.css")),
    ]
    html = tag("html", tag("head", *head), tag("body", tag("main", *body), *scripts), lang="en")
    return f"<!doctype html>\n{html}\n", {name: [] for name, _, _ in panels} | {
        "Overview": overview
    } | metric_tabs


def banner(status: str, headline: str, detail: str) -> Html:
    return tag(f"div.verdict.{TONES[status]}", tag("h2", headline), tag("p", detail))


def _asset(name: str) -> Html:
    return Html(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _title(study: Study) -> str:
    sweeps = {str(run.get("run.group") or "") for run in study.runs}
    if len(sweeps) == 1 and (sweep := sweeps.pop()):
        return sweep
    keys = [] if study.question.groups else study.question.by or swept_keys(study)
    return f"Runs by {listed(keys, 3)}" if keys else "Comparison of runs"


def _subtitle(study: Study) -> str:
    parts = [f"{count(len(study.runs), 'run')} in {count(len(study.groups), 'group')}"]
    if study.left_out:
        parts.append(f"{len(study.left_out)} left out")
    if study.rule:
        parts.append(f"ranked by {study.rule}" + ("" if study.question.rule else " (a guess from the names)"))
    return " · ".join(parts)


def _overview(study: Study, verdict: Verdict, colour: tables.Colours) -> Html:
    keys = differing_keys([group.settings for group in study.groups])
    note = "Means of final values ± standard deviation over seeds."
    if keys:
        note += f" The groups' settings differ {'only ' if len(keys) == 1 else ''}in {listed(keys, 8)}."
    ranking = card("Ranking", tables.ranking(study, verdict, colour), tag("p.note", note))
    labels_say_it = all(f"{key}=" in group.label for key in keys for group in study.groups)
    settings = (
        None if labels_say_it else card("Settings that differ", tables.different_settings(study, colour))
    )
    lead = tag("div.lead", tag("div.stack", ranking, settings), tag("div.stack", id="first-sweep"))
    return join([lead, tag("div.charts", id="sweeps")])


def _runs(study: Study, curves: Curves, colour: tables.Colours) -> Html:
    return join(
        [
            card("Runs", tables.runs(study, curves.lengths, colour)),
            card("Left out", tables.left_out(study)),
            card("Settings that differ", tables.different_settings(study, colour)),
            card("Settings that all groups share", tables.shared_settings(study)),
        ]
    )


def _controls(study: Study, colour: tables.Colours) -> Html:
    axes = {"step": "Step", "percent": "% of run", "time": "Time"}
    options = {"single": "Single runs", "band": "Spread", "smooth": "Smooth", "log": "Log losses"}
    place = {group: index for index, group in enumerate(study.groups)}
    hint = "Click to hide or show; double-click to show alone"
    return tag(
        "div",
        tag(
            "div.options",
            tag("div.segments", *(tag("button", text, data_axis=axis) for axis, text in axes.items())),
            tag(
                "div.toggles", *(tag("button", text, data_option=option) for option, text in options.items())
            ),
            tag(
                "span.note",
                "Line: mean over a group's runs. Band: lowest to highest value. "
                "Dashed: some runs have stopped. ×: NaN or infinity.",
            ),
        ),
        tag(
            "div.legend",
            *(tag("button", tables.group_label(g, colour), data_group=place[g], title=hint) for g in colour),
        ),
        id="controls",
    )
