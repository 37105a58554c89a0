"""The page of `stepwell compare`: the two runs' curves overlaid, under what was found."""

import os
from collections.abc import Sequence
from dataclasses import replace

from analysis.compare.diff import Comparison
from analysis.compare.gates import GateResult, overall_status
from analysis.formatting import format_number
from analysis.report.markup import Html, join, table, tag
from analysis.report.page import TONES, banner
from analysis.report.write import Report, write_study
from analysis.runs.config import format_value, settings
from analysis.study.groups import Group, Study
from analysis.study.question import Question


def write_comparison(
    found: Comparison, outcomes: Sequence[GateResult], out: str | os.PathLike[str]
) -> Report:
    runs = {"A": found.a, "B": replace(found.b)}  # a copy, since a run may be held against itself
    groups = [Group(f"{side}: {run.name}", {"run": side}, settings(run), [run]) for side, run in runs.items()]
    study = Study(Question(title=f"{found.a.name} against {found.b.name}"), groups=groups)
    status = overall_status(outcomes) if outcomes else "none"
    headline = f"Gates: {status}" if outcomes else found.headline
    gates = [(o.gate, tag(f"span.badge.{TONES[o.status]}", o.status), o.reason) for o in outcomes]
    config = [(key, format_value(a), format_value(b)) for key, (a, b) in found.config.items()]
    diverged = [
        (name, f"{p.step:,.0f}", format_number(p.a, 9), format_number(p.b, 9), format_number(p.largest, 2))
        for name, p in found.diverged.items()
    ]
    intro = [
        banner(status, headline, found.headline if outcomes else ""),
        _card("Gates", ("Gate", "Outcome", "Why"), gates),
        _card("Config", ("Key", "A", "B"), config),
        _card("Where metrics first part", ("Metric", "Step", "A", "B", "Largest difference"), diverged),
        _card(
            "Other metrics",
            ("Finding", "Metrics"),
            [(k, ", ".join(v)) for k, v in found.other_metrics.items()],
        ),
    ]
    return write_study(study, out, join(intro))


def _card(title: str, head: Sequence[str], rows: Sequence[Sequence[object]]) -> Html | None:
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return (
        tag("div.card", tag("h3", title), table((tag("th", h) for h in head), body, ".ranking"))
        if rows
        else None
    )
