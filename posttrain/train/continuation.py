"""Continues an earlier run: from its weights, its optimizer's state and its place in the data."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from executor import Checkpoint, UsageError
from posttrain.hf import folders, peft
from posttrain.hf.weights import open_weights
from posttrain.nn import models
from posttrain.nn.models import PyTree
from posttrain.settings import Lora
from posttrain.train import checkpointing
from posttrain.train.optimizer import TrainState

_FILE = "position.json"
_OTHERWISE = "To start a new optimizer from those weights, pass the run's export as `model` instead."


@dataclass(frozen=True)
class Position:
    """How far a run, with those that it continues, has come. The field names are stored in position.json."""

    updates: int = 0
    examples: int = 0  # how many were drawn in this order
    order: str = ""  # names the data and its shuffling
    model: str = ""  # names the model that was trained from

    def on_model(self, model: Path) -> "Position":
        """Refuse another model than the run's. Its adapter would fit a sibling, and mean nothing there."""
        with open_weights(model) as weights:  # One layer tells models apart, however their files are split.
            names = sorted(name for name in weights.shapes if ".layers.0." in f".{name}")
            sample = b"".join(weights.read(name)[:8].astype("<f4").tobytes() for name in names)
        digest = hashlib.sha256(sample).hexdigest()[:32]
        if self.model not in ("", digest):
            raise UsageError(
                "continue_from was trained from another model. Set `model` as it was in that run."
            )
        return replace(self, model=digest)

    def in_order(self, order: str) -> "Position":
        """Return where to go on with data in this order. Other data starts at its beginning."""
        return self if order == self.order else replace(self, examples=0, order=order)

    def after(self, steps: int, batch_size: int) -> "Position":
        return replace(self, updates=self.updates + steps, examples=self.examples + steps * batch_size)

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(folder: Path | None) -> "Position":
        saved = folder and (folder / _FILE).exists()
        return Position(**folders.read_json(folder / _FILE)) if folder and saved else Position()


def check_continuable(run: Path, adapter: Lora | None) -> None:
    if not checkpointing.exists(run):
        raise UsageError(
            f"continue_from has no optimizer state: {run}. Give a training step, its output folder or a "
            f"checkpoint that it kept. Version 0.1.0 saved that state only in kept checkpoints. {_OTHERWISE}"
        )
    earlier, given = (_describe(each) for each in (peft.read_lora_config(run), adapter))
    if earlier != given:
        raise UsageError(f"continue_from trained {earlier}, but `adapter` asks for {given}. {_OTHERWISE}")


def load_weights(model: Path, run: Path, adapter: Lora | None) -> PyTree:
    return models.load_adapters(run, model) if adapter else models.load(model, "float32", run)


def load_optimizer(state: TrainState, run: Path) -> TrainState:
    try:
        loaded = checkpointing.load(state._replace(trained=None), Checkpoint(0, run))
    except checkpointing.Mismatch:
        raise UsageError(f"continue_from was trained with another kind of optimizer. {_OTHERWISE}") from None
    return loaded._replace(trained=state.trained)


def _describe(adapter: Lora | None) -> str:
    if adapter is None:
        return "all the weights"
    layers = ", ".join(sorted(adapter.target_modules))
    return f"LoRA of rank {adapter.rank} and alpha {adapter.alpha or adapter.rank:g} on {layers}"
