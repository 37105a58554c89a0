"""Log-probs that a step leaves in its output, so that no later step computes them again, and their metrics.

They are filed under a digest of the tokens that they score, and so cannot be read against other data.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from executor import UsageError
from posttrain.data import cache
from posttrain.data.cache import Examples
from posttrain.objectives import Dpo, Likelihood, Objective
from posttrain.settings import Compute

REFERENCE, BEFORE, AFTER = "reference", "before", "after"
PROFILE = "profile.json"

type Scores = dict[str, np.ndarray]  # [examples, answers], by the name of the set


@dataclass(frozen=True)
class Task:
    examples: Examples
    objective: Objective


def open_tasks(
    caches: Sequence[Path], references: Sequence[Path] = (), beta: float = 0.0, training: bool = True
) -> dict[str, Task]:
    """Every set of these caches, with the objective that suits it: DPO for pairs, and else likelihood."""
    tasks: dict[str, Task] = {}
    for folder in caches:
        for name, examples in cache.open_sets(folder).items():
            if name == cache.TRAIN and not training:
                continue
            if name in tasks:
                raise UsageError(f"Two sets in `data` are called {name!r}. Rename one.")
            tasks[name] = Task(examples, _objective(name, examples, references, beta))
    return tasks


def sets_of(tasks: dict[str, Task]) -> dict[str, Examples]:
    return {name: task.examples for name, task in tasks.items()}


def save_all(folder: Path, label: str, sets: dict[str, Examples], scores: Scores) -> None:
    (folder / "scores").mkdir(exist_ok=True)
    for name, logprobs in scores.items():
        np.save(_file(folder, label, sets[name]), logprobs)


def find(folders: Sequence[Path], label: str, sets: dict[str, Examples]) -> Scores:
    """The scores of those sets that any of the folders has."""
    files = ((name, _file(folder, label, examples)) for folder in folders for name, examples in sets.items())
    return {name: np.load(file) for name, file in files if file.exists()}


def made_at(folder: Path, compute: Compute) -> bool:
    """Whether the scores in a run's folder are of the precision asked for."""
    file = folder / PROFILE
    return file.exists() and json.loads(file.read_bytes())["precision"] == compute.precision


def metrics(tasks: dict[str, Task], scores: Scores) -> dict[str, float]:
    """Suites of text go under lm_eval/, and are averaged only with each other."""
    found: dict[str, float] = {}
    suites = []
    for name, logprobs in sorted(scores.items()):
        values, group = tasks[name].objective.evaluation(logprobs), "eval"
        if tasks[name].examples.text_bytes:
            suites.append(values)
            group = "lm_eval"
        found |= {f"{group}/{name}/{metric}": value for metric, value in values.items()}
    for metric in ("loss", "bpb") if suites else ():
        found[f"lm_eval/macro_{metric}"] = float(np.mean([values[metric] for values in suites]))
    return found


def _objective(name: str, examples: Examples, references: Sequence[Path], beta: float) -> Objective:
    if examples.answers == 1:
        return Likelihood(examples.answer_lengths[:, 0], examples.text_bytes)
    if found := find(references, REFERENCE, {name: examples}):
        return Dpo(found[name], beta)
    raise UsageError(
        f"There are no reference log-probs for the set {name!r}. Pass as `reference` the output of "
        "reference_logprobs on the same `data`."
    )


def _file(folder: Path, label: str, examples: Examples) -> Path:
    return folder / "scores" / f"{label}-{examples.digest[:32]}.npy"
