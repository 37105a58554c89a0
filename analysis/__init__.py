"""Archives of runs, and the rankings, comparisons and reports made from them."""

from analysis.archive import read_archive
from analysis.errors import AnalysisError
from analysis.ranking import Rule, rank
from analysis.run import Run

__all__ = ["AnalysisError", "Rule", "Run", "rank", "read_archive"]
