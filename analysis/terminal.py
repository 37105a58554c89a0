"""Rankings and comparisons as plain text."""

import re
from collections.abc import Sequence

from analysis.comparison import Comparison
from analysis.errors import listed
from analysis.figures import figure, written_means
from analysis.gates import Outcome, overall
from analysis.noise import Verdict
from analysis.notices import Notice, data_notices
from analysis.settings import show
from analysis.study import Study


def printable(text: str) -> str:
    """A name must not be able to move the cursor or recolour the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def ranking_text(study: Study, verdict: Verdict, notices: Sequence[Notice]) -> str:
    goals = study.rule.goals if study.rule else []
    rows = [["#", "group", "runs", *(goal.metric for goal in goals), ""]]
    means = [written_means(study.groups, goal.metric) for goal in goals]
    for place, group in enumerate(study.groups, 1):
        lead = verdict.leads.get(group)
        remark = "within noise of the first" if lead and lead.within_noise else ""
        rows.append(
            [
                str(place) if goals and group.standing.score(goals[0]) is not None else "-",
                group.label,
                str(len(group.finished)) + (f" of {len(group.runs)}" if group.finished != group.runs else ""),
                *(" ± ".join(filter(None, column[place - 1])) for column in means),
                remark if group.finished else listed(dict.fromkeys(run.state for run in group.runs)),
            ]
        )
    rule = (
        f"Ranked by {study.rule}{'' if study.question.rule else ' (a guess from the names)'}.\n"
        if goals
        else ""
    )
    parts = [
        "\n".join(f"! {notice}" for notice in notices),
        rule + columns(rows),
        f"{verdict.headline}.\n{verdict.detail}",
    ]
    return printable("\n\n".join(filter(None, parts)))


def comparison_text(found: Comparison, outcomes: Sequence[Outcome]) -> str:
    parts = [f"A: {found.a.name} ({found.a.state})\nB: {found.b.name} ({found.b.state})"]
    parts += [f"! {notice}" for notice in data_notices([found.a, found.b])]
    parts.append(f"{found.headline}.")
    config = [[key, show(a), show(b)] for key, (a, b) in found.config.items()]
    parts.append(columns([["config", "A", "B"], *config]) if config else "The configs are the same.")
    if parted := [
        [name, f"{p.step:,.0f}", *_apart(p.a, p.b), figure(p.largest, 2)] for name, p in found.parted.items()
    ]:
        parts.append(columns([["metric", "parts at step", "A", "B", "largest difference"], *parted]))
    parts += [f"{title}: {', '.join(names)}" for title, names in found.lists.items()]
    if outcomes:
        parts.append(columns([[outcome.status, str(outcome.gate), outcome.reason] for outcome in outcomes]))
        parts.append(f"Gates: {overall(outcomes)}")
    return printable("\n\n".join(parts))


def _apart(a: float, b: float) -> tuple[str, str]:
    """Two values, with enough digits to tell them apart."""
    digits = next((digits for digits in (5, 9) if figure(a, digits) != figure(b, digits)), 17)
    return figure(a, digits), figure(b, digits)
