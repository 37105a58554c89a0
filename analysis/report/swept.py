"""Finds the settings that were swept, and how much each of them mattered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from analysis.runs.config import canonical, differing_keys, distinguishing_keys
from analysis.study.groups import Group, Study

MAX_KEYS, MAX_BINS = 6, 4


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def levels(values: Sequence[Any]) -> list[Any]:
    """List the distinct values: numbers in order, then the rest."""
    distinct = {canonical(value): value for value in values}.values()
    return sorted(distinct, key=lambda v: (0, v, "") if is_number(v) else (1, 0, canonical(v)))


def places(values: Sequence[Any]) -> list[int]:
    """Get the index of each value among their `levels`."""
    index = {canonical(level): place for place, level in enumerate(levels(values))}
    return [index[canonical(value)] for value in values]


def swept_keys(study: Study) -> list[str]:
    """List the settings that vary, less those that only follow another, as alpha may follow rank."""
    configs = [group.settings for group in study.groups]
    keys = distinguishing_keys(configs)
    columns = {key: [config.get(key) for config in configs] for key in differing_keys(configs)}
    # In a random search, any one key tells the groups apart, and yet all of them were swept.
    for key, column in columns.items():
        if (
            len(keys) < MAX_KEYS
            and None not in column
            and not any(_follows(column, columns[k]) for k in keys)
        ):
            keys.append(key)
    return keys[:MAX_KEYS]


def _follows(column: list[Any], other: list[Any]) -> bool:
    pairs = sorted(set(zip(places(other), places(column), strict=True)))
    if len(pairs) > len(levels(other)):
        return False
    if len(pairs) < len(column):
        return True
    # Every value of `other` is unique, so any column is a function of it.
    order = [place for _, place in pairs]
    if not all(map(is_number, column)):
        return len(set(order)) == len(order)
    return order in (sorted(order), sorted(order, reverse=True))


@dataclass(frozen=True)
class Effect:
    """A setting's share of the variance between groups, and the extremes of the means over its values."""

    key: str
    share: float
    low: float
    high: float


def scored_groups(study: Study) -> list[Group]:
    return [g for g in study.ranked if study.rule and g.score.signed_mean(study.rule.goal) is not None]


def effects(study: Study, keys: Sequence[str]) -> list[Effect]:
    """Measure each setting's main effect (η²) on the ranked metric, the largest first."""
    groups = scored_groups(study)
    if study.rule is None or len(keys) < 2 or len(groups) < 4:
        return []
    scores = [group.score.metrics[study.rule.goal.metric] for group in groups]
    centre, size = fmean(scores), len(scores)
    if not 0 < (total := sum((score - centre) * (score - centre) for score in scores)) < math.inf:
        return []
    columns = {key: [group.settings.get(key) for group in groups] for key in keys}
    is_grid = math.prod(len(levels(column)) for column in columns.values()) == size
    found = []
    for key, column in columns.items():
        bins: dict[int, list[float]] = {}
        for place, score in zip(_binned(column), scores, strict=True):
            bins.setdefault(place, []).append(score)
        if not 1 < len(bins) < size:
            continue
        means = [fmean(each) for each in bins.values()]
        share = sum(len(each) * (fmean(each) - centre) ** 2 for each in bins.values()) / total
        if not is_grid:  # Take off what a setting explains by chance. In a full grid, the others cancel.
            share = max(0, 1 - (1 - share) * (size - 1) / (size - len(bins)))
        found.append(Effect(key, share, min(means), max(means)))
    return sorted(found, key=lambda effect: -effect.share)


def _binned(column: list[Any]) -> list[int]:
    """Put numbers that seldom repeat into quantiles, since a bin of one would explain everything."""
    found, count = places(column), len(levels(column))
    if count <= len(column) / 2 or not all(map(is_number, column)):
        return found
    return [place * min(MAX_BINS, len(column) // 2) // count for place in found]
