"""Which checkpoints outlast the run: every Nth, and the best by a metric."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from posttrain.settings import Training

_FILE = "keeping.json"


@dataclass
class Keeping:
    best_step: int | None = None
    best_value: float | None = None
    # Labels that this step has earned and not yet been saved under. An attempt can end after any one save.
    owed: list[str] = field(default_factory=list)

    def note(self, training: Training, step: int, metrics: dict[str, float]) -> None:
        """`metrics` is empty at a step with no evaluation. Of two that tie, the earlier is the best."""
        if training.keep_every and step % training.keep_every == 0:
            self.owed.append(f"step-{step}")
        if training.keep_best and metrics:
            value, sign = metrics[training.keep_best], -1 if training.keep_best.endswith("accuracy") else 1
            if self.best_value is None or sign * value < sign * self.best_value:
                self.best_step, self.best_value = step, value
                self.owed.append("best")

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(folder: Path) -> "Keeping":
        return Keeping(**json.loads((folder / _FILE).read_bytes()))
