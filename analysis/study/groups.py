"""Filters runs, groups those that differ only in seeds, and ranks the groups.

A group whose runs' settings differ is split. Unfinished runs are not ranked, but stay for their curves.
"""

import glob
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from analysis.errors import AnalysisError
from analysis.ranking import GroupScore, Rule, rank, score_group
from analysis.runs.code import mixes_code, only_go_further
from analysis.runs.config import (
    Settings,
    abridge,
    canonical,
    differing_keys,
    distinguishing_keys,
    format_settings,
    seeds,
    settings,
    sort_by_settings,
    versions,
)
from analysis.runs.filters import Filter, check_keys
from analysis.runs.metric_names import guess_rule
from analysis.runs.run import Run, last_values
from analysis.study.question import NamedGroup, Question
from stepwell_common.text import listed


@dataclass(frozen=True, eq=False)
class Group:
    label: str
    key: dict[str, Any]
    settings: Settings
    runs: list[Run]
    incomplete: bool = False  # Its sweep has another member with these settings, which has not finished.
    picked_from: int = 1  # It is the best of this many groups, and the others are not ranked.

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.finished]

    @cached_property
    def score(self) -> GroupScore[str]:
        return score_group(self.label, [run.final for run in self.finished])


@dataclass
class Study:
    """The answer to a `Question`. Groups are best first, and those with no finished run last."""

    question: Question
    rule: Rule | None = None
    groups: list[Group] = field(default_factory=list)
    left_out: dict[Run, str] = field(default_factory=dict)
    splits: dict[str, list[str]] = field(default_factory=dict)  # a group's label: the keys that split it
    averaged_over: dict[str, list[str]] = field(default_factory=dict)  # the guessed keys that did not
    unmatched_excludes: list[Filter] = field(default_factory=list)

    @property
    def runs(self) -> list[Run]:
        return list(dict.fromkeys(run for group in self.groups for run in group.runs))

    @property
    def ranked(self) -> list[Group]:
        return [group for group in self.groups if group.finished]

    def why_unranked(self, run: Run) -> str | None:
        if not run.finished:
            return f"{run.state}: its last values are not final"
        if self.rule and self.rule.goal.metric not in run.final:
            return f"it has no {self.rule.goal.metric}"
        return None


def make_study(runs: Sequence[Run], question: Question) -> Study:
    filters = [question.where, *question.exclude]
    filters += [conditions for group in question.groups for conditions in (group.where, *group.exclude)]
    check_keys(runs, (condition for conditions in filters for condition in conditions), question.by)
    study = Study(question)
    study.unmatched_excludes = [f for f in question.exclude if not any(_matches_all(f, run) for run in runs)]
    study.left_out = {
        run: why for run in runs if (why := _exclusion_reason(run, question.where, question.exclude))
    }
    kept = [run for run in runs if run not in study.left_out]
    if not kept:
        raise AnalysisError(f"No run is left. {listed(dict.fromkeys(study.left_out.values()), 3)}")
    study.rule = question.rule or guess_rule({name for run in kept for name in run.final})
    if study.rule:
        kept = [_with_final_values(run, study.rule) for run in kept]
        # A sweep in which nothing has finished still has curves to show.
        if any(run.finished for run in kept):
            study.rule.check(name for run in kept for name in run.final)
    if question.groups:
        groups = [group for named in question.groups for group in _named_groups(named, kept, study)]
    else:
        groups = _group_runs("", kept, study)
    study.groups = _in_rank_order(groups, study.rule)
    used = set(study.runs)
    study.left_out = dict.fromkeys(kept, "it is in none of the named groups") | study.left_out
    study.left_out = {run: why for run, why in study.left_out.items() if run not in used}
    return study


def _matches_all(conditions: Filter, run: Run) -> bool:
    return all(condition.matches(run) for condition in conditions)


def _exclusion_reason(run: Run, where: Filter, exclude: Iterable[Filter]) -> str | None:
    for condition in where:
        if not condition.matches(run):
            return f"does not match {condition}"
    for conditions in exclude:
        if _matches_all(conditions, run):
            return f"excluded by {' and '.join(map(str, conditions))}"
    return "stale: one of its inputs has been replaced" if run.state == "stale" else None


def _with_final_values(run: Run, rule: Rule) -> Run:
    """Fill in the rule's metrics from the history, since W&B may summarize only a minimum."""
    if all(goal.metric in run.final for goal in rule.goals):
        return run
    return replace(run, summary=last_values(run.rows()) | run.summary)


def _named_groups(named: NamedGroup, runs: list[Run], study: Study) -> list[Group]:
    members = [run for run in runs if not _exclusion_reason(run, named.where, named.exclude)]
    if not members:
        conditions = " and ".join(map(str, named.where)) or "its exclusions"
        raise AnalysisError(f"The group {named.name!r} is empty: no run is left after {conditions}.")
    if not named.best:
        return _group_runs(named.name, members, study)
    if study.rule is None:
        raise AnalysisError(
            f"To find {named.name!r}, name a metric to rank by: add `select: {{maximize: METRIC}}`."
        )
    candidates = Study(study.question, left_out=study.left_out)  # Its splits are expected, so not reported.
    best, *others = _in_rank_order(_group_runs("", members, candidates), study.rule)
    study.left_out |= {run: f"not the best of {named.name!r}" for group in others for run in group.runs}
    key = {"group": named.name} | best.key
    return [replace(best, label=named.name, key=key, picked_from=1 + len(others))]


def _group_runs(name: str, runs: list[Run], study: Study) -> list[Group]:
    """Group runs by the question's `by`, then split each group until its runs' settings agree."""
    by, ignore = study.question.by, tuple(study.question.ignore)
    # A column that `import` only guessed to be a setting does not overrule the groups that the user asks for.
    guessed = {
        key for run in runs for key in run.metadata.get("guessed_settings", []) if by and key not in by
    }
    guessed -= set(ignore)
    ignore += tuple(map(glob.escape, sorted(guessed)))

    def add(runs: list[Run], label: str, key: dict[str, Any]) -> None:
        key = ({"group": name} if name else {}) | key
        label = label or listed(dict.fromkeys(run.name for run in runs), 2)
        if mixed := sorted(
            guessed.intersection(differing_keys([run.config for run in runs] if guessed else []))
        ):
            study.averaged_over[label] = mixed
        incomplete = bool(unfinished) and any(_sweep_group_key(run, ignore) in unfinished for run in runs)
        groups.append(Group(label, key, settings(runs[0], ignore), runs, incomplete))

    groups: list[Group] = []
    unfinished = {_sweep_group_key(run, ignore) for run in _unfinished_members(runs)}
    runs = _deduplicate(runs, study)
    # Nothing says that two runs without a config are seeds of one experiment, unless the user does.
    alone = {run for run in runs if not run.config and not name and all(run.get(key) is None for key in by)}
    alike = _partition((run for run in runs if run not in alone), lambda run: [run.get(key) for key in by])
    values = [{key: members[0].get(key) for key in by} for members in alike]
    for members, asked, brief in zip(alike, values, abridge(values), strict=True):
        label = ", ".join(filter(None, [name, format_settings(brief)]))
        parts, variants = _split(members, ignore)
        keys, shown = differing_keys(variants), distinguishing_keys(variants)
        if label and keys:
            study.splits[label] = keys
        for part, own in zip(parts, variants, strict=True):
            detail = format_settings({key: own.get(key) for key in shown})
            detail += _older_suffix(part, members, shown)
            add(part, ", ".join(filter(None, [label, detail])), asked | {key: own.get(key) for key in keys})
    name_counts = Counter(run.name for run in alone)
    for run in (run for run in runs if run in alone):
        add([run], run.name if name_counts[run.name] == 1 else f"{run.name} ({run.id})", {"name": run.name})
    return sort_by_settings(groups, lambda group: group.settings | {key: group.key.get(key) for key in by})


def _split(runs: list[Run], ignore: Sequence[str]) -> tuple[list[list[Run]], list[Settings]]:
    """Split runs until their settings and versions agree. Returns the parts, and those of each."""
    parts, any_code = [], [*ignore, "code"]
    for alike in _partition(runs, lambda run: settings(run, ignore)):
        parts += _partition(alike, partial(versions, ignore=any_code if only_go_further(alike) else ignore))
    # Other steps give another digest of the code. That is worth naming only if nothing else tells them apart.
    plain = [settings(part[0], ignore) | versions(part[0], any_code) for part in parts]
    if len(set(map(canonical, plain))) == len(parts) and not mixes_code(runs):
        return parts, plain
    return parts, [settings(part[0], ignore) | versions(part[0], ignore) for part in parts]


def _unfinished_members(runs: list[Run]) -> list[Run]:
    """Find sweep members that never finished. A crash in W&B may be unrelated to the settings."""
    if all(run.finished for run in runs):
        return []
    members = [run for run in runs if _hashes(run) and run.metadata.get("group")]
    attempts = _partition(members, lambda run: [settings(run), seeds(run)])
    return [run for alike in attempts if not any(run.finished for run in alike) for run in alike]


def _sweep_group_key(run: Run, ignore: Sequence[str]) -> str:
    # Without the code version: a run that stopped early has fewer steps, so its version differs.
    return canonical([run.metadata.get("group"), settings(run, ignore)])


def _older_suffix(part: list[Run], everyone: list[Run], shown: list[str]) -> str:
    if not any(key.endswith(" version") for key in shown):
        return ""
    newest = max(everyone, key=lambda run: str(run.metadata.get("created_at") or ""))
    return " (older)" if newest.metadata.get("created_at") and versions(part[0]) != versions(newest) else ""


def _partition(runs: Iterable[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    parts: dict[str, list[Run]] = {}
    for run in runs:
        parts.setdefault(canonical(key(run)), []).append(run)
    return list(parts.values())


def _deduplicate(runs: list[Run], study: Study) -> list[Run]:
    """Drop duplicate runs, which would count as further seeds that agree perfectly."""
    # Of two copies, the one whose code most runs share is kept, so that it stays with its other seeds.
    code = {run: canonical(versions(run)) for run in runs}
    shared_by = Counter(code.values())

    def preference(run: Run) -> tuple[float | str, ...]:
        created = str(run.metadata.get("created_at") or "")
        return run.finished, shared_by[code[run]], len(_hashes(run)), run.last_step or 0, created

    duplicates = {}
    for alike in _partition(runs, lambda run: [settings(run), seeds(run)]):
        originals: list[Run] = []
        for run in sorted(alike, key=preference, reverse=True) if alike[1:] else ():
            if original := next((other for other in originals if _is_duplicate(run, other)), None):
                duplicates[run] = f"the same work as {original.name} in {original.source}"
            else:
                originals.append(run)
    study.left_out |= duplicates
    return [run for run in runs if run not in duplicates]


def _hashes(run: Run) -> set[str]:
    return {str(step.get("made_by") or step.get("hash")) for step in run.pipeline}


def _is_duplicate(run: Run, other: Run) -> bool:
    """Whether these are the same steps of a store under two names, or one W&B run in two archives."""
    if (ours := _hashes(run)) and (theirs := _hashes(other)):
        return ours <= theirs or (bool(run.config) and theirs <= ours)
    if run.id != other.id:
        return False
    if created := run.metadata.get("created_at"):
        return created == other.metadata.get("created_at")
    return canonical(run.final) == canonical(other.final)


def _in_rank_order(groups: list[Group], rule: Rule | None) -> list[Group]:
    if rule is None:
        return sorted(groups, key=lambda group: not group.finished)
    finals = ((group, run.final) for group in groups for run in group.finished)
    ranked = [entry.key for entry in rank(finals, rule, {group for group in groups if group.incomplete})]
    unranked = [group for group in groups if not group.finished]
    return ranked + sorted(unranked, key=lambda group: -max(run.last_step or 0 for run in group.runs))
