"""Saves and finds log-probs in step outputs, so that no later step recomputes them, and gives their metrics.

The files are named by a digest of the scored tokens, so they cannot be read against other data.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from executor import UsageError
from posttrain.data import token_cache
from posttrain.data.token_cache import TokenDataset
from posttrain.objectives.losses import CrossEntropy, Objective, Preference
from posttrain.settings import Loss

REFERENCE, BEFORE, AFTER = "reference", "before", "after"

_LOSS_FILE = "loss.json"

type Scores = dict[str, np.ndarray]  # [examples, answers], by the name of the set


@dataclass(frozen=True)
class Task:
    examples: TokenDataset
    objective: Objective


@dataclass(frozen=True)
class Objectives:
    """Chooses each set's objective: the preference loss for pairs, else cross-entropy."""

    references: Sequence[Path] = ()
    beta: float = 0.0
    loss: Loss = Loss()
    metrics: Sequence[Callable] = ()

    def of(self, name: str, examples: TokenDataset) -> Objective:
        if examples.answers == 1:
            lengths = examples.answer_lengths[:, 0]
            return CrossEntropy(lengths, examples.text_bytes, self.metrics, examples.weights)
        reference = find(self.references, REFERENCE, {name: examples}).get(name)
        if reference is None and (self.references or self.loss.needs_reference):
            raise UsageError(
                f"There are no reference log-probs for the set {name!r}. Pass as `reference` the output of "
                "reference_logprobs on the same `data`."
            )
        return Preference(examples.answer_lengths, reference, self.beta, self.loss, self.metrics)


def save_loss(folder: Path, loss: Loss) -> None:
    """Record a run's loss, so that it is never evaluated with another by default. A function is null."""
    (folder / _LOSS_FILE).write_text(json.dumps(asdict(loss), default=lambda function: None))


def trained_loss(run: Path | None) -> Loss:
    if not (run and (run / _LOSS_FILE).exists()):
        return Loss()
    saved = json.loads((run / _LOSS_FILE).read_bytes())
    if not all(term for term, _ in saved["terms"]):
        raise UsageError(
            "`run` was trained with a function as its loss. Pass it as loss=Loss([(function, 1)])."
        )
    return Loss(**saved | {"terms": tuple(map(tuple, saved["terms"]))})


def open_tasks(caches: Sequence[Path], objectives: Objectives, training: bool = True) -> dict[str, Task]:
    """Open every set of these token caches with its objective."""
    tasks: dict[str, Task] = {}
    for folder in caches:
        for name, examples in token_cache.open_datasets(folder).items():
            if name == token_cache.TRAIN and not training:
                continue
            if name in tasks:
                raise UsageError(f"Two sets in `data` are called {name!r}. Rename one.")
            tasks[name] = Task(examples, objectives.of(name, examples))
    return tasks


def sets_of(tasks: dict[str, Task]) -> dict[str, TokenDataset]:
    return {name: task.examples for name, task in tasks.items()}


def save_all(folder: Path, label: str, sets: dict[str, TokenDataset], scores: Scores) -> None:
    (folder / "scores").mkdir(exist_ok=True)
    for name, logprobs in scores.items():
        np.save(_file(folder, label, sets[name]), logprobs)


def find(folders: Sequence[Path], label: str, sets: dict[str, TokenDataset]) -> Scores:
    """Load the scores of those sets that any of the folders has."""
    files = ((name, _file(folder, label, examples)) for folder in folders for name, examples in sets.items())
    return {name: np.load(file) for name, file in files if file.exists()}


def metrics(tasks: dict[str, Task], scores: Scores) -> dict[str, float]:
    """Compute evaluation metrics. Text suites go under lm_eval/, and are averaged only with each other."""
    found: dict[str, float] = {}
    suites = []
    for name, logprobs in sorted(scores.items()):
        values = tasks[name].objective.eval_metrics(logprobs)
        if tasks[name].examples.text_bytes:
            suites.append(values)
        found |= {f"{metric_prefix(name, tasks[name])}/{metric}": value for metric, value in values.items()}
    for metric in ("loss", "bpb") if suites else ():
        found[f"lm_eval/macro_{metric}"] = float(np.mean([values[metric] for values in suites]))
    return found


def metric_prefix(name: str, task: Task) -> str:
    return f"{'lm_eval' if task.examples.text_bytes else 'eval'}/{name}"


def _file(folder: Path, label: str, examples: TokenDataset) -> Path:
    return folder / "scores" / f"{label}-{examples.digest[:32]}.npy"
