"""Archives of runs, and the rankings, comparisons and reports made from them.

DataFrames, figures, `pull` and imports of `.wandb` and Parquet files need the `analysis` extra, and the rest
only the base install. Names are imported when they are first used, so that commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from analysis.errors import AnalysisError

__all__ = ["AnalysisError", "Question", "Rule", "Run", "load", "rank", "read_archive", "write_report"]

_MODULES = {
    "Question": "study.question",
    "Rule": "ranking",
    "Run": "runs.run",
    "load": "dataframes",
    "rank": "ranking",
    "read_archive": "archive.reader",
    "write_report": "report.write",
}

if TYPE_CHECKING:
    from analysis.archive.reader import read_archive
    from analysis.dataframes import load
    from analysis.ranking import Rule, rank
    from analysis.report.write import write_report
    from analysis.runs.run import Run
    from analysis.study.question import Question
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'analysis' has no attribute {name!r}")
        return getattr(importlib.import_module(f"analysis.{_MODULES[name]}"), name)
