"""Writes a study's figures and tables for a paper, with Matplotlib and from the full histories."""

import io
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from analysis.archive.files import write_bytes
from analysis.errors import AnalysisError, require
from analysis.report import drawing
from analysis.report.chart_data import overview_metrics
from analysis.report.colours import colours
from analysis.report.ranking_files import csv_text, ranking_files
from analysis.report.sweep_charts import Chart, sweep_charts
from analysis.runs.run import Curve, Run
from analysis.study.groups import Study
from analysis.study.significance import Verdict
from stepwell_common.text import suggest

type Rows = Iterator[Sequence[object]]

_STYLE = {
    "text.parse_math": False,  # A name with two dollar signs is not a formula.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "stepwell",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}
# With no date in them, the same runs give the same files.
_FORMATS: dict[str, dict[str, None]] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def write_figures(study: Study, verdict: Verdict, folder: Path, patterns: Sequence[str] = ()) -> list[Path]:
    """Write the ranking, the charts of final values, and the curves of the metrics that match."""
    style, new_figure = require("matplotlib.style"), require("matplotlib.figure").Figure
    curves, colour = _read_curves(study, patterns), colours(study)
    written: dict[str, Path] = {}

    def write(stem: str, extension: str, content: bytes) -> None:
        path = written[f"{stem}.{extension}".lower()] = folder / f"{stem}.{extension}"
        write_bytes(path, content)

    def save(title: str, rows: Rows, draw: Any, *arguments: Any) -> None:
        stem = re.sub(r"\W+", "_", title).strip("_")[:60] or "metric"
        while f"{stem}.csv".lower() in written:
            stem += "_"
        figure = new_figure(figsize=(5.5, 3.4))
        axes = figure.subplots()
        axes.set_axisbelow(True)
        axes.set_title(textwrap.fill(title, 64), loc="left")
        draw(axes, *arguments)
        write(stem, "csv", csv_text(rows).encode(errors="replace"))
        for extension, metadata in _FORMATS.items():
            image = io.BytesIO()
            figure.savefig(image, format=extension, dpi=300, bbox_inches="tight", metadata=metadata)
            write(stem, extension, image.getvalue())

    for extension, text in ranking_files(study, verdict).items():
        write("ranking", extension, text.encode(errors="replace"))
    with style.context(["default", _STYLE]):
        for chart in sweep_charts(study):
            save(
                chart["title"], _final_rows(study, chart), drawing.FINALS[chart["kind"]], chart, study, colour
            )
        for metric, by_run in curves.items():
            save(metric, _curve_rows(study, metric, by_run), drawing.curves, metric, by_run, study, colour)
    return list(written.values())


def _read_curves(study: Study, patterns: Sequence[str]) -> dict[str, dict[Run, Curve]]:
    """Read the curves of the chosen metrics: by default, those of the page's first tab."""
    found: dict[str, dict[Run, Curve]] = {}
    logged: set[str] = set()
    likely = overview_metrics(study, {name for run in study.runs for name in run.final})
    for run in study.runs:
        curves = run.curves()
        logged.update(curves)
        chosen = _matching(curves, patterns) if patterns else [*likely, *overview_metrics(study, curves)]
        for name in curves.keys() & chosen:
            found.setdefault(name, {})[run] = curves[name]
    for pattern in patterns:
        if not _matching(logged, [pattern]):
            raise AnalysisError(f"No run has a curve of {pattern!r}. {suggest(pattern, logged)}")
    return {name: found[name] for name in (sorted(found) if patterns else overview_metrics(study, found))}


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(name == each or fnmatchcase(name, each) for each in patterns)]


def _curve_rows(study: Study, metric: str, by_run: dict[Run, Curve]) -> Rows:
    yield "group", "run", "step", "seconds", metric
    for group in study.groups:
        for run in filter(by_run.__contains__, group.runs):
            for step, value, time in zip(*by_run[run], strict=True):
                yield (
                    group.label,
                    run.name,
                    int(step) if step % 1 == 0 else step,
                    time if time == time else None,
                    value,
                )


def _final_rows(study: Study, chart: Chart) -> Rows:
    keys = list(chart["points"][0]["settings"])
    yield "group", *keys, f"{chart['metric']} mean", "runs"
    for point in chart["points"]:
        group = study.groups[point["group"]]
        yield group.label, *map(group.settings.get, keys), point["mean"], len(point["values"])
