"""Writes a study as one HTML file that works offline, and a record of how its runs were chosen.

Python decides everything that is a claim (ranking, verdict, notices) and writes it as plain HTML. The
page's script only draws: it gets each run's downsampled curves, and averages them along
whichever x axis the reader picks.
"""

import os
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.archive.files import write_bytes
from analysis.errors import AnalysisError
from analysis.report.live import end_updates, selection_path, stamp_file, update_file
from analysis.report.markup import script_json
from analysis.report.progress import Progress
from analysis.runs.run import Run
from analysis.study.groups import Study, make_study
from analysis.study.notices import Notice, find_notices
from analysis.study.question import Question
from analysis.study.significance import Verdict, make_verdict
from stepwell_common.strict_json import strict_json
from stepwell_common.text import listed

if TYPE_CHECKING:
    from analysis.report.downsampling import CurveCache


@dataclass(frozen=True)
class Report:
    page: Path
    selection: Path
    verdict: Verdict
    notices: list[Notice]
    revision: str  # A checksum of what the page says.
    is_final: bool = True  # It shows no member as running or waiting.


def write_report(
    runs: Sequence[Run], out: str | os.PathLike[str], question: Question | None = None
) -> Report:
    """Write `X.html` and `X_selection.json` for these runs."""
    return write_study(make_study(runs, question or Question()), out)


def page_path(out: str | os.PathLike[str]) -> Path:
    if Path(out).suffix.lower() not in (".html", ".htm") or "://" in os.fspath(out):
        raise AnalysisError(f"A report is written to a local file that ends in .html, which {out} is not.")
    return Path(out)


def write_study(
    study: Study,
    out: str | os.PathLike[str],
    intro: str | None = None,
    progress: Progress | None = None,
    live: "CurveCache | None" = None,
) -> Report:
    """Write a study's page and selection file. `intro` is HTML that replaces the verdict and ranking.

    With `live`, the cache that a watcher keeps between its updates, the page follows those updates.
    """
    page, is_live = page_path(out), live is not None
    # Imported here, so that `rank` need not import NumPy and Plotly.
    from analysis.report.document import document
    from analysis.report.downsampling import collect_curves
    from analysis.report.page import lay_out

    curves = collect_curves(study.runs, live)
    found, verdict = find_notices(study, curves.lengths), make_verdict(study)
    drawn = {run for series in curves.metrics.values() for run in series}
    if empty := [run.name for run in study.runs if run not in drawn and run.summary.get("_step")]:
        found.append(Notice("no_history", "Missing history", f"No rows were saved for {listed(empty, 3)}."))
    content = lay_out(study, curves, verdict, found, intro, progress or Progress(), is_live)
    selection = ranking_as_json(study, verdict, found) | {
        "metrics": sorted({*curves.metrics, *(name for run in study.runs for name in run.final)}),
        "tabs": content.tabs,
    }
    data = script_json(content.data)
    update = f"{script_json(content.parts)}, {data}".encode()
    revision = f"{zlib.crc32(update):08x}"
    report = Report(page, selection_path(page), verdict, found, revision, not (progress and progress.goes_on))
    live_files = [stamp_file(page).name, update_file(page).name] if is_live else None
    write_bytes(page, document(content, data, revision, live_files))
    write_bytes(report.selection, strict_json(selection).encode())
    if is_live:
        write_bytes(update_file(page), b'onUpdate("%s", %s);\n' % (revision.encode(), update))
    else:
        end_updates(page, revision)
    return report


def ranking_as_json(study: Study, verdict: Verdict, found: Sequence[Notice]) -> dict[str, Any]:
    """Build the document that `rank --json` prints, and that a selection file starts with."""

    def about(run: Run) -> dict[str, Any]:
        return {"id": run.id, "name": run.name, "state": run.known_state, "source": run.source}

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
        "verdict": verdict.as_dict(),
        "notices": [asdict(notice) for notice in found],
        "used": [
            about(run) | {"group": group.label, "ranked": run not in unranked}
            for group in study.groups
            for run in group.runs
        ],
        "not_ranked": [about(run) | {"why": why} for run, why in unranked.items()],
        "left_out": [about(run) | {"why": why} for run, why in study.left_out.items()],
    }
