"""Rankings and comparisons as plain text."""

from collections.abc import Sequence

from analysis.comparison import Comparison
from analysis.figures import RankingRow, figure, ranking_table
from analysis.gates import Outcome, overall
from analysis.noise import Verdict
from analysis.notices import Notice, data_notices
from analysis.settings import show
from analysis.study import Group, Study
from stepwell_common.text import listed, printable, table


def ranking_text(study: Study, verdict: Verdict, notices: Sequence[Notice]) -> str:
    def note(group: Group) -> str:
        if not group.finished:
            return listed(dict.fromkeys(run.state for run in group.runs))
        lead = verdict.leads.get(group)
        return "within noise of the first" if lead and lead.within_noise else ""

    assert study.rule
    rows = [RankingRow(group.label, group.standing, len(group.runs), note(group)) for group in study.groups]
    guessed = "" if study.question.rule else " (a guess from the names)"
    parts = [
        "\n".join(f"! {notice}" for notice in notices),
        f"Ranked by {study.rule}{guessed}.\n{ranking_table(study.rule, rows)}",
        f"{verdict.headline}.\n{verdict.detail}",
    ]
    return printable("\n\n".join(filter(None, parts)))


def comparison_text(found: Comparison, outcomes: Sequence[Outcome]) -> str:
    parts = [f"A: {found.a.name} ({found.a.state})\nB: {found.b.name} ({found.b.state})"]
    parts += [f"! {notice}" for notice in data_notices([found.a, found.b])]
    parts.append(f"{found.headline}.")
    config = [[key, show(a), show(b)] for key, (a, b) in found.config.items()]
    parts.append(table([["config", "A", "B"], *config]) if config else "The configs are the same.")
    if parted := [
        [name, f"{p.step:,.0f}", *_apart(p.a, p.b), figure(p.largest, 2)] for name, p in found.parted.items()
    ]:
        parts.append(table([["metric", "parts at step", "A", "B", "largest difference"], *parted]))
    parts += [f"{title}: {', '.join(names)}" for title, names in found.lists.items()]
    if outcomes:
        parts.append(table([[outcome.status, str(outcome.gate), outcome.reason] for outcome in outcomes]))
        parts.append(f"Gates: {overall(outcomes)}")
    return printable("\n\n".join(parts))


def _apart(a: float, b: float) -> tuple[str, str]:
    """Two values, with enough digits to tell them apart."""
    digits = next((digits for digits in (5, 9) if figure(a, digits) != figure(b, digits)), 17)
    return figure(a, digits), figure(b, digits)
