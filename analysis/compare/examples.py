"""Finds the validation examples on which two runs differ most."""

import heapq
from dataclasses import dataclass

from analysis.archive.redact import redact_text
from analysis.errors import AnalysisError
from analysis.formatting import format_number
from analysis.runs.examples import example_id, example_metrics, read_examples
from analysis.runs.metric_names import guess_rule, is_loss
from analysis.runs.run import Run
from stepwell_common.text import count, suggest

SHOWN = 10


@dataclass(frozen=True)
class Example:
    id: str
    a: float
    b: float
    text: str
    text_b: str | None  # Only where it is not A's, as when it holds the model's answer.


@dataclass(frozen=True)
class ExampleDifferences:
    metric: str
    shared: int
    higher_in_a: int
    higher_in_b: int
    largest: list[Example]

    @property
    def headline(self) -> str:
        counts = f"higher in A on {self.higher_in_a:,} and in B on {self.higher_in_b:,}"
        return f"Of {count(self.shared, 'shared example')}, {self.metric} is {counts}"

    @property
    def rows(self) -> list[list[str]]:
        def text(each: Example) -> str:
            return each.text if each.text_b is None else f"A: {each.text}\nB: {each.text_b}"

        return [[each.id, format_number(each.a), format_number(each.b), text(each)] for each in self.largest]


def compare_examples(a: Run, b: Run, metric: str | None = None) -> ExampleDifferences | None:
    """Compare on `metric`. The default is a loss, which tells more examples apart than right and wrong do."""
    shared = example_metrics(a) & example_metrics(b)
    if metric is not None and metric not in shared:
        raise AnalysisError(f"Not both runs have per-example values of {metric!r}. {suggest(metric, shared)}")
    if not shared:
        return None
    if metric is None:
        rule = guess_rule(set(filter(is_loss, shared)) or shared)
        metric = rule.goal.metric if rule else min(shared)
    ours, theirs = (found.values if (found := read_examples(run, metric)) else {} for run in (a, b))
    gaps = {id: ours[id] - theirs[id] for id in ours if id in theirs}
    ids = heapq.nlargest(SHOWN, (id for id in gaps if gaps[id]), key=lambda id: abs(gaps[id]))
    in_a, in_b = (_texts(run, metric, set(ids)) for run in (a, b))
    largest = []
    for id in ids:
        text = in_a.get(id) or in_b.get(id, "")
        other = in_b[id] if in_b.get(id, text) != text else None
        largest.append(Example(redact_text(id), ours[id], theirs[id], text, other))
    higher = sum(gap > 0 for gap in gaps.values()), sum(gap < 0 for gap in gaps.values())
    return ExampleDifferences(metric, len(gaps), *higher, largest)


def _texts(run: Run, metric: str, ids: set[str]) -> dict[str, str]:
    rows = (row for row in run.examples() if row.get(metric) is not None and row.get("text"))
    return {example_id(row): redact_text(str(row["text"])) for row in rows if example_id(row) in ids}
