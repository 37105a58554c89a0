"""Lays out what the page says: the verdict and notices on top, then the tabs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from analysis.report import tables
from analysis.report.chart_data import overview_metrics, page_data
from analysis.report.colours import Colours, colours
from analysis.report.downsampling import Curves
from analysis.report.markup import Html, card, join, tag
from analysis.report.progress import Progress, members_card, progress_line
from analysis.report.ranking_files import ranking_files
from analysis.report.swept import effects, scored_groups, swept_keys
from analysis.runs.config import differing_keys
from analysis.runs.metric_names import assign_tabs
from analysis.study.groups import Study
from analysis.study.notices import Notice
from analysis.study.significance import Verdict
from stepwell_common.text import count, listed

TONES = {"decided": "good", "likely": "fair", "undecided": "unsure", "incomparable": "bad", "none": "plain"}
TONES |= {"pass": "good", "inconclusive": "unsure", "fail": "bad"}


@dataclass(frozen=True)
class Content:
    """All that changes when runs go on. `parts` is the HTML of the page's regions, by their ids."""

    title: str
    parts: dict[str, Html]
    tabs: dict[str, list[str]]  # The metrics of each.
    data: dict[str, Any]


def lay_out(
    study: Study,
    curves: Curves,
    verdict: Verdict,
    notices: Sequence[Notice],
    intro: str | None,
    progress: Progress,
    is_live: bool,
) -> Content:
    colour, members = colours(study), members_card(progress)
    overview = Html(intro) if intro else _overview(study, verdict, colour, members if is_live else None)
    above = {
        "Overview": overview,
        "Samples": card("Answers before and after training", tables.samples(study)),
        "Runs": _runs(study, curves, colour, None if is_live else members),
    }
    finals = card("Mean ± standard deviation over finished runs", tables.final_values(study, colour))
    below = {"Final values": finals}  # The controls apply to it, so it comes after them.
    tabs = {"Overview": overview_metrics(study, curves.metrics)}
    for name, metrics in assign_tabs(curves.metrics).items():
        tabs[f"{name}/" if name in above | below else name] = metrics
    tabs |= {name: [] for name in ("Samples", "Final values", "Runs") if (above | below)[name] is not None}

    def panels(found: dict[str, Html | None]) -> Html:
        return join(
            tag("section.panel", html, data_panel=name, hidden=None if name == "Overview" else "")
            for name, html in found.items()
        )

    title = study.question.title or _title(study)
    status, headline = verdict.status, verdict.headline
    if is_live and progress.goes_on:
        status, headline = "none", f"So far · {headline}"
    summary = [
        progress_line(progress) if is_live and progress.members else None,
        banner(status, headline, verdict.detail) if study.groups and not intro else None,
        tag("ul.notices", *(tag("li", tag("b", f"{n.title}. "), n.text) for n in notices))
        if notices
        else None,
    ]
    parts = {
        "heading": join([tag("h1", title), tag("p.faint", _subtitle(study))]),
        "summary": join(summary),
        "tabs": join(tag("button", name, role="tab", data_tab=name, aria_controls="view") for name in tabs),
        "above": panels(above),
        "below": panels(below),
    }
    data = page_data(study, curves, colour) | {"title": title, "tabs": list(tabs.items())}
    return Content(title, parts, tabs, data | {"ranking": ranking_files(study, verdict)})


def banner(status: str, headline: str, detail: str) -> Html:
    return tag(f"div.verdict.{TONES[status]}", tag("h2", headline), tag("p", detail))


def _title(study: Study) -> str:
    sweeps = {str(run.get("run.group") or "") for run in study.runs}
    if len(sweeps) == 1 and (sweep := sweeps.pop()):
        return sweep
    keys = [] if study.question.groups else study.question.by or swept_keys(study)
    return f"Runs by {listed(keys, 3)}" if keys else "Comparison of runs"


def _subtitle(study: Study) -> str:
    if not study.groups:
        return "No run has started"
    parts = [f"{count(len(study.runs), 'run')} in {count(len(study.groups), 'group')}"]
    if study.left_out:
        parts.append(f"{len(study.left_out)} left out")
    if study.rule:
        parts.append(f"ranked by {study.rule}" + ("" if study.question.rule else " (a guess from the names)"))
    return " · ".join(parts)


def _overview(study: Study, verdict: Verdict, colour: Colours, members: Html | None) -> Html:
    if not study.groups:
        return join([members])
    keys = differing_keys([group.settings for group in study.groups])
    note = "Means of final values ± standard deviation over seeds."
    if keys:
        note += f" The groups' settings differ {'only ' if len(keys) == 1 else ''}in {listed(keys, 8)}."
    downloads = (
        tag("button.small", text, data_ranking=extension, aria_label=f"Download the ranking as {text}")
        for extension, text in {"csv": "CSV", "md": "Markdown", "tex": "LaTeX"}.items()
    )
    heading = tag("div.heading", tag("h3", "Ranking"), tag("span.downloads", *downloads))
    ranking = tag("div.card", heading, tables.ranking(study, verdict, colour), tag("p.note", note))
    labels_say_it = all(f"{key}=" in group.label for key in keys for group in study.groups)
    settings = (
        None if labels_say_it else card("Settings that differ", tables.different_settings(study, colour))
    )
    left = tag("div.stack", ranking, _importance(study), settings)
    lead = tag("div.lead", left, tag("div.stack", id="first-sweep"))
    return join([members, lead, tag("div.charts", id="sweeps")])


def _importance(study: Study) -> Html | None:
    if study.rule is None:
        return None
    scored = len(scored_groups(study))
    note = f"How much of the variance in {study.rule.goal.metric} between groups each setting explains alone."
    if scored < len(study.groups):
        note += f" Only the {scored} ranked groups count, which understates a setting that got runs pruned."
    found = tables.importance(effects(study, swept_keys(study)))
    return card("Which setting mattered", found, tag("p.note", note))


def _runs(study: Study, curves: Curves, colour: Colours, members: Html | None) -> Html:
    return join(
        [
            card("Runs", tables.runs(study, curves.lengths, colour)),
            members,
            card("Left out", tables.left_out(study)),
            card("Settings that differ", tables.different_settings(study, colour)),
            card("Settings that all groups share", tables.shared_settings(study)),
        ]
    )
