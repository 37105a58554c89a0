"""The configs that users fill in. They are flat, for the command line; see docs/post-training.md."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from executor import Artifact, Resources, UsageError, setting
from posttrain.data.datasets import BUILT_IN
from posttrain.endpoint.config import Endpoint
from posttrain.other_names import RUN_CONFIG, KnowsOtherNames
from posttrain.settings import (
    Decay,
    Holdout,
    Lora,
    Loss,
    Normalization,
    Overlong,
    PolicyLoss,
    Precision,
    Reading,
    Rewards,
    RewardScale,
    Rollouts,
    Sampling,
    Training,
    added,
    check,
    positive,
)

_SUITES: dict[str, str | Artifact] | None = {"general": BUILT_IN}


@dataclass(frozen=True, kw_only=True)
class RunConfig(KnowsOtherNames):
    """The settings that every method shares."""

    # A model is a Hub name ("org/name" or "org/name@revision"), a folder, a URL or an upstream step.
    model: str | Artifact = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: str | Artifact | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = setting(None, omit_at=None)

    train_data: str | Artifact | list[str | Artifact] | dict[str | Artifact, float] | None = None
    val_data: str | Artifact | dict[str, str | Artifact] | None = None
    holdout: Holdout = setting(Holdout())
    columns: dict[str, str] | None = None
    max_length: int = Reading.max_length
    overlong: Overlong = Reading.overlong
    max_dropped: float = Reading.max_dropped

    adapter: Lora | None = setting(Lora())
    lr: float = 1e-5
    warmup: float = 0.1
    warmup_steps: int | None = added(None)
    decay: Decay = "cosine"
    decay_fraction: float = added(Training.decay_fraction)
    min_lr_ratio: float = added(Training.min_lr_ratio)
    adam_beta1: float = added(Training.adam_beta1)
    adam_beta2: float = added(Training.adam_beta2)
    adam_epsilon: float = added(Training.adam_epsilon)
    optimizer: Callable | None = added(None)
    max_grad_norm: float | None = 1.0
    weight_decay: float = 0.0
    batch_size: int = 8
    epochs: float = 1.0
    steps: int | None = None
    seed: int = 0
    data_seed: int | None = None
    precision: Precision = "float32"
    smoke: bool = False
    continue_from: str | Artifact | None = added(None)
    continue_checkpoint: str | None = added(None)

    eval_every: int | None = None
    lm_eval: dict[str, str | Artifact] | None = setting(_SUITES)
    metrics: tuple[Callable, ...] = added(())
    keep_every: int | None = None
    keep_best: str | None = None

    # These apply after training, so they are not in its hash.
    checkpoint: str | None = None
    final_evals: dict[str, str | Artifact] | None = None
    prompts: str | Artifact | tuple[str, ...] | None = None
    sampling: Sampling = setting(Sampling())
    adapter_only: bool = added(False)
    publish_to: str | None = added(None)
    publish_private: bool = added(True)

    micro_batch: int | None = setting(None, identity=False)
    profile_steps: tuple[int, int] | None = setting(None, identity=False)
    deterministic: bool = setting(True, identity=False)
    resources: Resources = setting(Resources(accelerator="any"), identity=False)

    other_names: ClassVar = RUN_CONFIG
    main_metric: ClassVar = "loss"

    def __post_init__(self) -> None:
        positive(self, "keep_every")
        listed = isinstance(self.metrics, list | tuple) and all(map(callable, self.metrics))
        check(listed, "metrics", self.metrics, "a list of functions")
        check(
            bool(self.adapter) or not self.adapter_only,
            "adapter_only",
            True,
            "false when all the weights are trained",
        )
        continues = self.continue_from is not None or self.continue_checkpoint is None
        check(continues, "continue_checkpoint", self.continue_checkpoint, "left out without continue_from")
        self._check_names()
        choices = self._keep_best_choices()
        check(self.keep_best in (None, *choices), "keep_best", self.keep_best, f"one of {', '.join(choices)}")
        check(
            self.checkpoint is None or self._keeps_checkpoint(str(self.checkpoint)),
            "checkpoint",
            self.checkpoint,
            "best, with keep_best set, or step-N, with N a multiple of keep_every within the run",
        )

    @property
    def _validation_names(self) -> list[str]:
        return list(self.val_data) if isinstance(self.val_data, dict) and self.val_data else ["val"]

    def _keep_best_choices(self) -> list[str]:
        """Return the metrics for which one direction is plainly better."""
        groups = [f"lm_eval/{name}/" for name in self.lm_eval or ()]
        groups += ["lm_eval/macro_"] if groups else []
        suite_metrics = [group + metric for group in groups for metric in ("loss", "bpb")]
        return [*(f"eval/{name}/{self.main_metric}" for name in self._validation_names), *suite_metrics]

    def _check_names(self) -> None:
        for key, sets in [("lm_eval", self.lm_eval), ("final_evals", self.final_evals)]:
            check(isinstance(sets, dict | None), key, sets, 'a dict of names, such as {"test": "test.jsonl"}')
        names = [*self._validation_names, *(self.lm_eval or ()), *(self.final_evals or ())]
        # In lower case, because the names become file names, and some file systems ignore case.
        counts = Counter(name.lower() for name in names)
        for name in names:
            usable = bool(re.fullmatch(r"\w[\w.-]*", name)) and name.lower() != "train"
            check(usable, "The name of a set", name, "letters, digits, _, . and -, and other than 'train'")
            if counts[name.lower()] > 1:
                raise UsageError(f"Two of val_data, lm_eval and final_evals are called {name!r}. Rename one.")

    def _keeps_checkpoint(self, label: str) -> bool:
        if self.keep_every and (numbered := re.fullmatch(r"step-([1-9]\d*)", label)):
            step = int(numbered[1])
            return step % self.keep_every == 0 and step <= (self.steps or step)
        return label == "best" and self.keep_best is not None


@dataclass(frozen=True, kw_only=True)
class DpoConfig(RunConfig):
    """One run of direct preference optimization."""

    reference: str | Artifact | None = None
    beta: float = 0.1
    loss: str | Callable | tuple[str | Callable, ...] | dict[str | Callable, float] = added("sigmoid")
    loss_weights: tuple[float, ...] | None = added(None)
    label_smoothing: float = added(Loss.label_smoothing)
    simpo_gamma: float = added(Loss.simpo_gamma)
    reference_free: bool = added(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(self, "beta")
        free = self.loss_settings().needs_reference and self.reference_free
        check(not free, "reference_free", True, f"false for the loss {self.loss!r}")

    def loss_settings(self) -> Loss:
        """Normalize the loss, so that two spellings of one hash alike."""
        terms = list(self.loss) if isinstance(self.loss, list | tuple | dict) else [self.loss]
        weights = list(self.loss.values()) if isinstance(self.loss, dict) else [1.0] * len(terms)
        if self.loss_weights is not None:
            fits = not isinstance(self.loss, dict) and len(self.loss_weights) == len(terms)
            check(fits, "loss_weights", self.loss_weights, "a number for each item of the list `loss`")
            weights = list(self.loss_weights)
        pairs = sorted(
            zip(terms, weights, strict=True), key=lambda pair: "" if callable(pair[0]) else str(pair[0])
        )
        loss = Loss(tuple(pairs), self.label_smoothing, self.simpo_gamma)
        return loss if loss.uses("simpo") else replace(loss, simpo_gamma=Loss.simpo_gamma)

    @property
    def has_reference(self) -> bool:
        loss = self.loss_settings()
        return loss.needs_reference or (loss.has_function and not self.reference_free)

    def _keep_best_choices(self) -> list[str]:
        return [
            *(f"eval/{name}/dpo_accuracy" for name in self._validation_names),
            *super()._keep_best_choices(),
        ]


@dataclass(frozen=True, kw_only=True)
class SftConfig(RunConfig):
    """One run of supervised fine-tuning."""

    lr: float = 2e-5
    one_pass: bool = setting(True, omit_at=True)


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(RunConfig):
    """The settings of the methods that train on the model's own answers. `batch_size` counts prompts."""

    holdout: Holdout = setting(Holdout(max_pairs=200))
    warmup: float = 0.0
    decay: Decay = "constant"

    group_size: int = 8
    max_tokens: int = 256
    stop: tuple[str, ...] = ()
    mask_truncated: bool = False
    eval_samples: int | None = None

    environment: Callable | None = None
    max_turns: int = 4
    episode_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self.overlong == "drop", "overlong", self.overlong, "drop, since a prompt is never cut")
        check(not self.metrics, "metrics", self.metrics, "left out (in GRPO, add a reward with the weight 0)")
        dropout = self.adapter.dropout if self.adapter else 0
        check(not dropout, "adapter.dropout", dropout, "0, so that the model that samples is the one trained")
        self.rollout_settings()

    def rollout_settings(self) -> Rollouts:
        stop = tuple(self.stop) if isinstance(self.stop, list) else self.stop
        rollouts = Rollouts(self.group_size, self.max_tokens, stop=stop, eval_samples=self.eval_samples)
        if self.environment is None:
            return rollouts
        turns = {"max_turns": self.max_turns, "episode_tokens": self.episode_tokens}
        return replace(rollouts, environment=self.environment, **turns)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(OnPolicyConfig):
    """One run of group relative policy optimization."""

    rewards: tuple[Callable, ...] = ()
    reward_weights: tuple[float, ...] | None = None
    scale_rewards: RewardScale | None = "none"
    temperature: float = 1.0
    loss: Normalization = "dapo"
    beta: float = 0.0
    iterations: int = 1
    epsilon: float = PolicyLoss.epsilon
    epsilon_high: float | None = None

    main_metric: ClassVar = "reward"

    def __post_init__(self) -> None:
        super().__post_init__()
        check(
            self.group_size > 1, "group_size", self.group_size, "at least 2, so that answers can be compared"
        )
        self.reward_settings()
        self.loss_settings()

    def rollout_settings(self) -> Rollouts:
        return replace(super().rollout_settings(), temperature=float(self.temperature))

    def reward_settings(self) -> Rewards:
        functions = [self.rewards] if callable(self.rewards) else self.rewards
        check(isinstance(functions, list | tuple), "rewards", functions, "a list of functions")
        weights = [1.0] * len(functions) if self.reward_weights is None else self.reward_weights
        check(len(weights) == len(functions), "reward_weights", weights, "a number for each of rewards")
        return Rewards(tuple(zip(functions, weights, strict=True)), self.scale_rewards or "none")

    def loss_settings(self) -> PolicyLoss:
        """Normalize the loss. Nothing is clipped unless a rollout is reused."""
        high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        loss = PolicyLoss(
            self.loss, self.mask_truncated, float(self.beta), self.iterations, self.epsilon, high
        )
        return loss if self.iterations > 1 else PolicyLoss(loss.normalization, loss.mask_truncated, loss.beta)


@dataclass(frozen=True, kw_only=True)
class DistillConfig(OnPolicyConfig):
    """One run of on-policy distillation, by reverse KL to a teacher."""

    teacher: str | Artifact | Endpoint | None = None
    teacher_tokenizer: str | Artifact | None = None
    group_size: int = 4
    lr: float = 1e-4

    main_metric: ClassVar = "teacher_kl"
