"""Formats metrics, and the ranking table, for people to read."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from analysis.ranking import GroupScore, Rule
from stepwell_common.text import table


def format_number(value: float, digits: int = 4) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "−∞"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def format_means(scores: Sequence[GroupScore[Any]], metric: str) -> list[tuple[str, str]]:
    """Format each group's mean and standard deviation, with equal decimals so that they line up."""
    means = [score.metrics.get(metric) for score in scores]
    finite = [mean for mean in means if mean is not None and math.isfinite(mean)]
    sizes = [abs(mean) for mean in finite if mean] or [1]
    decimals = max(0, 3 - math.floor(math.log10(min(sizes))))
    spreads = [score.stdev(metric) for score in scores]
    if all(mean.is_integer() for mean in finite) and not any(spreads):
        decimals = 0
    lines_up = decimals <= 6 and max(sizes) < min(1e12, 1e3 * min(sizes))

    def write(value: float, digits: int) -> str:
        fits = lines_up and math.isfinite(value) and (value == 0 or round(value, decimals) != 0)
        return f"{value:,.{decimals}f}" if fits else format_number(value, digits)

    return [
        (
            "–" if mean is None else write(mean, 4),
            "" if spread is None or not any(spreads) else write(spread, 2),
        )
        for mean, spread in zip(means, spreads, strict=True)
    ]


class RankingRow(NamedTuple):
    label: str
    score: GroupScore[Any]
    runs: int  # With those that did not finish.
    note: str


def ranking_table(rule: Rule, rows: Sequence[RankingRow]) -> str:
    """Format groups, given best first, as the table that `rank` and `sweep` print."""
    columns = [format_means([row.score for row in rows], goal.metric) for goal in rule.goals]
    lines = [["#", "group", "runs", *(goal.metric for goal in rule.goals), ""]]
    for index, (label, score, runs, note) in enumerate(rows):
        place = "-" if score.signed_mean(rule.goal) is None else str(index + 1)
        finished = str(runs) if score.runs == runs else f"{score.runs} of {runs}"
        lines.append([place, label, finished, *(" ± ".join(filter(None, c[index])) for c in columns), note])
    return table(lines)
