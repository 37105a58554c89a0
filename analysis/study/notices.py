"""Finds the warnings that a reader needs before trusting a ranking."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from analysis.runs.code import mixes_code
from analysis.runs.config import canonical, differing_keys, seeds
from analysis.runs.fingerprints import fingerprints, mismatched_eval_sets
from analysis.runs.metric_names import is_evaluation
from analysis.runs.run import Run
from analysis.study.groups import Study
from stepwell_common.text import count, listed

MUCH_SHORTER = 0.5
BATCH_KEY = re.compile(r"(.*\.)?(train_|global_)?batch(_size)?")
DATA_KEY = re.compile(r"(^|[._])(val|valid|validation|eval|test)[._]?(data|file|set|split|url|path|source)")


@dataclass(frozen=True)
class Notice:
    kind: str
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}. {self.text}"


def find_notices(study: Study, lengths: Mapping[Run, float | None]) -> list[Notice]:
    """List a study's warnings. `lengths` gives each run's last step, where it is known."""
    return [
        *data_notices(study.runs),
        *_completeness(study, lengths),
        *_seeds(study),
        *_grouping(study),
        *_libraries(study.runs),
    ]


def batch_size(run: Run) -> float | None:
    sizes = (value for key, value in run.config.items() if BATCH_KEY.fullmatch(key))
    return next((size for size in sizes if isinstance(size, int | float) and size > 0), None)


def _names(runs: Iterable[Run], limit: int = 3) -> str:
    return listed([run.name for run in runs], limit)


def data_notices(runs: Sequence[Run]) -> Iterator[Notice]:
    different = mismatched_eval_sets(runs)
    for name, versions in different.items():
        sides = "; ".join(f"{version[:12]} for {_names(members, 2)}" for version, members in versions.items())
        text = f"The set {name!r} is {sides}. Its metrics cannot be compared between these runs."
        yield Notice("different_data", "Evaluated on different data", text)
    evaluated = [run for run in runs if any(map(is_evaluation, run.final))]
    no_fingerprint = [
        run for run in evaluated if run.finished and not (fingerprints(run) or run.has_examples)
    ]
    if no_fingerprint and len(evaluated) > 1 and not different:
        whose = "any run" if len(no_fingerprint) == len(runs) else _names(no_fingerprint)
        text = f"No fingerprint of the validation set is recorded for {whose}."
        if keys := [key for key in differing_keys([run.config for run in evaluated]) if DATA_KEY.search(key)]:
            text += f" The configs differ in {listed(keys)}, so the data may well be different."
        yield Notice("unknown_data", "Cannot tell whether the validation data is the same", text)


def _completeness(study: Study, lengths: Mapping[Run, float | None]) -> Iterator[Notice]:
    runs = study.runs
    finished = [run for run in runs if run.finished]
    if unfinished := [run for run in runs if not run.finished]:
        states: dict[str, list[Run]] = {}
        for run in unfinished:
            states.setdefault(run.state, []).append(run)
        text = " ".join(f"{state.capitalize()}: {_names(members)}." for state, members in states.items())
        text += " Such runs are drawn, but their last values are not ranked."
        yield Notice("unfinished", count(len(unfinished), "unfinished run"), text)
    if labels := [group.label for group in study.ranked if group.incomplete]:
        text = f"{listed(labels, 3)}. Such groups are ranked after the complete ones, whatever their mean."
        yield Notice("lacks_a_seed", "A seed did not finish", text)
    # Half the steps at twice the batch is the same amount of training.
    batches = {run: batch_size(run) or 0 for run in finished}
    work = {
        run: n * (batches[run] if all(batches.values()) else 1) for run in finished if (n := lengths.get(run))
    }
    longest = max(work, key=work.__getitem__, default=None)
    if longest and (short := [run for run in work if work[run] < MUCH_SHORTER * work[longest]]):
        text = listed((f"{run.name} ends at step {lengths[run]:,.0f}" for run in short), 3)
        yield Notice("shorter", "Much shorter runs", f"{text}; the longest, at step {lengths[longest]:,.0f}.")
    if assumed := [run for run in finished if run.metadata.get("state_assumed")]:
        text = f"The files of {_names(assumed)} do not say. Their last values are taken as final."
        yield Notice("unknown_state", "Cannot tell whether some runs finished", text)
    if study.rule:
        metric = study.rule.goal.metric
        if lacking := [run for run in finished if metric not in run.final]:
            yield Notice("missing", f"No {metric}", f"{_names(lacking)}: not counted in any mean of it.")
        if diverged := [run for run in finished if not math.isfinite(run.final.get(metric, 0))]:
            text = f"{_names(diverged)}: a group with such a run ranks last."
            yield Notice("non_finite", f"Non-finite {metric}", text)


def _seeds(study: Study) -> Iterator[Notice]:
    by_count: dict[int, list[str]] = {}
    for group in study.ranked:
        by_count.setdefault(len(group.finished), []).append(group.label)
    if len(by_count) > 1:
        text = "; ".join(f"{n} for {listed(by_count[n], 2)}" for n in sorted(by_count))
        yield Notice("seeds", "Different numbers of seeds", f"Finished runs: {text}.")
    repeating = []
    for group in study.ranked:
        used = [canonical(own) for run in group.finished if (own := seeds(run))]
        if len(set(used)) < len(used) and not study.question.ignore:
            repeating.append(group.label)
    if repeating:
        text = f"{listed(repeating, 3)}: runs share a seed, so their spread understates the noise."
        yield Notice("repeated_seed", "A seed is repeated", text)


def _grouping(study: Study) -> Iterator[Notice]:
    by_keys: dict[str, list[str]] = {}
    for label, keys in study.splits.items():
        by_keys.setdefault(listed(keys, 8), []).append(label)
    for differences, labels in by_keys.items():
        text = f"The runs of {listed(labels, 3)} differ in {differences}, so they are not averaged together."
        yield Notice("split", "Split", text)
    if study.averaged_over:
        mixed = listed(dict.fromkeys(key for found in study.averaged_over.values() for key in found))
        text = (
            f"The runs of {listed(study.averaged_over, 3)} differ in {mixed}. To split them, add it to --by."
        )
        yield Notice("averaged", "Averaged over a column that may be a setting", text)
    if mixes_code(study.runs) and not any("code version" in keys for keys in study.splits.values()):
        text = "The same steps were run with different code, which may explain a difference between groups."
        yield Notice("code", "Different code versions", text)
    if stale := [run for run in study.left_out if study.left_out[run].startswith("stale")]:
        yield Notice("stale", "Stale runs left out", f"{_names(stale)}: an input has since been replaced.")
    for conditions in study.unmatched_excludes:
        yield Notice(
            "idle_exclude", "Nothing excluded", f"No run matches {' and '.join(map(str, conditions))}."
        )


def _libraries(runs: Sequence[Run]) -> Iterator[Notice]:
    users: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        recorded = run.metadata.get("libraries")
        for name, versions in recorded.items() if isinstance(recorded, dict) else ():
            used = " and ".join(map(str, versions)) if isinstance(versions, list) else str(versions)
            users.setdefault(name, {}).setdefault(used, []).append(run)
    sentences = [
        f"{name} is " + "; ".join(f"{used} for {_names(members, 2)}" for used, members in sides.items()) + "."
        for name, sides in users.items()
        if len(sides) > 1
    ]
    if sentences:
        text = " ".join([*sentences, "That may explain a difference between groups."])
        yield Notice("libraries", "Different library versions", text)
