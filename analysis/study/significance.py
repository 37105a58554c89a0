"""Tests whether the best group's lead is statistically significant.

Noise has two parts, each taken at 95% and added in quadrature. Seeds: Student's t on the spread of the
two groups' runs. Sampling: how much the metric would move on another validation set of the same size,
which more seeds do not shrink. The two groups' sampling errors are treated as independent, since
per-example results are not kept; on a shared set that errs towards "undecided".
"""

import math
from dataclasses import dataclass

from analysis.formatting import format_number
from analysis.ranking import Goal, nearly_equal
from analysis.runs.fingerprints import fingerprints, mismatched_eval_sets
from analysis.runs.metric_names import is_accuracy, is_evaluation
from analysis.study.groups import Group, Study
from stepwell_common.text import listed

Z = 1.96
_T_TABLE = (12.706, 4.303, 3.182, 2.776, 2.571)


def t_critical(dof: int) -> float:
    """Get the two-sided 95% critical value of Student's t, from a table or its series in 1/dof."""
    return _T_TABLE[dof - 1] if dof <= len(_T_TABLE) else Z + 2.372 / dof + 3.2 / dof**2


def sample_size(group: Group, metric: str) -> float | None:
    size = group.score.metrics.get(f"{metric.rpartition('/')[0]}/pairs", 0)
    return size if 0 < size < math.inf else None


def sampling_error(group: Group, metric: str) -> float | None:
    means = group.score.metrics
    if is_accuracy(metric) and (size := sample_size(group, metric)) and 0 <= means.get(metric, -1) <= 1:
        # Agresti and Coull's form: the plain one calls 30 right out of 30 exact.
        share = (means[metric] * size + 2) / (size + 4)
        return math.sqrt(share * (1 - share) / (size + 4))
    error = means.get(f"{metric}_stderr", math.nan)
    return error if math.isfinite(error) else None


@dataclass(frozen=True)
class Lead:
    """The best group's lead over another, and the noise from seeds and from sampling, if known."""

    size: float
    seeds: float | None
    sampling: float | None

    @property
    def noise(self) -> float | None:
        known = [part for part in (self.seeds, self.sampling) if part is not None]
        return math.hypot(*known) if known else None

    @property
    def within_noise(self) -> bool | None:
        """Whether the lead is insignificant. None if the noise is unknown."""
        return None if self.noise is None else self.size <= self.noise


@dataclass(frozen=True)
class Verdict:
    """The conclusion. `status` is decided, likely (noise partly unknown), undecided, incomparable or none."""

    status: str
    headline: str
    detail: str
    leads: dict[Group, Lead]


def make_verdict(study: Study) -> Verdict:
    if study.rule is None:
        return Verdict("none", "No ranking", "Name a metric to rank by, with --maximize or --minimize.", {})
    goal = study.rule.goal
    scored = [group for group in study.ranked if group.score.signed_mean(goal) is not None]
    if not scored:
        return Verdict("none", "No winner", f"No group has finished with a finite {goal.metric}.", {})
    first = scored[0]
    scored = [group for group in scored if group.incomplete == first.incomplete]
    # Named groups can overlap, and "best LoRA" must not be tested against the same runs under another name.
    rivals = [group for group in scored if set(group.finished) != set(first.finished)]
    value = f"{goal.metric} is {format_number(first.score.metrics[goal.metric])}"
    if not rivals:
        return Verdict(
            "none",
            f"{first.label} is the only ranked group",
            f"Its {value}. No other group has a full result.",
            {},
        )
    pooled = _pooled_variance(scored, goal.metric)
    leads = {rival: _lead(first, rival, goal, pooled) for rival in rivals}
    close = [rival for rival in rivals if leads[rival].within_noise is not False]
    rival = (close or rivals)[0]
    lead = leads[rival]
    if lead.size == 0:
        detail = (
            f"Its {value}, tied with {rival.label}{_describe_tie_break(first, rival, study.rule.tie_break)}."
        )
    else:
        detail = f"Its {value}, {format_number(lead.size, 2)} ahead of {rival.label}."
    if mismatched_eval_sets([run for group in scored for run in group.finished], goal.metric):
        headline = "No winner: the groups were evaluated on different data"
        return Verdict("incomparable", headline, f"{first.label} comes first. {detail}", {})
    detail += " " + _describe_noise(lead, first, goal.metric)
    if close and lead.noise is None:
        headline = f"Undecided: {first.label} comes first, but the noise is unknown"
        return Verdict("undecided", headline, detail, leads)
    if close:
        if len(close) > 1:
            others = "All other groups are" if close == rivals else f"{len(close)} groups are"
            detail += f" {others} within noise of it."
        return Verdict("undecided", f"Undecided: {first.label} comes first, but within noise", detail, leads)
    evaluated = is_evaluation(goal.metric)
    lacks_fingerprints = evaluated and not all(
        fingerprints(run) for group in scored for run in group.finished
    )
    if lacks_fingerprints:
        detail += " The lead holds only if the validation data was the same."
    if lacks_fingerprints or lead.seeds is None or (evaluated and lead.sampling is None):
        return Verdict("likely", f"{first.label} leads by more than the known noise", detail, leads)
    return Verdict("decided", f"{first.label} wins, by more than noise", detail, leads)


def _pooled_variance(groups: list[Group], metric: str) -> tuple[float, int]:
    """Pool the variance between seeds over these groups. Returns it and its degrees of freedom."""
    dofs = {group: len(group.score.values[metric]) - 1 for group in groups}
    total = sum(dofs.values())
    squares = sum(dof * (group.score.stdev(metric) or 0) ** 2 for group, dof in dofs.items())
    return (squares / total if total else 0), total


def _lead(first: Group, rival: Group, goal: Goal, pooled: tuple[float, int]) -> Lead:
    a, b = (group.score.metrics[goal.metric] for group in (first, rival))
    counts = [len(group.score.values[goal.metric]) for group in (first, rival)]
    # A group of one run has no spread of its own, so it borrows that of all the groups.
    variance, dof = _pooled_variance([first, rival], goal.metric) if min(counts) > 1 else pooled
    errors = [error for group in (first, rival) if (error := sampling_error(group, goal.metric)) is not None]
    return Lead(
        size=0 if nearly_equal(a, b) else abs(a - b),
        seeds=t_critical(dof) * math.sqrt(variance * sum(1 / n for n in counts)) if dof else None,
        sampling=Z * math.hypot(errors[0], errors[-1]) if errors else None,
    )


def _describe_tie_break(first: Group, rival: Group, goal: Goal | None) -> str:
    if goal is None or goal.metric not in first.score.metrics:
        return ""
    ours, theirs = (group.score.metrics.get(goal.metric, math.nan) for group in (first, rival))
    if nearly_equal(ours, theirs):
        return f", as it is on {goal.metric}"
    return f"; the tie goes to the {goal} ({format_number(ours)} against {format_number(theirs)})"


def _describe_noise(lead: Lead, first: Group, metric: str) -> str:
    known, unknown = [], []
    if lead.seeds is None:
        unknown.append("With one run a group, the spread over seeds is unknown.")
    else:
        known.append(f"±{format_number(lead.seeds, 2)} from seeds")
    if lead.sampling is not None:
        size = sample_size(first, metric)
        sample = f"{format_number(size)} validation pairs" if size else "the validation sample"
        known.append(f"±{format_number(lead.sampling, 2)} from {sample}")
    elif is_evaluation(metric):
        unknown.append("The runs do not record the validation set's sampling error.")
    if lead.noise is None:
        return " ".join(unknown)
    total = f"±{format_number(lead.noise, 2)}: " if len(known) > 1 else ""
    return " ".join([f"Noise, at 95%, is {total}{listed(known)}.", *unknown])
