"""Log-probs that a step leaves in its output, so that no later step computes them again.

They are filed under a digest of the tokens that they score, and so cannot be read against other data.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from executor import UsageError
from posttrain.data.cache import Examples
from posttrain.objectives import Objective

REFERENCE, BEFORE, AFTER = "reference", "before", "after"


def save_all(folder: Path, label: str, sets: dict[str, Examples], scores: dict[str, np.ndarray]) -> None:
    (folder / "scores").mkdir(exist_ok=True)
    for name, examples in sets.items():
        np.save(_file(folder, label, examples), scores[name])


def find(folder: Path, label: str, sets: dict[str, Examples]) -> dict[str, np.ndarray]:
    """The scores of those sets that `folder` has."""
    files = {name: _file(folder, label, examples) for name, examples in sets.items()}
    return {name: np.load(file) for name, file in files.items() if file.exists()}


def load_all(folder: Path, label: str, sets: dict[str, Examples]) -> dict[str, np.ndarray]:
    found = find(folder, label, sets)
    if missing := sets.keys() - found.keys():
        raise UsageError(
            f"The {label} log-probs in {folder} were computed on other data than the set {min(missing)!r}. "
            "Give both steps the same `data`."
        )
    return found


def metrics(objectives: Mapping[str, Objective], scores: dict[str, np.ndarray]) -> dict[str, float]:
    return {
        f"eval/{name}/{metric}": value
        for name, objective in objectives.items()
        for metric, value in objective.evaluation(scores[name]).items()
    }


def _file(folder: Path, label: str, examples: Examples) -> Path:
    return folder / "scores" / f"{label}-{examples.digest()[:32]}.npy"
