"""What a user sets. `DpoConfig` is flat for the command line; each step is handed only the part it needs."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from executor import Artifact, Resources, UsageError, setting

Precision = Literal["float32", "bfloat16"]
Decay = Literal["cosine", "linear", "constant"]


def _check(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise UsageError(f"{name} must be {wanted}, not {value!r}.")


def _positive(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        _check(value is None or 0 < value < math.inf, name, value, "above 0")


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters on every linear layer but the output head. `alpha` defaults to `rank`."""

    rank: int = 64
    alpha: float | None = None

    def __post_init__(self) -> None:
        _positive(self, "rank", "alpha")


@dataclass(frozen=True)
class Holdout:
    """What validation is made of. `fraction` and `max_pairs` apply when it is split off the training data."""

    fraction: float = 0.1
    max_pairs: int = 2000
    drop_duplicates: bool = True
    drop_seen_prompts: bool = True

    def __post_init__(self) -> None:
        _check(0 < self.fraction < 1, "holdout.fraction", self.fraction, "between 0 and 1")
        _positive(self, "max_pairs")


@dataclass(frozen=True)
class Compute:
    """How a model is run. `micro_batch` is the most tokens that one device takes in one pass."""

    precision: Precision = "float32"
    micro_batch: int | None = setting(None, identity=False)

    def __post_init__(self) -> None:
        _check(self.precision in ("float32", "bfloat16"), "precision", self.precision, "float32 or bfloat16")
        _positive(self, "micro_batch")


@dataclass(frozen=True)
class Training:
    """The settings of the training loop, whatever its loss. See `DpoConfig` for their meaning."""

    lr: float
    batch_size: int
    epochs: float | None
    steps: int | None
    seed: int
    data_seed: int
    adapter: Lora | None
    warmup: float
    decay: Decay
    max_grad_norm: float | None
    weight_decay: float
    eval_every: int | None

    def __post_init__(self) -> None:
        _positive(self, "batch_size", "epochs", "steps", "max_grad_norm", "eval_every")
        _check((self.epochs is None) != (self.steps is None), "one of epochs and steps", self.epochs, "given")
        _check(0 <= self.warmup <= 1, "warmup", self.warmup, "a share of the run, from 0 to 1")
        _check(
            self.decay in ("cosine", "linear", "constant"), "decay", self.decay, "cosine, linear or constant"
        )
        for name in ("lr", "weight_decay"):
            _check(0 <= getattr(self, name) < math.inf, name, getattr(self, name), "0 or more")
        for name in ("seed", "data_seed"):
            _check(0 <= getattr(self, name) < 2**32, name, getattr(self, name), "from 0 to 2**32 - 1")


@dataclass(frozen=True)
class DpoConfig:
    """One DPO run. docs/post-training.md describes every field."""

    # A model is a Hub name ("org/name" or "org/name@revision"), a folder, a URL or an upstream step.
    model: str | Artifact = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference: str | Artifact | None = None
    tokenizer: str | Artifact | None = None
    chat_template: str | None = None

    train_data: str | Artifact | None = None
    val_data: str | Artifact | dict[str, str | Artifact] | None = None
    holdout: Holdout = Holdout()
    max_length: int = 512

    adapter: Lora | None = Lora()
    beta: float = 0.1
    lr: float = 1e-5
    warmup: float = 0.1
    decay: Decay = "cosine"
    max_grad_norm: float | None = 1.0
    weight_decay: float = 0.0
    batch_size: int = 8
    epochs: float = 1.0
    steps: int | None = None
    eval_every: int | None = None
    seed: int = 0
    data_seed: int | None = None
    precision: Precision = "float32"
    smoke: bool = False

    micro_batch: int | None = setting(None, identity=False)
    resources: Resources = setting(Resources(accelerator="any"), identity=False)

    def __post_init__(self) -> None:
        _positive(self, "beta", "max_length")
        for name in self.val_data if isinstance(self.val_data, dict) else ():
            usable = bool(re.fullmatch(r"\w[\w-]*", name)) and name != "train"
            _check(
                usable, "A validation set's name", name, "letters, digits, _ and -, and other than 'train'"
            )
