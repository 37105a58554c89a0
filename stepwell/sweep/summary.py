"""Formats a sweep's members, halving rounds and ranking, as text and as JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from analysis.formatting import RankingRow, ranking_table
from analysis.ranking import GroupScore, Rule, nearly_equal, score_group
from analysis.runs.config import format_value
from executor.api.session import Member, State, StepState
from stepwell.sweep.driver import SweepDriver
from stepwell.sweep.halving import RungResult
from stepwell.sweep.members import Group, Members, required_steps
from stepwell.sweep.names import value_at
from stepwell_common.text import count, listed, table

# The first of these that any of a member's steps is in is the state of the member.
_MEMBER_STATES = (State.FAILED, State.PRUNED, State.PLANNED, State.DONE, State.CACHED)
_TOO_LATE = "behind, but has finished"
_COUNTS_AS = {State.SKIPPED: State.FAILED, State.PAUSED: State.PLANNED}


def member_state(member: Member, states: Mapping[str, StepState]) -> State:
    steps = set(member.steps) - {hash for hash in member.optional if states[hash].state is State.PRUNED}
    found = {_COUNTS_AS.get(states[hash].state, states[hash].state) for hash in steps}
    return next((state for state in _MEMBER_STATES if state in found), State.PLANNED)


def header(name: str, members: Members) -> str:
    lines = [f"{name}: {count(len(members.all), 'member')}"]
    if members.duplicates:
        repeated = listed(f"{member} ({extra + 1} times)" for member, extra in members.duplicates.items())
        lines.append(f"Equal members run once: {repeated}.")
    if members.same_as:
        twins = listed(f"{twin} is the same work as {first}" for twin, first in members.same_as.items())
        lines.append(f"Equal members run once: {twins}.")
    return "\n".join(lines)


def members_table(members: Members, states: Mapping[str, StepState]) -> str:
    def line(member: Member) -> list[str]:
        to_run = [states[hash].node.step.name for hash in member.steps if states[hash].state is State.PLANNED]
        values = [format_value(value_at(member.scrubbed().config, key)) for key in members.keys]
        return [member.name, *values, member_state(member, states), listed(to_run, 8)]

    return table([["member", *members.keys, "state", "to run"], *map(line, members.all)])


def round_text(result: RungResult, rule: Rule, states: Mapping[str, StepState]) -> str:
    def outcome(group: Group) -> str:
        found = {states[hash].state for hash in required_steps(group.members)}
        return _TOO_LATE if found <= {State.DONE, State.CACHED} else "pruned"

    lines, outcomes = [], ["continues"] * len(result.kept) + [outcome(each.key) for each in result.pruned]
    if scores := result.kept + result.pruned:
        lines.append(
            f"Halving at {result.rung}: {len(result.kept)} of {count(len(scores), 'group')} continue."
        )
        lines.append(ranking_table(rule, list(map(_row, scores, outcomes))))
    if _TOO_LATE in outcomes:
        lines.append(
            f"To be paused, a step must log {rule.goal.metric} as it trains, report its progress, "
            "and checkpoint when that is due."
        )
    if result.pruned and _are_tied(result.kept[-1], result.pruned[0], rule):
        lines.append(
            "The cut fell inside a tie, which the lower setting won. Add a tie-break, or a later rung."
        )
    if result.unscored:
        lines.append(
            f"Halving cannot score {listed((group.label for group in result.unscored), 3)} at {result.rung}"
            f", so they continue. A step must log {rule.goal.metric} as it trains, and report its progress."
        )
    return "\n".join(lines)


def _are_tied(one: GroupScore[Group], other: GroupScore[Group], rule: Rule) -> bool:
    pairs = [(one.signed_mean(goal), other.signed_mean(goal)) for goal in rule.goals]
    return all(a is not None and b is not None and nearly_equal(a, b) for a, b in pairs)


def _row(score: GroupScore[Group], note: str = "") -> RankingRow:
    return RankingRow(score.key.label, score, len(score.key.members), note)


def ranking_text(driver: SweepDriver, rule: Rule) -> str:
    """Format the final ranking. Unfinished groups come last, without values, as theirs are not final."""
    ranked = {each.key for each in driver.ranking}
    outcomes = {s.key: f"pruned at {each.rung}" for each in reversed(driver.rounds) for s in each.pruned}
    outcomes |= {group: "failed" for group in driver.members.groups if group not in outcomes}
    unranked = [
        _row(score_group(group, []), outcome) for group, outcome in outcomes.items() if group not in ranked
    ]
    lines = [f"Ranked by {rule}.", ranking_table(rule, [*map(_row, driver.ranking), *unranked])]
    if winner := driver.winner:
        lines.append(f"First: {winner.label} ({listed(member.name for member in winner.members)})")
    return "\n".join(lines)


def members_as_json(
    members: Members, states: Mapping[str, StepState], scrubbed: Sequence[Member]
) -> list[dict[str, Any]]:
    return [
        {
            "name": member.name,
            "config": member.config,
            "steps": member.steps,
            "state": member_state(member, states),
        }
        | ({"same_as": members.same_as[member.name]} if member.name in members.same_as else {})
        for member in scrubbed
        if all(hash in states for hash in member.steps)
    ]


def ranking_as_json(ranking: Sequence[GroupScore[Group]]) -> list[dict[str, Any]]:
    return [
        {
            "key": each.key.key,
            "runs": each.runs,
            "metrics": {name: mean for name, mean in each.metrics.items() if not name.startswith("_")},
            "members": [member.name for member in each.key.members],
        }
        for each in ranking
    ]
