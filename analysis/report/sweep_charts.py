"""Builds the charts of final values: against each setting, as a heat map, and as parallel coordinates."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from analysis.formatting import format_means, format_number
from analysis.report.labels import tick_labels
from analysis.report.swept import effects, is_number, levels, places, scored_groups, swept_keys
from analysis.runs.config import canonical, format_value
from analysis.study.groups import Study
from analysis.study.noise import standard_error
from analysis.study.students_t import Z

type Chart = dict[str, Any]

MAX_LEVELS = 12


def sweep_charts(study: Study) -> list[Chart]:
    if study.rule is None:
        return []
    swept = swept_keys(study)
    by_effect = list(dict.fromkeys([*(effect.key for effect in effects(study, swept)), *swept]))
    keys: list[str | None] = [None, *by_effect] if not swept or study.question.groups else [*by_effect]
    charts = [_against(study, goal.metric, key) for key in keys for goal in study.rule.goals]
    if len(swept) > 1 and len(scored_groups(study)) > 1:
        heat_map = _heat_map(study, by_effect)
        parallel = None if heat_map and len(swept) == 2 else _parallel(study, by_effect)
        charts = [*filter(None, [heat_map, parallel]), *charts]
    return [chart for chart in charts if chart["points"]]


def _against(study: Study, metric: str, key: str | None) -> Chart:
    """Chart a final metric against one setting, or else by group."""
    groups = [group for group in study.ranked if metric in group.score.metrics]
    xs: list[Any] = [group.settings.get(key) if key else group.label for group in groups]
    numeric = all(map(is_number, xs))
    texts = list(map(format_value, levels(xs)) if numeric else dict.fromkeys(map(format_value, xs)))
    before = [group.score.metrics.get(f"before/{metric}") for group in groups]
    place = {group: index for index, group in enumerate(study.groups)}
    return {
        "kind": "against",
        "title": f"Final {metric}" + (f" by {key}" if key else ""),
        "metric": metric,
        "key": key,
        "scale": _scale(xs) if numeric else "category",
        "ticks": levels(xs) if numeric else list(range(len(texts))),
        "labels": tick_labels(texts),
        "before": before[0] if len({canonical(value and round(value, 5)) for value in before}) == 1 else None,
        "points": [
            {
                "group": place[group],
                "x": x if numeric else texts.index(format_value(x)),
                "settings": {key: format_value(x)} if key else {},
                "mean": group.score.metrics[metric],
                "values": group.score.values[metric],
                "error": Z * (standard_error(group, metric) or 0),
                "line": canonical({other: value for other, value in group.settings.items() if other != key}),
            }
            for group, x in zip(groups, xs, strict=True)
        ],
    }


def _scale(values: Sequence[float]) -> str:
    """Choose linear or log, whichever spreads the values more evenly."""

    def min_gap(xs: list[float]) -> float:
        return min(b - a for a, b in pairwise(xs)) / (xs[-1] - xs[0])

    xs = sorted(set(values))
    if len(xs) < 3 or xs[0] <= 0:
        return "linear"
    if len(xs) > MAX_LEVELS:  # In a random draw, the closest pair says nothing. The median does.
        middle = xs[len(xs) // 2]
        return "log" if middle - math.sqrt(xs[0] * xs[-1]) < (xs[0] + xs[-1]) / 2 - middle else "linear"
    return "log" if min_gap([math.log(x) for x in xs]) > min_gap(xs) else "linear"


def _heat_map(study: Study, keys: list[str]) -> Chart | None:
    """Chart the best group at each pair of values of two settings, if they form most of a grid."""
    assert study.rule
    goal, scored = study.rule.goal, scored_groups(study)
    columns = {key: [group.settings.get(key) for group in study.groups] for key in keys[:2]}
    sizes = [len(levels(column)) for column in columns.values()]
    cells: dict[tuple[int, ...], int] = {}
    for index, cell in enumerate(zip(*map(places, columns.values()), strict=True)):
        cells.setdefault(cell, index)
    if max(sizes) > MAX_LEVELS or 2 * len(cells) < math.prod(sizes):
        return None
    groups = [study.groups[index] for index in cells.values()]
    means = format_means([group.score for group in groups], goal.metric)
    return {
        "kind": "heat",
        "title": f"Final {goal.metric} by {' and '.join(columns)}",
        "metric": goal.metric,
        "maximize": goal.maximize,
        "note": "each cell: its best group" if len(cells) < len(study.groups) else "",
        "axes": [
            {"key": key, "labels": tick_labels(list(map(format_value, levels(column))))}
            for key, column in columns.items()
        ],
        "points": [
            {
                "group": index,
                "cell": cell,
                "settings": {key: format_value(group.settings.get(key)) for key in columns},
                "mean": group.score.metrics[goal.metric] if group in scored else None,
                "values": group.score.values.get(goal.metric, []),
                "text": mean if group.finished else group.runs[0].state,
            }
            for (cell, index), group, (mean, _) in zip(cells.items(), groups, means, strict=True)
        ],
    }


def _parallel(study: Study, keys: list[str]) -> Chart:
    """Chart each group as a line across the settings and the metric. Heights run from 0 to 1."""
    assert study.rule
    goal, groups = study.rule.goal, scored_groups(study)
    means = [group.score.metrics[goal.metric] for group in groups]
    axes = [_axis(key, [group.settings.get(key) for group in groups]) for key in keys]
    axes.append(_axis(goal.metric, means, is_setting=False))
    return {
        "kind": "parallel",
        "title": f"Settings and final {goal.metric}",
        "metric": goal.metric,
        "maximize": goal.maximize,
        "axes": axes,
        "points": [
            {
                "group": study.groups.index(group),
                "settings": {key: format_value(group.settings.get(key)) for key in keys},
                "mean": mean,
                "values": group.score.values[goal.metric],
            }
            for group, mean in zip(groups, means, strict=True)
        ],
    }


def _axis(key: str, values: list[Any], is_setting: bool = True) -> dict[str, Any]:
    ticks = levels(values)
    if all(map(is_number, values)) and (len(ticks) > MAX_LEVELS / 2 or not is_setting):
        log = is_setting and _scale(ticks) == "log"
        at = [math.log(value) if log else value for value in values]
        marks = [min(at) + (max(at) - min(at)) * share / 4 for share in range(5)]
        texts = [format_number(math.exp(mark) if log else mark, 3 if is_setting else 4) for mark in marks]
    else:
        at, marks, texts = [*places(values)], [*range(len(ticks))], list(map(format_value, ticks))
    low, span = min(at), max(at) - min(at)

    def heights(positions: list[Any]) -> list[float]:
        return [(position - low) / span if span else 0.5 for position in positions]

    return {"key": key, "heights": heights(at), "ticks": heights(marks), "labels": tick_labels(texts)}
