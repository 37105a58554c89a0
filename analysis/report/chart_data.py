"""Builds the data that the page's script draws from: runs, groups, curves and charts of final values."""

import functools
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from analysis.formatting import format_number
from analysis.report.colours import GROUPS_SHOWN, Colours
from analysis.report.downsampling import Curves, EncodedCurve
from analysis.report.labels import legend_labels
from analysis.report.sweep_charts import sweep_charts
from analysis.runs.config import format_value
from analysis.runs.metric_names import assign_tabs, is_evaluation, is_loss
from analysis.runs.run import Run
from analysis.study.groups import Study
from analysis.study.notices import batch_size

PLANNED_STEPS = re.compile(r"(.*\.)?(steps|num_train_steps|max_steps|train_steps|total_steps)")
OVERVIEW_CURVES = 6


def overview_metrics(study: Study, names: Collection[str]) -> list[str]:
    """Choose the curves to show first: what is ranked by, the training loss, then the first tab's."""
    leading = [*(goal.metric for goal in (study.rule.goals if study.rule else [])), "train/loss"]
    leading += next(iter(assign_tabs(names).values()), [])
    return [name for name in dict.fromkeys(leading) if name in names][:OVERVIEW_CURVES]


def run_keys(study: Study) -> dict[Run, str]:
    """Name each run for the page's address, in a way that does not change with its rank."""
    uses = Counter(run.name for run in study.runs)
    return {
        run: run.name if uses[run.name] == 1 else f"{run.name} ({run.id} in {run.source})"
        for run in study.runs
    }


def page_data(study: Study, curves: Curves, colour: Colours) -> dict[str, Any]:
    """Build the data. A series is [run, steps, times, values], whose steps and times index `axes`."""
    run_index, keys = {run: index for index, run in enumerate(study.runs)}, run_keys(study)
    planned = _planned_steps(study, curves)
    short = legend_labels(study.groups)
    axes: dict[str, int] = {}

    def series(run: Run, curve: EncodedCurve) -> list[int | str]:
        steps, times = (axes.setdefault(axis, len(axes)) for axis in (curve.steps, curve.times))
        return [run_index[run], steps, times, curve.values]

    return {
        "runs": [
            {"key": keys[run], "name": run.name, "length": planned[run]}
            | {"state": run.known_state, "finished": run.finished}
            | {"config": [(key, format_value(run.config[key])) for key in sorted(run.config)]}
            | {"final": [(name, format_number(run.final[name], 6)) for name in sorted(run.final)]}
            for run in run_index
        ],
        "groups": [
            {"label": group.label, "short": short[group], "colour": colour[group]}
            | {"runs": [run_index[run] for run in group.runs]}
            for group in study.groups
        ],
        "legend": [study.groups.index(group) for group in colour],
        "shownAtFirst": GROUPS_SHOWN,
        "sweeps": sweep_charts(study),
        "charts": [
            {"metric": name, "log": is_loss(name), "evaluation": is_evaluation(name)}
            | {"series": [series(run, curve) for run, curve in by_run.items()]}
            for name, by_run in curves.metrics.items()
        ],
        "axes": list(axes),
    }


def _planned_steps(study: Study, curves: Curves) -> dict[Run, float]:
    """Find the step that is 100% of each run. For one that stopped early, that is its planned end."""

    @functools.cache
    def longest_at(batch: float | None) -> float:
        """The study's longest run, as a number of steps at this batch size."""
        return max(
            (length or 1) * ((batch_size(other) or batch) / batch if batch else 1)
            for other, length in curves.lengths.items()
        )

    def planned(run: Run, longest_sibling: float) -> float:
        own = curves.lengths[run] or 1
        if run.finished:
            return own
        if longest_sibling:
            return max(own, longest_sibling)
        stated = [
            run.metadata.get("planned_steps"),
            *(v for k, v in run.config.items() if PLANNED_STEPS.fullmatch(k)),
        ]
        steps = [value for value in stated if isinstance(value, int | float) and value >= own]
        return max(steps) if steps else longest_at(batch_size(run))

    longest = {it: max((curves.lengths[run] or 0 for run in it.finished), default=0) for it in study.groups}
    return {run: planned(run, longest[group]) for group in study.groups for run in group.runs}
