"""Writes a study as one HTML file that works offline, and a record of how its runs were chosen.

Python decides everything that is a claim (ranking, verdict, notices) and writes it as plain HTML. The
page's script only draws: it gets each run's downsampled curves, one block of data for each tab, and
averages them along whichever x axis the reader picks.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from analysis.archive.files import write_bytes
from analysis.errors import AnalysisError
from analysis.runs.run import Run
from analysis.study.groups import Study, make_study
from analysis.study.notices import Notice, find_notices
from analysis.study.question import Question
from analysis.study.significance import Verdict, make_verdict
from stepwell_common.strict_json import strict_json
from stepwell_common.text import listed


@dataclass(frozen=True)
class Report:
    page: Path
    selection: Path
    verdict: Verdict
    notices: list[Notice]


def write_report(
    runs: Sequence[Run], out: str | os.PathLike[str], question: Question | None = None
) -> Report:
    """Write `X.html` and `X_selection.json` for these runs."""
    return write_study(make_study(runs, question or Question()), out)


def write_study(study: Study, out: str | os.PathLike[str], intro: str | None = None) -> Report:
    """Write a study's page and selection file. `intro` is HTML that replaces the verdict and ranking."""
    page = Path(out)
    if page.suffix.lower() not in (".html", ".htm") or "://" in os.fspath(out):
        raise AnalysisError(f"A report is written to a local file that ends in .html, which {out} is not.")
    from analysis.report.downsampling import (
        collect_curves,  # Here, so that `rank` need not import NumPy and Plotly.
    )
    from analysis.report.page import render

    curves = collect_curves(study.runs)
    found, verdict = find_notices(study, curves.lengths), make_verdict(study)
    drawn = {run for series in curves.metrics.values() for run in series}
    if empty := [run.name for run in study.runs if run not in drawn and run.summary.get("_step")]:
        found.append(Notice("no_history", "Missing history", f"No rows were saved for {listed(empty, 3)}."))
    html, tabs = render(study, curves, verdict, found, intro)
    selection = ranking_as_json(study, verdict, found) | {
        "metrics": sorted({*curves.metrics, *(name for run in study.runs for name in run.final)}),
        "tabs": tabs,
    }
    report = Report(page, page.with_name(f"{page.stem}_selection.json"), verdict, found)
    write_bytes(report.page, html.encode(errors="replace"))
    write_bytes(report.selection, strict_json(selection).encode())
    return report


def ranking_as_json(study: Study, verdict: Verdict, found: Sequence[Notice]) -> dict[str, Any]:
    """Build the document that `rank --json` prints, and that a selection file starts with."""

    def about(run: Run) -> dict[str, Any]:
        return {"id": run.id, "name": run.name, "state": run.state, "source": run.source}

    unranked = {run: why for run in study.runs if (why := study.why_unranked(run))}
    return {
        "groups": [
            {
                "key": group.key,
                "label": group.label,
                "runs": len(group.finished),
                "metrics": group.score.metrics,
                "within_noise": verdict.leads[group].within_noise if group in verdict.leads else None,
            }
            for group in study.ranked
        ],
        "rule": study.rule and study.rule.as_dict(),
        "rule_guessed": study.rule is not None and study.question.rule is None,
        "verdict": {"status": verdict.status, "headline": verdict.headline, "detail": verdict.detail},
        "notices": [asdict(notice) for notice in found],
        "used": [
            about(run) | {"group": group.label, "ranked": run not in unranked}
            for group in study.groups
            for run in group.runs
        ],
        "not_ranked": [about(run) | {"why": why} for run, why in unranked.items()],
        "left_out": [about(run) | {"why": why} for run, why in study.left_out.items()],
    }
