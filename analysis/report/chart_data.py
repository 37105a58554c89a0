"""Builds the data for the page's charts: groups and their colours, runs, sweeps and curves."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from plotly.colors import sample_colorscale

from analysis.report.downsampling import Curves, EncodedCurve
from analysis.runs.config import canonical, distinguishing_keys, format_value
from analysis.runs.metric_names import is_evaluation, is_loss
from analysis.runs.run import Run
from analysis.study.groups import Group, Study
from analysis.study.notices import batch_size
from analysis.study.significance import Z, sampling_error

PALETTE = [
    *("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2"),
    *("#dc2626", "#65a30d", "#7c3aed", "#78716c", "#db2777", "#1e3a8a"),
]
RAMP = ["#4338ca", "#0284c7", "#0d9488", "#65a30d", "#eab308", "#ea580c", "#be123c"]
PLANNED_STEPS = re.compile(r"(.*\.)?(steps|num_train_steps|max_steps|train_steps|total_steps)")
MAX_SWEEP_CHARTS = 6


def swept_keys(study: Study) -> list[str]:
    return distinguishing_keys([group.settings for group in study.groups])[:MAX_SWEEP_CHARTS]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def colours(study: Study) -> dict[Group, str]:
    """Assign colours, in legend order. A single swept number gets a ramp, so that its trend shows."""
    groups, keys = study.groups, swept_keys(study)
    values = {group: group.settings.get(keys[0]) for group in groups} if len(keys) == 1 else {}
    if len(groups) > 3 and values and all(map(_is_number, values.values())):
        ordered = sorted(groups, key=lambda group: group.settings[keys[0]])
        return dict(zip(ordered, sample_colorscale(RAMP, len(ordered)), strict=True))
    return {group: PALETTE[index % len(PALETTE)] for index, group in enumerate(groups)}


def page_data(study: Study, curves: Curves) -> dict[str, Any]:
    run_index = {run: index for index, run in enumerate(study.runs)}
    planned = {run: _planned_steps(run, group, study, curves) for group in study.groups for run in group.runs}
    colour = colours(study)
    return {
        "runs": [{"name": run.name, "state": run.state, "length": planned[run]} for run in run_index],
        "groups": [
            {"label": group.label, "colour": colour[group], "runs": [run_index[run] for run in group.runs]}
            for group in study.groups
        ],
        "sweeps": _sweep_charts(study),
    }


def _planned_steps(run: Run, group: Group, study: Study, curves: Curves) -> float:
    """Find the step that is 100% of a run. For one that stopped early, that is its planned end."""
    own = curves.lengths[run] or 1
    if run.finished:
        return own
    if siblings := [length for other in group.finished if (length := curves.lengths[other])]:
        return max(own, *siblings)
    stated = [
        run.metadata.get("planned_steps"),
        *(v for k, v in run.config.items() if PLANNED_STEPS.fullmatch(k)),
    ]
    if steps := [value for value in stated if isinstance(value, int | float) and value >= own]:
        return max(steps)
    batch = batch_size(run)
    return max(
        (length or 1) * ((batch_size(other) or batch) / batch if batch else 1)
        for other, length in curves.lengths.items()
    )


def _sweep_charts(study: Study) -> list[dict[str, Any]]:
    """Chart the final metrics against each swept key, and by group where groups are named."""
    if study.rule is None:
        return []
    keys: list[str | None] = [*swept_keys(study)]
    if not keys or study.question.groups:
        keys.insert(0, None)
    charts = [_sweep_chart(study, goal.metric, key) for key in keys for goal in study.rule.goals]
    return [chart for chart in charts if chart["points"]]


def _sweep_chart(study: Study, metric: str, key: str | None) -> dict[str, Any]:
    groups = [group for group in study.ranked if metric in group.score.metrics]
    xs = [group.settings.get(key) if key else group.label for group in groups]
    sizes = [x for x in xs if isinstance(x, int | float) and _is_number(x)]
    numeric = bool(sizes) and len(sizes) == len(xs)
    before = [group.score.metrics.get(f"before/{metric}") for group in groups]
    return {
        "metric": metric,
        "key": key,
        "scale": _scale(sizes) if numeric else "category",
        "before": before[0] if len({canonical(value and round(value, 5)) for value in before}) == 1 else None,
        "points": [
            {
                "group": study.groups.index(group),
                "x": x if numeric else format_value(x),
                "text": format_value(x),
                "mean": group.score.metrics[metric],
                "values": group.score.values[metric],
                "error": Z * (sampling_error(group, metric) or 0),
                "line": canonical({other: value for other, value in group.settings.items() if other != key}),
            }
            for group, x in zip(groups, xs, strict=True)
        ],
    }


def _scale(values: Sequence[float]) -> str:
    """Choose linear or log, whichever leaves more room between the closest two values."""

    def min_gap(xs: list[float]) -> float:
        return min(b - a for a, b in pairwise(xs)) / (xs[-1] - xs[0])

    xs = sorted(set(values))
    if len(xs) < 3 or xs[0] <= 0:
        return "linear"
    return "log" if min_gap([math.log(x) for x in xs]) > min_gap(xs) else "linear"


def tab_data(names: Sequence[str], runs: Sequence[Run], curves: Curves) -> dict[str, Any]:
    """Build one tab's charts. A series is [run, steps, times, values]; steps and times index `axes`."""
    run_index = {run: index for index, run in enumerate(runs)}
    axes: dict[str, int] = {}

    def series(run: Run, curve: EncodedCurve) -> list[int | str]:
        steps, times = (axes.setdefault(axis, len(axes)) for axis in (curve.steps, curve.times))
        return [run_index[run], steps, times, curve.values]

    charts = [
        {"metric": name, "log": is_loss(name), "evaluation": is_evaluation(name)}
        | {"series": [series(run, curve) for run, curve in curves.metrics[name].items()]}
        for name in names
    ]
    return {"axes": list(axes), "charts": charts}
