"""Estimates the remaining cost of a sweep, allowing for halving and `winner_only`.

Which groups will survive is unknown, so each is charged an equal share.
"""

from collections import Counter
from collections.abc import Sequence

from executor.api.session import CostReport, ExpectedFraction, Session, State
from stepwell.sweep.driver import SweepDriver
from stepwell.sweep.members import Group, required_steps
from stepwell.sweep.spec import HalvingSpec


def estimate_cost(driver: SweepDriver, session: Session, as_asked: bool = False) -> CostReport:
    driver.run(session, dry_run=True)
    pruned, halving = driver.pruned, driver.sweep.halving
    groups = [] if driver.winner else [group for group in driver.members.groups if group not in pruned]
    users = Counter(hash for g in groups for hash in {h for m in g.members for h in m.optional})
    shares = {
        hash: ExpectedFraction(count / len(groups), count / len(groups)) for hash, count in users.items()
    }
    if halving and groups:
        shares |= _halving_shares(
            session, groups, *_expected_shares(halving, len(driver.rounds), len(groups))
        )
    return CostReport(session.quoter, session.steps, driver.members.unique, shares, as_asked)


def _halving_shares(
    session: Session, groups: Sequence[Group], scored: ExpectedFraction, survivors: ExpectedFraction
) -> dict[str, ExpectedFraction]:
    """Scale each step's cost, assuming that a member's longest step is the one that halving pauses."""
    steps, shares = session.steps, dict[str, ExpectedFraction]()
    users = Counter(hash for group in groups for hash in required_steps(group.members))
    for member in (member for group in groups for member in group.members):
        own = [
            hash
            for hash in required_steps([member])
            if users[hash] == 1 and steps[hash].state is State.PLANNED
        ]
        if not own:
            continue
        longest = max(own, key=lambda hash: session.quoter(hash, steps[hash].place).seconds or 0)
        mine = {longest: scored}
        for hash in own:  # Each comes after its inputs.
            if not mine.keys().isdisjoint(steps[hash].node.inputs):
                mine[hash] = survivors
        shares |= mine
    return shares


def _expected_shares(
    halving: HalvingSpec, rungs_passed: int, groups: int
) -> tuple[ExpectedFraction, ExpectedFraction]:
    """Compute the expected share of the work, for a step that is paused and for one that follows it.

    A rung that is given as a step is assumed to come at once.
    """
    start = position = max((rung.fraction or 0 for rung in halving.rungs[:rungs_passed]), default=0)
    running, starts, work = groups, groups, 0.0
    for rung in halving.rungs[rungs_passed:]:
        if running < 2:
            break
        reached = max(position, rung.fraction or 0)
        work += running * (reached - position)
        running, position = halving.num_kept(running), reached
        starts += running
    work = (work + running * (1 - position)) / (1 - start) if start < 1 else groups
    return ExpectedFraction(work / groups, starts / groups), ExpectedFraction(
        running / groups, running / groups
    )
