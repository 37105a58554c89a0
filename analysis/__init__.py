"""Archives of runs, and the rankings, comparisons and reports made from them.

Reading, ranking and comparing need only the base install. DataFrames, reports, `pull` and some imports
need the `analysis` extra, whose libraries are loaded when they are first used.
"""

from analysis.archive import read_archive
from analysis.errors import AnalysisError
from analysis.frames import load
from analysis.question import Question
from analysis.ranking import Rule, rank
from analysis.report import write_report
from analysis.run import Run

__all__ = ["AnalysisError", "Question", "Rule", "Run", "load", "rank", "read_archive", "write_report"]
