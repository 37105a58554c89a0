"""Writes the page of `stepwell compare`: the differences, then the two runs' curves overlaid."""

import os
from collections.abc import Sequence
from dataclasses import replace

from analysis.compare.diff import Comparison
from analysis.compare.gates import GateResult, overall_status
from analysis.report.markup import Html, card, join, table, tag
from analysis.report.page import TONES, banner
from analysis.report.write import Report, write_study
from analysis.runs.config import settings
from analysis.study.groups import Group, Study
from analysis.study.question import Question


def write_comparison(
    found: Comparison, outcomes: Sequence[GateResult], out: str | os.PathLike[str]
) -> Report:
    runs = {"A": found.a, "B": replace(found.b)}  # a copy, since a run may be compared with itself
    groups = [Group(f"{side}: {run.name}", {"run": side}, settings(run), [run]) for side, run in runs.items()]
    study = Study(Question(title=f"{found.a.name} against {found.b.name}"), groups=groups)
    status = overall_status(outcomes) if outcomes else "none"
    headline = f"Gates: {status}" if outcomes else found.headline
    gates = [(o.gate, tag(f"span.badge.{TONES[o.status]}", o.status), o.reason) for o in outcomes]
    intro = [
        banner(status, headline, found.headline if outcomes else ""),
        _card("Gates", ("Gate", "Outcome", "Why"), gates),
        _card("Config", ("Key", "A", "B"), found.config_rows) or card("Config", tag("p", found.config_note)),
        _card(
            "Where metrics diverge", ("Metric", "Step", "A", "B", "Largest difference"), found.divergence_rows
        ),
        found.examples and _card(found.examples.headline, ("Example", "A", "B", "Text"), found.examples.rows),
        _card(
            "Other metrics",
            ("Finding", "Metrics"),
            [(k, ", ".join(v)) for k, v in found.other_metrics.items()],
        ),
    ]
    return write_study(study, out, join(intro))


def _card(title: str, head: Sequence[str], rows: Sequence[Sequence[object]]) -> Html | None:
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return card(title, table(head, body, ".ranking") if rows else None)
