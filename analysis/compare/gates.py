"""Regression gates: limits, fixed beforehand, on how run B may differ from run A.

    gates:
      - {metric: throughput/tokens_per_second, take: mean, up_at_least: 10%, from_step: 5}
      - {metric: train/loss, take: area, within: 5%}
      - {metric: system/peak_memory, take: max, up_at_most: 5%}

A gate is inconclusive when the runs cannot answer it: one is unfinished or lacks the metric, they cover
different steps or data, or a mean is so noisy that the limit lies inside its 95% interval.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from analysis.compare.diff import Comparison, pair_by_step
from analysis.errors import AnalysisError
from analysis.formatting import format_number
from analysis.ranking import mean
from analysis.runs.fingerprints import mismatched_eval_sets
from analysis.runs.run import Curve, last_step
from analysis.study.students_t import t_critical
from stepwell_common.text import suggest
from stepwell_common.yaml_file import Entry, read_yaml

PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"


def _area(curve: Curve) -> float:
    points = zip(curve.steps, curve.values, strict=True)
    return sum((x1 - x0) * (y0 + y1) / 2 for (x0, y0), (x1, y1) in pairwise(points))


REDUCERS: dict[str, Callable[[Curve], float]] = {
    "final": lambda curve: curve.values[-1],
    "mean": lambda curve: mean(curve.values),
    "median": lambda curve: statistics.median(curve.values),
    "max": lambda curve: max(curve.values),
    "min": lambda curve: min(curve.values),
    "area": _area,
}
# The lowest and the highest change, in percent, that each kind of limit allows.
LIMITS: dict[str, Callable[[float], tuple[float, float]]] = {
    "up_at_least": lambda limit: (limit, math.inf),
    "up_at_most": lambda limit: (-math.inf, limit),
    "down_at_least": lambda limit: (-math.inf, -limit),
    "down_at_most": lambda limit: (-limit, math.inf),
    "within": lambda limit: (-limit, limit),
}


@dataclass(frozen=True)
class Gate:
    metric: str
    take: str
    kind: str
    percent: float
    from_step: float = -math.inf

    def __str__(self) -> str:
        return f"{self.take} of {self.metric} {self.kind.replace('_', ' ')} {self.percent:g}%"


@dataclass(frozen=True)
class GateResult:
    gate: Gate
    status: str
    reason: str
    change: float | None = None  # in percent of A's value


def read_gates(path: Path) -> list[Gate]:
    top = read_yaml(path, AnalysisError)
    declared = top.fields(["gates"]).get("gates") if top.is_mapping else top
    if declared is None or not declared.items():
        raise top.error("there are no gates. List at least one under `gates:`.")
    return [_gate(entry) for entry in declared.items()]


def _gate(entry: Entry) -> Gate:
    fields = entry.fields(["metric", "take", "from_step", *LIMITS])
    kinds = [kind for kind in LIMITS if kind in fields]
    if "metric" not in fields or len(kinds) != 1:
        raise entry.error(f"a gate needs a `metric` and exactly one of {', '.join(LIMITS)}.")
    take = fields["take"].choice(*REDUCERS) if "take" in fields else "final"
    limit = fields[kinds[0]]
    if not limit.text().endswith("%"):  # 0.05 could mean 5% or 0.05%.
        raise limit.error(f"expected a number such as 2.5%, not {limit.text()!r}.")
    if (percent := limit.with_value(limit.text()[:-1]).number(allow_fraction=False)) < 0:
        raise limit.error("a limit cannot be negative. Swap `up` and `down` instead.")
    start = fields["from_step"].number(allow_fraction=False) if "from_step" in fields else -math.inf
    return Gate(fields["metric"].text(), take, kinds[0], percent, start)


def overall_status(outcomes: Sequence[GateResult]) -> str:
    statuses = {outcome.status for outcome in outcomes}
    return FAIL if FAIL in statuses else INCONCLUSIVE if INCONCLUSIVE in statuses else PASS


def apply_gate(gate: Gate, found: Comparison) -> GateResult:
    known = found.curves[0].keys() | found.curves[1].keys()
    if gate.metric not in known:
        raise AnalysisError(
            f"Neither run has the gate's metric {gate.metric!r}. {suggest(gate.metric, known)}"
        )
    a, b = (_from_step(curves.get(gate.metric), gate.from_step) for curves in found.curves)
    if a.values and b.values and all(map(math.isfinite, a.values)) and not all(map(math.isfinite, b.values)):
        return GateResult(gate, FAIL, "B has non-finite values")
    if why := _why_inconclusive(gate, found, a, b):
        return GateResult(gate, INCONCLUSIVE, why)
    if gate.take == "area":
        a, b = _on_shared_range(a, b), _on_shared_range(b, a)
    before, after = REDUCERS[gate.take](a), REDUCERS[gate.take](b)
    if before == 0 and after != 0:
        return GateResult(gate, INCONCLUSIVE, "A's value is 0, so there is no change in percent")
    scale = 100 / abs(before or 1)
    change = round((after - before) * scale, 9)  # so that 100 to 110 is 10% exactly
    margin = _confidence_margin(a, b) * scale if gate.take in ("mean", "median") else 0
    low, high = LIMITS[gate.kind](gate.percent)
    reason = f"{format_number(before)} to {format_number(after)}: {change:+.2f}%" + (
        f" ± {margin:.2f}%" if margin >= 0.005 else ""
    )
    if low <= change - margin and change + margin <= high:
        return GateResult(gate, PASS, reason, change)
    if change + margin < low or high < change - margin:
        return GateResult(gate, FAIL, reason, change)
    return GateResult(gate, INCONCLUSIVE, f"{reason}, and the limit is inside that noise", change)


def _from_step(curve: Curve | None, start: float) -> Curve:
    points = [point for point in zip(*curve, strict=True) if point[0] >= start] if curve else []
    return Curve(*zip(*points, strict=True)) if points else Curve([], [], [])


def _why_inconclusive(gate: Gate, found: Comparison, a: Curve, b: Curve) -> str | None:
    for side, run, curve in (("A", found.a, a), ("B", found.b, b)):
        if not run.finished:
            return f"{side} is {run.state}, not finished"
        if not curve.values:
            return f"{side} has no values of it"
    if not all(map(math.isfinite, a.values)):
        return "A has non-finite values"
    if mismatched_eval_sets([found.a, found.b], gate.metric):
        return "the runs were evaluated on different data"
    ends = [last_step(curves) or 0 for curves in found.curves]
    if abs(ends[0] - ends[1]) > 0.02 * max(ends):
        return f"A ends at step {ends[0]:,.0f} and B at step {ends[1]:,.0f}"
    if gate.take == "area":
        shared = min(a.steps[-1], b.steps[-1]) - max(a.steps[0], b.steps[0])
        if shared <= 0.8 * (max(a.steps[-1], b.steps[-1]) - min(a.steps[0], b.steps[0])):
            return "the two curves share too few steps for an area"
    return None


def _on_shared_range(curve: Curve, other: Curve) -> Curve:
    """Crop a curve to the steps that the other covers, interpolating its ends."""
    start, end = max(curve.steps[0], other.steps[0]), min(curve.steps[-1], other.steps[-1])
    points: dict[float, float] = {}
    for (x0, y0), (x1, y1) in pairwise(zip(curve.steps, curve.values, strict=True)):
        if x0 < x1 and x0 < end and start < x1:
            points |= {x: y0 + (y1 - y0) * (x - x0) / (x1 - x0) for x in (max(x0, start), min(x1, end))}
    return Curve(list(points), list(points.values()), [])


def _confidence_margin(a: Curve, b: Curve) -> float:
    """Compute half the 95% interval of the difference in means. Pairing by step removes any trend."""
    if a.steps == b.steps:
        samples: list[Sequence[float]] = [[y - x for _, x, y in pair_by_step(a, b)]]
    else:
        samples = [a.values, b.values]
    if (fewest := min(map(len, samples))) < 2:
        return 0
    margin = t_critical(fewest - 1) * math.sqrt(sum(statistics.variance(s) / len(s) for s in samples))
    return 0 if margin < 1e-12 * abs(mean(a.values)) else margin
