"""Formats rankings and comparisons for the terminal."""

import textwrap
from collections.abc import Sequence

from analysis.compare.diff import Comparison
from analysis.compare.examples import ExampleDifferences
from analysis.compare.gates import GateResult, overall_status
from analysis.formatting import RankingRow, ranking_table
from analysis.study.groups import Group, Study
from analysis.study.notices import Notice, data_notices
from analysis.study.significance import Verdict
from stepwell_common.text import listed, table


def ranking_text(study: Study, verdict: Verdict, notices: Sequence[Notice]) -> str:
    def note(group: Group) -> str:
        if not group.finished:
            return listed(dict.fromkeys(run.state for run in group.runs))
        lead = verdict.leads.get(group)
        return "within noise of the first" if lead and lead.within_noise else ""

    assert study.rule
    rows = [RankingRow(group.label, group.score, len(group.runs), note(group)) for group in study.groups]
    guessed = "" if study.question.rule else " (a guess from the names)"
    parts = [
        "\n".join(f"! {notice}" for notice in notices),
        f"Ranked by {study.rule}{guessed}.\n{ranking_table(study.rule, rows)}",
        str(verdict),
    ]
    return "\n\n".join(filter(None, parts))


def comparison_text(found: Comparison, outcomes: Sequence[GateResult]) -> str:
    parts = [f"A: {found.a.name} ({found.a.known_state})\nB: {found.b.name} ({found.b.known_state})"]
    parts += [f"! {notice}" for notice in data_notices([found.a, found.b])]
    parts.append(f"{found.headline}.")
    parts.append(found.config_note or table([["config", "A", "B"], *found.config_rows]))
    if diverged := found.divergence_rows:
        parts.append(table([["metric", "diverges at step", "A", "B", "largest difference"], *diverged]))
    parts += [f"{title}: {', '.join(names)}" for title, names in found.other_metrics.items()]
    if found.examples:
        parts.append(_examples_text(found.examples))
    if found.examples_error:
        parts.append(f"! The examples cannot be compared. {found.examples_error}")
    if outcomes:
        parts.append(table([[outcome.status, str(outcome.gate), outcome.reason] for outcome in outcomes]))
        parts.append(f"Gates: {overall_status(outcomes)}")
    return "\n\n".join(parts)


def _examples_text(differences: ExampleDifferences) -> str:
    lines = [f"{differences.headline}." + (" The largest differences:" if differences.largest else "")]
    for id, a, b, text in differences.rows:
        lines.append(f"\n{id}  A {a}  B {b}")
        shown = [line if len(line) <= 200 else f"{line[:199]}…" for line in text.splitlines() if line.strip()]
        lines += [textwrap.indent("\n".join(shown[:12]), "    ")] if shown else []
    return "\n".join(lines)
