"""Draws each kind of chart on Matplotlib axes."""

import math
import re
import textwrap
from itertools import groupby
from typing import Any

import numpy as np

from analysis.report.colours import GROUPS_SHOWN, Colours
from analysis.report.labels import legend_labels
from analysis.report.sweep_charts import Chart
from analysis.runs.metric_names import is_evaluation, is_loss
from analysis.runs.run import Curve, Run
from analysis.study.groups import Study

_GRID, _FAINT = "#e6e8ee", "#667085"


def curves(axes: Any, metric: str, by_run: dict[Run, Curve], study: Study, colour: Colours) -> None:
    """Draw each group's mean and range, broken wherever a run starts or stops."""
    having = [group for group in study.groups if by_run.keys() & group.runs]
    shown, lowest, highest = having[:GROUPS_SHOWN], math.inf, 0.0
    alpha = 0.15 if len(shown) <= 4 else 0.06
    names = legend_labels(study.groups)
    entries, notes = [], ["Line: mean over seeds. Band: their range."]
    for group in (group for group in colour if group in shown):
        runs = [run for run in group.runs if run in by_run]
        steps = np.unique(np.concatenate([by_run[run].steps for run in runs]))
        values = np.array([np.interp(steps, by_run[run].steps, by_run[run].values) for run in runs])
        present = np.array([(by_run[r].steps[0] <= steps) & (steps <= by_run[r].steps[-1]) for r in runs])
        is_first, ended = group is study.groups[0], any(run.finished for run in runs)
        style = {"color": colour[group], "linewidth": 1.8 if is_first else 1.1, "zorder": 3 + is_first}
        entries.append((axes.plot([], [], "-" if ended else "--", **style)[0], names[group]))
        for members, indices in groupby(range(len(steps)), lambda i: tuple(present[:, i])):  # noqa: B023
            at = list(indices)
            at = [at[0] - 1, *at] if at[0] and present[list(members), at[0] - 1].all() else at
            piece = values[list(members)][:, at]
            piece = np.where(np.isfinite(piece), piece, np.nan)
            is_whole = all(members) and ended
            marker = "o" if len(at) == 1 or (is_evaluation(metric) and len(steps) <= 60) else ""
            mean = piece.mean(0)
            if not is_evaluation(metric) and _is_jagged(mean):
                mean = _smoothed(mean)
                notes.append("Lines are smoothed.")
            axes.plot(steps[at], mean, marker + ("-" if is_whole else "--"), markersize=3, **style)
            axes.fill_between(steps[at], piece.min(0), piece.max(0), color=colour[group], alpha=alpha, lw=0)
            notes += [] if is_whole else ["Dashed: some runs have not finished."]
        if len(bad := steps[(present & ~np.isfinite(values)).any(0)]):
            axes.plot(bad, [0.97] * len(bad), "x", color=colour[group], transform=axes.get_xaxis_transform())
            notes.append("×: NaN or infinity.")
        finite = values[np.isfinite(values)]
        lowest, highest = finite.min(initial=lowest), finite.max(initial=highest)
    if is_loss(metric) and 0 < 6 * lowest < highest:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5) if highest < 1000 * lowest else (1,))
        axes.tick_params(axis="y", which="minor", labelleft=False)
    axes.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])
    axes.set(xlabel="step", ylabel=_wrap(metric))
    axes.grid(color=_GRID)
    _legend(axes, entries, len(having))
    _caption(axes, " ".join(dict.fromkeys(notes)))


def _is_jagged(values: Any) -> bool:
    changes = np.diff(values)
    return len(values) >= 50 and np.sum(changes[1:] * changes[:-1] < 0) > len(values) / 5


def _smoothed(values: Any) -> Any:
    """Take a centred, triangular mean over about 3% of the curve, as the page does."""
    weights, known = np.bartlett(2 * math.ceil(len(values) / 70) + 3), np.isfinite(values)
    total, weight = (np.convolve(each, weights, "same") for each in (np.where(known, values, 0), known))
    return np.divide(total, weight, out=values.copy(), where=known)


def against(axes: Any, chart: Chart, study: Study, colour: Colours) -> None:
    """Draw final values against a setting. Names run down the side, where there is room for them."""
    sideways, points = chart["scale"] == "category", chart["points"]
    setting, metric = (axes.yaxis, axes.xaxis) if sideways else (axes.xaxis, axes.yaxis)

    def plot(xs: list[float], ys: list[float], *marker: str, **style: Any) -> Any:
        return axes.plot(*((ys, xs) if sideways else (xs, ys)), *marker, **style)[0]

    for line in () if sideways else dict.fromkeys(point["line"] for point in points):
        joined = sorted((point["x"], point["mean"]) for point in points if point["line"] == line)
        plot([x for x, _ in joined], [mean for _, mean in joined], color="#b9c0cc", linewidth=1)
    entries, names = [], legend_labels(study.groups)
    for point in points:
        group, x, mean, error = study.groups[point["group"]], point["x"], point["mean"], point["error"]
        plot([x, x], [mean - error, mean + error], color=_GRID, linewidth=5, solid_capstyle="butt", zorder=1)
        plot([x] * len(point["values"]), point["values"], "o", color=colour[group], fillstyle="none", ms=4)
        mark = plot(
            [x], [mean], "o" if point["group"] else "D", color=colour[group], zorder=3 + (not point["group"])
        )
        entries.append((mark, names[group] + ("" if math.isfinite(mean) else " (not finite)")))
    if chart["before"] is not None:
        before = (axes.axvline if sideways else axes.axhline)(chart["before"], color=_FAINT, linestyle=":")
        entries.insert(0, (before, "before training"))
    if sideways:
        axes.set_ylim(len(chart["ticks"]) - 0.5, -0.5)
        lines = sum(label.count("\n") + 1.6 for label in chart["labels"])
        axes.figure.set_figheight(min(40, max(2.4, 0.19 * lines)))
    else:
        axes.set_xscale(chart["scale"])
        axes.minorticks_off()
    if sideways or len(chart["ticks"]) <= 12:
        setting.set_ticks(
            chart["ticks"], chart["labels"], rotation=45 * (not sideways and len(chart["ticks"]) > 6)
        )
    else:
        setting.set_major_formatter("{x:g}")
    setting.set_label_text(_wrap(chart["key"] or ""))
    metric.set_label_text(_wrap(chart["metric"]))
    metric.grid(color=_GRID)
    extra = chart["before"] is not None
    _legend(axes, entries[: GROUPS_SHOWN + extra], len(entries) - extra, extra)
    errors = " Bar: 95% sampling error." if any(point["error"] for point in points) else ""
    _caption(axes, f"Filled: mean over seeds. Open: one run. Diamond: ranked first.{errors}")


def heat(axes: Any, chart: Chart, study: Study, colour: Colours) -> None:
    x, y = chart["axes"]
    grid = np.full((len(y["labels"]), len(x["labels"])), np.nan)
    for point in chart["points"]:
        grid[point["cell"][::-1]] = np.nan if point["mean"] is None else point["mean"]
    image = axes.imshow(grid, cmap=_colour_map(chart), origin="lower", aspect="auto")
    for point in chart["points"]:
        is_dark = point["mean"] is not None and image.to_rgba(point["mean"])[1] < 0.6
        ink, weight = "white" if is_dark else "black", "normal" if point["group"] else "bold"
        axes.text(*point["cell"], point["text"], ha="center", va="center", color=ink, weight=weight, size=7)
    for axis, about in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.set_ticks(range(len(about["labels"])), about["labels"])
        axis.set_label_text(_wrap(about["key"]))
    if sum(map(len, x["labels"])) > 45:
        axes.tick_params(axis="x", labelrotation=45)
    axes.figure.colorbar(image, label=_wrap(chart["metric"]))
    _caption(axes, "Bold: ranked first." + f" {chart['note'].capitalize()}." * bool(chart["note"]))


def parallel(axes: Any, chart: Chart, study: Study, colour: Colours) -> None:
    scale = axes.scatter([], [], c=[], cmap=_colour_map(chart))
    means = [point["mean"] for point in chart["points"]]
    scale.set_clim(min(means), max(means))
    for index, mean in reversed(list(enumerate(means))):
        heights = [axis["heights"][index] for axis in chart["axes"]]
        axes.plot(heights, color=scale.to_rgba(mean), linewidth=1 if index else 2.5)
    ground = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for x, axis in enumerate(chart["axes"]):
        axes.axvline(x, color=_FAINT, linewidth=0.8)
        for height, label in zip(axis["ticks"], axis["labels"], strict=True):
            shift, side = (0.03, "left") if axis is chart["axes"][-1] else (-0.03, "right")
            axes.text(x + shift, height, label, ha=side, va="center", size=7, bbox=ground)
    keys = [re.sub(r"(.{8,}?[/.])", "\\1\n", axis["key"]) for axis in chart["axes"]]
    axes.set_xticks(range(len(keys)), keys)
    axes.set_yticks([])
    axes.spines[:].set_visible(False)
    axes.figure.set_figwidth(max(5.5, 1.4 * len(chart["axes"])))
    axes.figure.colorbar(scale, pad=0.1, label=_wrap(chart["metric"]))
    _caption(axes, "One line for each group. Thick: ranked first.")


FINALS = {"against": against, "heat": heat, "parallel": parallel}


def _colour_map(chart: Chart) -> str:
    return "viridis" if chart["maximize"] else "viridis_r"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 44)


def _legend(axes: Any, entries: list[tuple[Any, str]], groups: int, others: int = 0) -> None:
    named = len(entries) - others
    title = f"The best {named} of {groups} groups" if named < groups else None
    handles, labels = [handle for handle, _ in entries], [_wrap(label) for _, label in entries]
    axes.legend(
        handles, labels, title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8
    )


def _caption(axes: Any, text: str) -> None:
    below = {"xycoords": ("axes fraction", axes.xaxis.label), "textcoords": "offset points"}
    axes.annotate(text, (0, 0), (0, -6), va="top", color=_FAINT, size=7, **below)
