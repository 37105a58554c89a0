"""Accounts for the rows of one set: what was kept, truncated and dropped, and which columns went unused."""

import math
from collections import Counter
from dataclasses import dataclass, field

from executor import UsageError
from posttrain.data.formats import NOT_FOR_TRAINING
from posttrain.data.rows import BadRow

_MAX_UNUSED = 50


@dataclass
class RowStats:
    """`kept` counts examples. `dropped` counts answers, of which a chat that takes one pass has several."""

    name: str
    kept: int = 0
    kept_answers: int = 0
    truncated: int = 0
    text_bytes: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    too_long: Counter[int] = field(default_factory=Counter)  # by length
    unused: set[str] = field(default_factory=set)

    def drop(self, where: str, error: BadRow) -> None:
        self.dropped[error.reason] += 1
        self.first.setdefault(error.reason, f"{where}: {error}")

    def note_unused(self, columns: list[str]) -> None:
        if len(self.unused) < _MAX_UNUSED:
            self.unused.update(columns)

    def unused_names(self) -> list[str]:
        return sorted(self.unused)[:_MAX_UNUSED]

    def summary(self) -> str:
        cut = f", {self.truncated} of them truncated" if self.truncated else ""
        unused = f"\n  Columns not used: {', '.join(self.unused_names())}" if self.unused else ""
        return f"{self.name}: {self.kept} usable{cut}{self._reasons()}{unused}"

    def check(self, max_dropped: float) -> None:
        """Raise an error if too many rows were dropped. Those that the data itself excludes do not count."""
        if "label" in self.unused and "its label is" in self.first.get(NOT_FOR_TRAINING, ""):
            raise UsageError(
                f"In the {self.name} data, the column label has values other than true and false, so it is "
                f"unclear whether to leave out {self.first[NOT_FOR_TRAINING]}. To ignore the column, set "
                "columns.label= (with no value)."
            )
        lost = self.dropped.total() - self.dropped[NOT_FOR_TRAINING]
        total = self.kept_answers + lost
        allowed = math.floor(max_dropped * total + 1e-9)
        if self.kept and lost <= allowed:
            return
        problem = f"{lost} of {total} would be dropped" if self.kept else "there is nothing usable"
        advice = self._length_that_fits(lost - allowed)
        if self.kept:
            advice += f"\nTo go on without them, raise max_dropped from {max_dropped:g}."
        raise UsageError(f"In the {self.name} data, {problem}.{self._reasons()}{advice}")

    def _reasons(self) -> str:
        return "".join(f"\n  {n} {why}, such as {self.first[why]}" for why, n in self.dropped.items())

    def _length_that_fits(self, excess: int) -> str:
        if not self.too_long:
            return ""
        lengths = sorted(self.too_long)
        advice = f"\nmax_length={lengths[-1]} would fit all"
        for length in lengths[:-1]:
            if (excess := excess - self.too_long[length]) <= 0:
                return f"{advice}, and max_length={length} enough."
        return f"{advice}."
