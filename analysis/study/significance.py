"""Gives the verdict on a ranking, which a sweep, `rank` and the report all show.

The first group wins only if it leads every other by more than two-sided noise. That needs no further
correction for being the best of many: more rivals raise the best by luck, but close the gap behind it.
scripts/simulate_verdicts.py measures this. Where the losers are out of sight, as behind a report file's
`best: true`, the noise is widened instead.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from analysis.formatting import format_number
from analysis.ranking import Goal, Rule, nearly_equal
from analysis.runs.config import format_value
from analysis.runs.fingerprints import fingerprints, mismatched_eval_sets
from analysis.runs.metric_names import is_evaluation
from analysis.runs.run import as_number
from analysis.study.groups import Group, Study
from analysis.study.noise import Lead, Leads
from stepwell_common.text import listed

MAX_SEEDS, MAX_DATA = 30, 100  # The most that advice asks for: runs in a group, and times the examples.


@dataclass(frozen=True)
class Verdict:
    """The conclusion. `status` is decided, likely (noise partly unknown), undecided, incomparable or none.

    `edges` has the settings of which the first group has the lowest or the highest value that was tried.
    """

    status: str
    headline: str
    detail: str
    leads: dict[Group, Lead] = field(default_factory=dict)
    edges: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.headline}.\n{self.detail}"

    def as_dict(self) -> dict[str, Any]:
        return {"status": self.status, "headline": self.headline, "detail": self.detail, "edges": self.edges}


def make_verdict(study: Study) -> Verdict:
    if study.rule is None:
        return Verdict("none", "No ranking", "Name a metric to rank by, with --maximize or --minimize.")
    goal = study.rule.goal
    scored = [group for group in study.ranked if group.score.signed_mean(goal) is not None]
    if not scored:
        return Verdict("none", "No winner", f"No group has finished with a finite {goal.metric}.")
    first = scored[0]
    verdict = _judge(first, [group for group in scored if group.incomplete == first.incomplete], study.rule)
    verdict = _allow_for_incomplete(verdict, first, scored, goal)
    # Named groups are not a range, and an exact tie goes to the lowest setting for no reason.
    is_tied = any(lead.size == 0 for lead in verdict.leads.values())
    if study.question.groups or is_tied or verdict.status == "incomparable":
        return verdict
    if not (edges := _edges(first, study.groups)):
        return verdict
    values = listed((f"the {end} {key} ({format_value(first.key[key])})" for key, end in edges.items()), 3)
    note = f"It is at the edge of the range, with {values} that was tried, so the best may lie beyond."
    return replace(verdict, detail=f"{verdict.detail} {note}", edges=edges)


def _judge(first: Group, groups: list[Group], rule: Rule) -> Verdict:
    # Named groups can overlap, and "best LoRA" must not be tested against the same runs under another name.
    rivals = [group for group in groups if set(group.finished) != set(first.finished)]
    value = f"Its {rule.goal.metric} is {format_number(first.score.metrics[rule.goal.metric])}"
    if not rivals:
        return Verdict(
            "none", f"{first.label} is the only ranked group", f"{value}. No other group has a full result."
        )
    measured = Leads(first, groups, rule)
    leads = {rival: measured.over(rival) for rival in rivals}
    close = [rival for rival in rivals if leads[rival].within_noise is not False]
    rival = (close or rivals)[0]
    lead, runs = leads[rival], [run for group in groups for run in group.finished]
    sentences = [f"{value}, {_describe_lead(first, rival, lead, rule)}."]
    metrics = {rule.goal.metric, *(each.metric for each in leads.values())}
    if measured.different_examples or any(_data_differs(groups, metric) for metric in metrics):
        if measured.different_examples:
            sentences.append("The runs' per-example values have different ids.")
        headline = "No winner: the groups were evaluated on different data"
        return Verdict("incomparable", headline, " ".join([f"{first.label} comes first.", *sentences]))
    sentences += _describe_noise(lead, first)
    if measured.why_unpaired:
        sentences.append(f"Not all groups could be compared in pairs. {measured.why_unpaired}")

    def verdict(status: str, headline: str, *more: str) -> Verdict:
        return Verdict(status, headline, " ".join(filter(None, [*sentences, *more])), leads)

    if close and lead.noise is None:
        return verdict("undecided", f"Undecided: {first.label} comes first, but the noise is unknown")
    if close:
        if len(close) > 1:
            others = "All other groups are" if close == rivals else f"{len(close)} groups are"
            sentences.append(f"{others} within noise of it.")
        advice = _advice([leads[group] for group in close if leads[group].noise is not None])
        return verdict("undecided", f"Undecided: {first.label} comes first, but within noise", advice)
    unpaired = [each for each in leads.values() if is_evaluation(each.metric) and not each.paired]
    likely = f"{first.label} leads by more than the known noise"
    if unpaired and not all(map(fingerprints, runs)):
        return verdict("likely", likely, "The lead holds only if the validation data was the same.")
    if lead.seeds is None or any(each.sampling is None for each in unpaired):
        return verdict("likely", likely)
    every = f"It leads each of the {len(rivals)} other groups by more than noise." if rivals[1:] else ""
    return verdict("decided", f"{first.label} wins, by more than noise", every)


def _allow_for_incomplete(verdict: Verdict, first: Group, scored: list[Group], goal: Goal) -> Verdict:
    """Name no winner while a group with a better mean ranks lower only for lack of a seed."""
    ours, sign = first.score.metrics[goal.metric], 1 if goal.maximize else -1
    means = {group: group.score.metrics[goal.metric] for group in scored if group.incomplete}
    ahead = [g for g, mean in means.items() if sign * (mean - ours) > 0 and not nearly_equal(mean, ours)]
    if not ahead or verdict.status == "incomparable":
        return verdict
    best = ahead[0]
    headline = f"Undecided: {first.label} comes first, but only since a seed of {best.label} did not finish"
    detail = f"The finished runs of {best.label} have a better mean, {format_number(means[best])}."
    return replace(verdict, status="undecided", headline=headline, detail=f"{verdict.detail} {detail}")


def _data_differs(groups: list[Group], metric: str) -> bool:
    """Whether the groups differ in their validation sets. Each may have several, as in cross-validation."""
    runs = [run for group in groups for run in group.finished]
    for versions in mismatched_eval_sets(runs, metric).values():
        version_of = {run: version for version, users in versions.items() for run in users}
        used = {frozenset(version_of[r] for r in group.finished if r in version_of) for group in groups}
        if len(used - {frozenset()}) > 1:
            return True
    return False


def _describe_lead(first: Group, rival: Group, lead: Lead, rule: Rule) -> str:
    if lead.size and not lead.by_tie_break:
        return f"{format_number(lead.size, 2)} ahead of {rival.label}"
    tied, goal = f"tied with {rival.label}", rule.tie_break
    if goal is None or goal.metric not in first.score.metrics:
        return tied
    ours, theirs = (group.score.metrics.get(goal.metric, math.nan) for group in (first, rival))
    if nearly_equal(ours, theirs):
        return f"{tied}, as it is on {goal.metric}"
    return f"{tied}; the tie goes to the {goal} ({format_number(ours)} against {format_number(theirs)})"


def _describe_noise(lead: Lead, first: Group) -> list[str]:
    known, unknown = [], []
    if lead.seeds is None:
        unknown.append("With one run a group, the spread over seeds is unknown; a second seed would show it.")
    else:
        known.append(f"±{format_number(lead.seeds, 2)} from seeds")
    if lead.sampling is not None:
        sample = f"{lead.examples:,.0f} validation examples" if lead.examples else "the validation sample"
        known.append(f"±{format_number(lead.sampling, 2)} from {sample}" + " compared in pairs" * lead.paired)
    elif is_evaluation(lead.metric):
        unknown.append("The runs do not record the validation set's sampling error.")
    if lead.noise is None:
        return unknown
    total = f"±{format_number(lead.noise, 2)}: " if len(known) > 1 else ""
    level = "at 95%" + (f" and for the best of {first.picked_from}" if first.picked_from > 1 else "")
    return [f"Noise in {lead.metric}, {level}, is {total}{listed(known)}.", *unknown]


def _advice(close: list[Lead]) -> str:
    """Say what would take all of these leads beyond noise, if they stayed as they are."""
    if not all(lead.size for lead in close):
        return "Only a further metric or harder validation data can part an exact tie."

    def settles(runs: int = 0, data: float = 1) -> bool:
        return all(lead.noise_with(runs, data) < lead.size for lead in close)

    def examples(data: float) -> str:
        if not (size := close[0].examples):
            return f"{data:g} times the validation data"
        return f"{float(f'{size * data:.2g}'):,.0f} validation examples"

    now = min(min(lead.runs) for lead in close)
    seeds = range(now + 1, MAX_SEEDS + 1)
    factors = (1.25, 1.5, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, MAX_DATA)
    runs = next((n for n in seeds if settles(runs=n)), None)
    data = next((factor for factor in factors if settles(data=factor)), None)
    if runs and data:
        remedy = f"{runs} seeds a group, or {examples(data)}, would settle it"
    elif runs:
        remedy = f"{runs} seeds a group would settle it; more validation data alone would not"
    elif data:
        remedy = f"{examples(data)} would settle it; more seeds alone would not"
    elif both := [(n / now * factor, n, factor) for n in seeds for factor in factors if settles(n, factor)]:
        _, runs, data = min(both)
        remedy = f"{runs} seeds a group and {examples(data)} would settle it; neither would alone"
    else:
        return f"The lead is too small for {MAX_SEEDS} seeds and {MAX_DATA} times the data to settle."
    return f"If the lead holds, about {remedy}."


def _edges(first: Group, groups: list[Group]) -> dict[str, str]:
    """Find the numbers of `first` that end their range. Two values have no inside, and 0 has no beyond."""
    edges = {}
    for key, value in first.key.items():
        if key.endswith(" version") or isinstance(value, bool) or not (own := as_number(value)):
            continue
        tried = {number for group in groups if (number := as_number(group.key.get(key))) is not None}
        if len(tried) > 2 and own in (min(tried), max(tried)):
            edges[key] = "lowest" if own == min(tried) else "highest"
    return edges
