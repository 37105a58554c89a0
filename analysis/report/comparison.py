"""The page of `stepwell compare`: the two runs' curves overlaid, under what was found."""

import os
from collections.abc import Sequence
from dataclasses import replace

from analysis.comparison import Comparison
from analysis.figures import figure
from analysis.gates import Outcome, overall
from analysis.question import Question
from analysis.report import Report, write_study
from analysis.report.markup import Html, join, table, tag
from analysis.report.page import TONES, banner
from analysis.settings import settings, show
from analysis.study import Group, Study


def write_comparison(found: Comparison, outcomes: Sequence[Outcome], out: str | os.PathLike[str]) -> Report:
    runs = {"A": found.a, "B": replace(found.b)}  # a copy, since a run may be held against itself
    groups = [Group(f"{side}: {run.name}", {"run": side}, settings(run), [run]) for side, run in runs.items()]
    study = Study(Question(title=f"{found.a.name} against {found.b.name}"), groups=groups)
    status = overall(outcomes) if outcomes else "none"
    headline = f"Gates: {status}" if outcomes else found.headline
    gates = [(o.gate, tag(f"span.badge.{TONES[o.status]}", o.status), o.reason) for o in outcomes]
    config = [(key, show(a), show(b)) for key, (a, b) in found.config.items()]
    parted = [
        (name, f"{p.step:,.0f}", figure(p.a, 9), figure(p.b, 9), figure(p.largest, 2))
        for name, p in found.parted.items()
    ]
    opening = [
        banner(status, headline, found.headline if outcomes else ""),
        _card("Gates", ("Gate", "Outcome", "Why"), gates),
        _card("Config", ("Key", "A", "B"), config),
        _card("Where metrics first part", ("Metric", "Step", "A", "B", "Largest difference"), parted),
        _card("Other metrics", ("Finding", "Metrics"), [(k, ", ".join(v)) for k, v in found.lists.items()]),
    ]
    return write_study(study, out, join(opening))


def _card(title: str, head: Sequence[str], rows: Sequence[Sequence[object]]) -> Html | None:
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return (
        tag("div.card", tag("h3", title), table((tag("th", h) for h in head), body, ".ranking"))
        if rows
        else None
    )
