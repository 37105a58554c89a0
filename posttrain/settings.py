"""The groups of settings that steps take. A step is given only the groups that it needs, and hashes those."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, get_args

from executor import UsageError, setting
from posttrain.other_names import KnowsOtherNames

Precision = Literal["float32", "bfloat16"]
Decay = Literal["cosine", "linear", "constant", "wsd"]
Overlong = Literal["drop", "truncate"]
Normalization = Literal["dapo", "dr_grpo", "grpo"]
RewardScale = Literal["none", "group", "batch"]

LINEAR_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EXPERTS = "experts"  # the projections of all routed experts
# The default, LINEAR_LAYERS, stands for a model's own projections. A name's place here seeds its dropout.
PROJECTIONS = (
    *LINEAR_LAYERS,
    *("qkv_proj", "gate_up_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),
    EXPERTS,
)
REFERENCE_FREE_LOSSES = ("sft", "simpo", "orpo")
LOSSES = ("sigmoid", "robust", "hinge", "ipo", "sigmoid_norm", "apo_zero", *REFERENCE_FREE_LOSSES)
_SMOOTHED_LOSSES = ("sigmoid", "robust", "sigmoid_norm", "simpo")
_REPLY_TOKENS, _EVALUATED_ANSWERS = 64, 64
MAPPED_COLUMNS = (
    *("prompt", "system", "context", "chosen", "rejected", "completion", "messages", "text"),
    *("reasoning", "tools", "label", "images"),
)


def check(condition: bool, name: str, value: object, expected: str) -> None:
    if not condition:
        raise UsageError(f"{name} must be {expected}, not {value!r}.")


def added[T](default: T) -> T:
    """Declare a setting that is newer than the first release. At its default, it is left out of hashes."""
    return setting(default, omit_at=default)


def positive(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        check(value is None or 0 < value < math.inf, name, value, "above 0")


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    check(value in choices, name, value, f"{', '.join(choices[:-1])} or {choices[-1]}")


@dataclass(frozen=True)
class Lora(KnowsOtherNames):
    """Low-rank adapters. `alpha` defaults to `rank`, and `dropout` applies to their input."""

    rank: int = 64
    alpha: float | None = None
    dropout: float = 0.0
    target_modules: tuple[str, ...] = LINEAR_LAYERS

    other_names: ClassVar = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout"}

    def __post_init__(self) -> None:
        positive(self, "rank", "alpha")
        check(0 <= self.dropout < 1, "dropout", self.dropout, "at least 0 and below 1")
        listed = bool(self.target_modules) and not isinstance(self.target_modules, str)
        check(listed, "target_modules", self.target_modules, "a list of at least one layer")
        for name in self.target_modules:
            _check_choice("Each of target_modules", name, PROJECTIONS)


@dataclass(frozen=True)
class Reading:
    """How data rows are tokenized. `columns` maps a usual name to the file's, as in {"chosen": "good"}."""

    max_length: int = 4096
    overlong: Overlong = "drop"
    max_dropped: float = 0.25
    columns: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = setting(None, omit_at=None)
    one_pass: bool = setting(
        False, omit_at=False
    )  # A chat's answers are one example, if the template allows.

    def __post_init__(self) -> None:
        kwargs = self.chat_template_kwargs
        check(isinstance(kwargs, dict | None), "chat_template_kwargs", kwargs, "a dict")
        check(self.max_length >= 2, "max_length", self.max_length, "at least 2")
        check(0 <= self.max_dropped <= 1, "max_dropped", self.max_dropped, "a fraction from 0 to 1")
        _check_choice("overlong", self.overlong, get_args(Overlong))
        for name in self.columns:
            _check_choice("Each key of columns", name, MAPPED_COLUMNS)


@dataclass(frozen=True)
class Holdout:
    """How validation sets are filtered. `fraction` and `max_pairs` size a split of the training data."""

    fraction: float = 0.1
    max_pairs: int = 2000
    drop_duplicates: bool = True
    drop_seen_prompts: bool = True

    def __post_init__(self) -> None:
        check(0 < self.fraction < 1, "holdout.fraction", self.fraction, "between 0 and 1")
        positive(self, "max_pairs")


@dataclass(frozen=True)
class Compute:
    """How a model is run. `micro_batch` is the most tokens that one device takes in one forward pass."""

    precision: Precision = "float32"
    micro_batch: int | None = setting(None, identity=False)
    profile_steps: tuple[int, int] | None = setting(None, identity=False)

    def __post_init__(self) -> None:
        _check_choice("precision", self.precision, get_args(Precision))
        positive(self, "micro_batch")
        span = self.profile_steps
        ordered = span is None or (len(span) == 2 and 1 <= span[0] <= span[1])
        check(ordered, "profile_steps", span, "a first and a last step, counted from 1")


@dataclass(frozen=True)
class Training:
    """The settings of the training loop, whatever its loss. docs/post-training.md gives their meaning."""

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
    keep_every: int | None = None
    keep_best: str | None = None
    warmup_steps: int | None = added(None)
    min_lr_ratio: float = added(0.0)
    decay_fraction: float = added(0.2)
    adam_beta1: float = added(0.9)
    adam_beta2: float = added(0.999)
    adam_epsilon: float = added(1e-8)
    optimizer: Callable | None = added(None)

    def __post_init__(self) -> None:
        positive(self, "batch_size", "epochs", "steps", "max_grad_norm", "eval_every", "keep_every")
        check((self.epochs is None) != (self.steps is None), "one of epochs and steps", self.epochs, "given")
        check(0 <= self.warmup <= 1, "warmup", self.warmup, "a fraction of the run, from 0 to 1")
        _check_choice("decay", self.decay, get_args(Decay))
        for name in ("lr", "weight_decay"):
            check(0 <= getattr(self, name) < math.inf, name, getattr(self, name), "0 or more")
        shrinks = self.lr * self.weight_decay < 1
        check(shrinks, "weight_decay", self.weight_decay, "below 1 / lr, or each update wipes the weights")
        for name in ("seed", "data_seed"):
            _check_seed(name, getattr(self, name))
        check((self.warmup_steps or 0) >= 0, "warmup_steps", self.warmup_steps, "0 or more")
        for name in ("min_lr_ratio", "decay_fraction"):
            check(0 <= getattr(self, name) <= 1, name, getattr(self, name), "a fraction from 0 to 1")
        self._check_optimizer()

    def _check_optimizer(self) -> None:
        positive(self, "adam_epsilon")
        for name in ("adam_beta1", "adam_beta2"):
            check(0 <= getattr(self, name) < 1, name, getattr(self, name), "at least 0 and below 1")
        if self.optimizer is None:
            return
        if not callable(self.optimizer):
            raise UsageError(
                "optimizer must be a function from the learning rate to an optax optimizer, such as "
                "optax.lion or `lambda lr: optax.sgd(lr, momentum=0.9)`."
            )
        for name in ("adam_beta1", "adam_beta2", "adam_epsilon"):
            value = getattr(self, name)
            check(value == getattr(Training, name), name, value, "left out when `optimizer` replaces Adam")


@dataclass(frozen=True)
class Loss:
    """A preference loss: the weighted sum of `terms`, each a name in `LOSSES` or a function of a `Pair`."""

    terms: tuple[tuple[str | Callable, float], ...] = (("sigmoid", 1.0),)
    label_smoothing: float = 0.0
    simpo_gamma: float = 0.5

    def __post_init__(self) -> None:
        check(bool(self.terms), "loss", [], "at least one loss")
        for term, weight in self.terms:
            check(callable(term) or term in LOSSES, "loss", term, f"{', '.join(LOSSES)} or a function")
            check(
                isinstance(weight, int | float) and 0 <= weight < math.inf,
                "A loss's weight",
                weight,
                "0 or more",
            )
        check(any(weight for _, weight in self.terms), "One of loss_weights", 0, "above 0")
        smoothing = self.label_smoothing
        check(0 <= smoothing < 0.5, "label_smoothing", smoothing, "at least 0 and below 0.5")
        used = not smoothing or self.uses(*_SMOOTHED_LOSSES)
        check(used, "label_smoothing", smoothing, f"0 unless the loss has {', '.join(_SMOOTHED_LOSSES)}")
        check(0 <= self.simpo_gamma < math.inf, "simpo_gamma", self.simpo_gamma, "0 or more")

    @property
    def has_function(self) -> bool:
        return any(callable(term) for term, _ in self.terms)

    def uses(self, *names: str) -> bool:
        """Whether a term is one of these, or a function, which may read what they do."""
        return self.has_function or any(term in names for term, _ in self.terms)

    @property
    def needs_reference(self) -> bool:
        """Whether a built-in term reads the reference's log-probs."""
        return not all(callable(term) or term in REFERENCE_FREE_LOSSES for term, _ in self.terms)


@dataclass(frozen=True)
class Sampling:
    """How `generate` samples answers. A temperature of 0 is greedy decoding."""

    max_tokens: int = 128
    temperature: float = 0.7
    seed: int = 0
    top_p: float = added(1.0)
    top_k: int | None = added(None)
    stop: tuple[str, ...] = added(())

    def __post_init__(self) -> None:
        positive(self, "max_tokens", "top_k")
        check(0 < self.top_p <= 1, "top_p", self.top_p, "above 0 and at most 1")
        listed = isinstance(self.stop, list | tuple) and all(s and isinstance(s, str) for s in self.stop)
        check(listed, "stop", self.stop, "a list of strings, none of them empty")
        check(0 <= self.temperature < math.inf, "temperature", self.temperature, "0 or more")
        _check_seed("seed", self.seed)


@dataclass(frozen=True)
class Rollouts:
    """How answers are sampled to be trained on. There is no top-p or top-k, which would bias the gradient."""

    group_size: int
    max_tokens: int  # of one turn
    temperature: float = 1.0
    stop: tuple[str, ...] = ()
    eval_samples: int | None = None
    environment: Callable | None = None
    max_turns: int = 1
    episode_tokens: int | None = None

    def __post_init__(self) -> None:
        positive(self, "group_size", "temperature", "eval_samples", "max_turns", "episode_tokens")
        self.sampling()
        is_class = self.environment is None or callable(self.environment)
        check(is_class, "environment", self.environment, "a class, of which each episode gets an instance")

    def sampling(self) -> Sampling:
        return Sampling(self.max_tokens, self.temperature, stop=self.stop)

    @property
    def budget(self) -> int:
        """The most tokens that can follow a prompt."""
        if self.environment is None:
            return self.max_tokens
        return self.episode_tokens or self.max_turns * (self.max_tokens + _REPLY_TOKENS)

    def samples_for(self, prompts: int) -> int:
        """Return the number of answers to each prompt of a held-out set. A small set needs several."""
        return self.eval_samples or min(8, math.ceil(_EVALUATED_ANSWERS / prompts))


@dataclass(frozen=True)
class PolicyLoss:
    """The clipped policy-gradient loss. docs/post-training-rl.md gives the meaning of these."""

    normalization: Normalization = "dapo"
    mask_truncated: bool = False
    beta: float = 0.0
    iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float = 0.2

    def __post_init__(self) -> None:
        _check_choice("loss", self.normalization, get_args(Normalization))
        positive(self, "iterations", "epsilon", "epsilon_high")
        check(0 <= self.beta < math.inf, "beta", self.beta, "0 or more")


@dataclass(frozen=True)
class Rewards:
    """Reward functions with their weights, and what a centred reward is divided by."""

    terms: tuple[tuple[Callable, float], ...] = ()
    scale: RewardScale = "none"

    def __post_init__(self) -> None:
        _check_choice("scale_rewards", self.scale, get_args(RewardScale))
        for function, weight in self.terms:
            check(callable(function), "Each of rewards", function, "a function")
            is_number = isinstance(weight, int | float) and math.isfinite(weight)
            check(is_number, "Each of reward_weights", weight, "a number")


def _check_seed(name: str, seed: int) -> None:
    check(0 <= seed < 2**32, name, seed, "from 0 to 2**32 - 1")
