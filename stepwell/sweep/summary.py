"""What a sweep says about its members, for people and as JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from analysis.figures import RankingRow, ranking_table
from analysis.ranking import Rule, Standing, equal_to_rounding, standing
from executor.plan.state import State, StepState
from executor.store.launches import Member
from stepwell.sweep.driver import Driver
from stepwell.sweep.halving import Round
from stepwell.sweep.names import value_at
from stepwell.sweep.roster import Group, Roster, needed, shown
from stepwell_common.text import count, listed, table

# The first of these that any of a member's steps is in is the state of the member.
_MEMBER_STATES = (State.FAILED, State.PRUNED, State.PLANNED, State.DONE, State.CACHED)
_TOO_LATE = "behind, but has finished"
_COUNTS_AS = {State.SKIPPED: State.FAILED, State.PAUSED: State.PLANNED}


def member_state(member: Member, rows: Mapping[str, StepState]) -> State:
    steps = [*needed([member]), *(hash for hash in member.optional if rows[hash].state is not State.PRUNED)]
    states = {_COUNTS_AS.get(rows[hash].state, rows[hash].state) for hash in steps}
    return next((state for state in _MEMBER_STATES if state in states), State.PLANNED)


def opening(name: str, roster: Roster) -> str:
    lines = [f"{name}: {count(len(roster.members), 'member')}"]
    if roster.repeats:
        repeated = listed(f"{member} ({extra + 1} times)" for member, extra in roster.repeats.items())
        lines.append(f"Equal members run once: {repeated}.")
    if roster.same_as:
        twins = listed(f"{twin} is the same work as {first}" for twin, first in roster.same_as.items())
        lines.append(f"Equal members run once: {twins}.")
    return "\n".join(lines)


def members_table(roster: Roster, rows: Mapping[str, StepState]) -> str:
    def line(member: Member) -> list[str]:
        to_run = [rows[hash].node.step.name for hash in member.steps if rows[hash].state is State.PLANNED]
        values = [shown(value_at(member.config, key)) for key in roster.keys]
        return [member.name, *values, member_state(member, rows), listed(to_run, 8)]

    return table([["member", *roster.keys, "state", "to run"], *map(line, roster.members)])


def round_text(verdict: Round, rule: Rule, rows: Mapping[str, StepState]) -> str:
    def fate(group: Group) -> str:
        states = {rows[hash].state for hash in needed(group.members)}
        return _TOO_LATE if states <= {State.DONE, State.CACHED} else "pruned"

    lines, fates = [], ["goes on"] * len(verdict.kept) + [fate(each.key) for each in verdict.pruned]
    if standings := verdict.kept + verdict.pruned:
        lines.append(
            f"Halving at {verdict.rung}: {len(verdict.kept)} of {count(len(standings), 'group')} go on."
        )
        lines.append(ranking_table(rule, list(map(_row, standings, fates))))
    if _TOO_LATE in fates:
        lines.append(
            f"To be paused, a step must log {rule.goal.metric} as it trains, report its progress, "
            "and checkpoint when that is due."
        )
    if verdict.pruned and _are_tied(verdict.kept[-1], verdict.pruned[0], rule):
        lines.append(
            "The cut fell inside a tie, which the lower setting won. Add a tie-break, or judge later."
        )
    if verdict.unjudged:
        lines.append(
            f"Halving cannot judge {listed((group.label for group in verdict.unjudged), 3)} at {verdict.rung}"
            f", so they go on. A step must log {rule.goal.metric} as it trains, and report its progress."
        )
    return "\n".join(lines)


def _are_tied(one: Standing[Group], other: Standing[Group], rule: Rule) -> bool:
    pairs = [(one.score(goal), other.score(goal)) for goal in rule.goals]
    return all(a is not None and b is not None and equal_to_rounding(a, b) for a, b in pairs)


def _row(score: Standing[Group], note: str = "") -> RankingRow:
    return RankingRow(score.key.label, score, len(score.key.members), note)


def ranking_text(driver: Driver, rule: Rule) -> str:
    """Groups that did not finish come last, and have no figures: theirs are not final."""
    ranked = {each.key for each in driver.ranking}
    fates = {s.key: f"pruned at {each.rung}" for each in reversed(driver.rounds) for s in each.pruned}
    fates |= {group: "failed" for group in driver.roster.groups if group not in fates}
    unranked = [_row(standing(group, []), fate) for group, fate in fates.items() if group not in ranked]
    lines = [f"Ranked by {rule}.", ranking_table(rule, [*map(_row, driver.ranking), *unranked])]
    if driver.winner:
        lines.append(
            f"Winner: {driver.winner.label} ({listed(member.name for member in driver.winner.members)})"
        )
    return "\n".join(lines)


def members_as_json(
    roster: Roster, rows: Mapping[str, StepState], members: Sequence[Member]
) -> list[dict[str, Any]]:
    return [
        {
            "name": member.name,
            "config": member.config,
            "steps": member.steps,
            "state": member_state(member, rows),
        }
        | ({"same_as": roster.same_as[member.name]} if member.name in roster.same_as else {})
        for member in members
        if all(hash in rows for hash in member.steps)
    ]


def ranking_as_json(ranking: Sequence[Standing[Group]]) -> list[dict[str, Any]]:
    return [
        {
            "key": each.key.key,
            "runs": each.runs,
            "metrics": {name: mean for name, mean in each.metrics.items() if not name.startswith("_")},
            "members": [member.name for member in each.key.members],
        }
        for each in ranking
    ]
