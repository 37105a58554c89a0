"""Reads a run's per-example values: what each validation example adds to a final metric.

A row has an `id`, the example's value of each metric, and perhaps its `text` and its `weight` in the mean.
"""

import math
from dataclasses import dataclass

from analysis.errors import AnalysisError
from analysis.runs.run import Row, Run, as_number

FIELDS = ("id", "text", "weight")
_ROUNDING = 2e-3  # A final value may have been rounded to three digits.


@dataclass(frozen=True)
class Examples:
    """One metric's values, by id. Rows that share an id, such as answers to one prompt, are averaged."""

    values: dict[str, float]
    weights: dict[str, float]

    @property
    def mean(self) -> float:
        total = math.fsum(self.weights[id] * value for id, value in self.values.items())
        return total / math.fsum(self.weights.values())


def example_id(row: Row) -> str:
    return str(row["id"])


def example_metrics(run: Run) -> set[str]:
    return {name for row in run.examples() for name in row if name in run.final and name not in FIELDS}


def read_examples(run: Run, metric: str) -> Examples | None:
    """Read the values behind a final metric. Raises AnalysisError if they are not what it is the mean of."""
    totals: dict[str, float] = {}
    weights: dict[str, float] = {}
    for row in run.examples():
        if row.get(metric) is None:
            continue
        if row.get("id") is None:
            raise AnalysisError(f"A per-example value of {run.name} has no id.")
        value, weight = as_number(row[metric]), as_number(row.get("weight", 1))
        if value is None or weight is None or not math.isfinite(value * weight) or weight < 0:
            raise AnalysisError(f"In {run.name}, the value or weight of example {row['id']} is not usable.")
        if weight:
            id = example_id(row)
            totals[id], weights[id] = totals.get(id, 0) + weight * value, weights.get(id, 0) + weight
    if not totals:
        return None
    examples = Examples({id: total / weights[id] for id, total in totals.items()}, weights)
    mean, final = examples.mean, run.final.get(metric, math.nan)
    if not abs(mean - final) <= _ROUNDING * max(map(abs, examples.values.values())):
        raise AnalysisError(
            f"The per-example values of {run.name} have the mean {mean:.4g}, but its {metric} is {final:.4g}."
        )
    return examples
