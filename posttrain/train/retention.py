"""Decides which checkpoints to keep after the run: every Nth, and the best by a metric."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from posttrain.settings import Training

_FILE = "keeping.json"


@dataclass
class KeptCheckpoints:
    """The best step so far. The field names are stored in keeping.json."""

    best_step: int | None = None
    best_value: float | None = None
    # Labels that this step has earned and not yet been saved under. An attempt can end after any one save.
    owed: list[str] = field(default_factory=list)

    def record(self, training: Training, step: int, metrics: dict[str, float]) -> None:
        """Add the labels that this step earns. `metrics` is empty unless it evaluated. Earlier wins a tie."""
        if training.keep_every and step % training.keep_every == 0:
            self.owed.append(f"step-{step}")
        if training.keep_best and metrics:
            value = metrics[training.keep_best]
            sign = -1 if training.keep_best.endswith(("accuracy", "reward")) else 1
            if self.best_value is None or sign * value < sign * self.best_value:
                self.best_step, self.best_value = step, value
                self.owed.append("best")

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(folder: Path) -> "KeptCheckpoints":
        return KeptCheckpoints(**json.loads((folder / _FILE).read_bytes()))
