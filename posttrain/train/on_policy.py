"""The batch source of GRPO and distillation: each step trains on answers that the policy has just sampled.

An answer's random numbers follow from the seed, the step and its place in the batch, so a resume is exact.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from executor import Context, UsageError
from posttrain.data.chat import ChatTemplate
from posttrain.data.prompt_cache import PromptSet, Question
from posttrain.hf import folders
from posttrain.nn import models
from posttrain.nn.logprobs import ForwardConfig, score_tokens
from posttrain.objectives.policy_gradient import PolicyGradient, answer_weights
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import Workload
from posttrain.planning.packing import pack_by_token
from posttrain.planning.rollout_shapes import RolloutSizes, merge_tokens, resident_bytes
from posttrain.planning.schedule import Schedule
from posttrain.rollouts.calls import Caller
from posttrain.rollouts.episodes import Episode, Player, text_decoder
from posttrain.rollouts.feedback import Critic, Feedback
from posttrain.rollouts.rewards import AS_MESSAGES, TrainerState
from posttrain.sampling.sampler import Sampler, context_length
from posttrain.settings import PolicyLoss, Precision, Rollouts
from posttrain.train.batches import Batch, Policy
from posttrain.train.update import BY_TOKEN

_EARLY_STEPS = 3


@dataclass
class Heartbeat:
    """Repeats the step's phase whenever some work is done, so that a slow rollout is not taken for a hang."""

    ctx: Context
    phase: str = "training"

    def __call__(self) -> None:
        self.ctx.phase(self.phase)


@dataclass
class RolloutRunner:
    """Samples episodes and has them judged, for training and for evaluation."""

    ctx: Context
    model: Path
    template: ChatTemplate
    settings: Rollouts
    sizes: RolloutSizes
    precision: Precision
    critic: Critic
    caller: Caller
    heartbeat: Heartbeat
    trained_tokens: int = 0  # in all of training's episodes so far
    _player: Player | None = field(default=None, init=False)

    def run(
        self, policy: Policy, questions: list[Question], size: int, seed: tuple[int, int], state: TrainerState
    ) -> tuple[list[Episode], Feedback, dict[str, float]]:
        """Return `size` episodes for each question, their feedback, and what that took."""
        self._player = self._player or self._new_player(policy.plan.oom_retries)
        start = time.perf_counter()
        with self._player.play((policy.frozen, policy.trained), questions, size, seed) as episodes:
            sampled = time.perf_counter()
            feedback = self.critic.feedback(episodes, size, state, policy.plan)
        spent = {"time/sampling": sampled - start, "time/feedback": time.perf_counter() - sampled}
        return episodes, feedback, spent

    def metrics(self, episodes: list[Episode], feedback: Feedback) -> dict[str, float]:
        """Return TRL's metrics of some episodes, under its names."""
        lengths = np.array([episode.length for episode in episodes])
        truncated = np.array([episode.truncated for episode in episodes])
        entropies = [turn.answer.entropies for episode in episodes for turn in episode.turns]
        found = {"completions/clipped_ratio": truncated.mean(), "entropy": np.concatenate(entropies).mean()}
        for name, values in [("length", lengths), ("terminated_length", lengths[~truncated])]:
            for summary in ("mean", "min", "max") if len(values) else ():
                found[f"completions/{summary}_{name}"] = getattr(values, summary)()
        if self.settings.environment:
            found["completions/mean_turns"] = np.mean([len(episode.turns) for episode in episodes])
        optional = {self.critic.metric: feedback.mean, "teacher_tokens": feedback.paid_tokens or None}
        return {name: float(v) for name, v in (feedback.metrics | found | optional).items() if v is not None}

    def show(self, title: str, group: list[Episode], scores: np.ndarray) -> None:
        """Print a prompt with its highest and its lowest answer, whole."""
        if self.ctx.rank == 0:
            order = np.argsort(np.nan_to_num(-scores, nan=np.inf), kind="stable")
            print(f"{title}: {group[0].question.chat.prompt[-1]['content']!r}")
            for n in dict.fromkeys(order[[0, -1]]):
                print(f"  {self.describe(group[n], scores[n])}: {group[n].transcript()!r}")

    def describe(self, episode: Episode, score: float) -> str:
        value = "none" if np.isnan(score) else f"{score:.4g}"
        return f"{self.critic.metric} {value}{', truncated' * episode.truncated}"

    def _new_player(self, oom_retries: int) -> Player:
        sizes = self.sizes
        if sizes.longest > (context := context_length(self.model) or sizes.longest):
            limit = "episode_tokens" if self.settings.environment else "max_tokens"
            raise UsageError(
                f"The longest prompt has {sizes.longest_prompt} tokens and {limit} is {sizes.budget}, but "
                f"the model's context is {context}. Lower {limit}, or lower max_length to drop long prompts."
            )
        sampler = Sampler(
            self.model,
            self.settings.sampling(),
            self.precision,
            folders.stop_tokens(self.model, self.template.stop_tokens()),
            text_decoder(self.template),
            longest_prompt=sizes.longest - self.settings.max_tokens,
            prompts=sizes.prompts,
            group_size=sizes.group_size,
            hardware=self.ctx.hardware,
            oom_retries=oom_retries,
            heartbeat=self.heartbeat,
        )
        return Player(self.settings, self.template, sampler, self.caller)


@dataclass(frozen=True)
class RolloutBatches:
    """`continues` is the run that this one goes on from, after `earlier_steps` steps."""

    runner: RolloutRunner
    prompts: PromptSet
    loss: PolicyLoss
    schedule: Schedule
    continues: Path | None = None
    earlier_steps: int = 0

    @property
    def workload(self) -> Workload:
        return Workload((), rollouts=self.runner.sizes)

    @property
    def resident_bytes(self) -> int:
        runner = self.runner
        costs = CostModel(
            folders.read_architecture(runner.model), runner.precision, True, self.schedule.training.adapter
        )
        return resident_bytes(costs, runner.sizes, self.loss, runner.critic.parameters, runner.ctx.hardware)

    def example_batch(self) -> Batch:
        one = np.zeros(1)
        objective = PolicyGradient(self.loss, np.arange(1), one, one, one, one if self.loss.beta else None)
        return Batch(objective, np.arange(1), [], BY_TOKEN, temperature=self.runner.settings.temperature)

    def batches(self, steps: range, policy: Callable[[], Policy]) -> Iterator[Batch]:
        runner, size, phase = self.runner, self.runner.settings.group_size, "training"
        for step in steps:
            runner.heartbeat.phase = phase
            questions = self.prompts.read(self.schedule.batch(step))
            seed, state = (self.schedule.training.seed, self.earlier_steps + step), self.state_after(step - 1)
            episodes, feedback, spent = runner.run(policy(), questions, size, seed, state)
            tokens = sum(len(episode.tokens) for episode in episodes)
            runner.trained_tokens += tokens
            metrics = runner.metrics(episodes, feedback) | {"num_tokens": runner.trained_tokens}
            batch = self.batch_of(episodes, feedback.advantages, policy())
            if step <= _EARLY_STEPS or self.schedule.evaluates(step):
                runner.show(f"Step {step}", episodes[:size], feedback.scores[0])
                self._warn_if_no_signal(step, episodes, feedback)
            logged = {f"train/{name}": value for name, value in metrics.items()} | spent
            phase = f"training, {self._summary(episodes, feedback)}"
            yield batch._replace(examples=len(episodes), tokens=tokens, logged=logged, phase=phase)

    def state_after(self, step: int) -> TrainerState:
        epoch = (self.schedule.drawn + step * self.schedule.training.batch_size) / len(self.prompts)
        return TrainerState(self.earlier_steps + step, self.earlier_steps + self.schedule.steps, epoch)

    def batch_of(self, episodes: list[Episode], advantages: list[np.ndarray], policy: Policy) -> Batch:
        """Pack the episodes that have a gradient. The others still count in the loss's denominator."""
        loss, settings, plan = self.loss, self.runner.settings, policy.plan
        lengths = np.array([0 if self._is_masked(episode) else episode.length for episode in episodes])
        limit = min(settings.budget, settings.max_turns * settings.max_tokens)
        weights = answer_weights(lengths, loss.normalization, limit)
        kept = [n for n in np.flatnonzero(lengths) if loss.beta or advantages[n].any()]
        examples, merged = merge_tokens([episodes[n].example() for n in kept])
        packed = pack_by_token(examples, plan.training, plan.lanes)
        reference = None
        if loss.beta:
            forward = ForwardConfig(plan.precision, plan.attention, temperature=settings.temperature)
            reference = score_tokens(*self._reference, packed, forward, plan.lanes)
        objective = PolicyGradient(
            loss,
            merged,
            np.concatenate([[], *(advantages[n] for n in kept)]),
            np.repeat(weights[kept], lengths[kept]),
            np.concatenate([[], *(episodes[n].logprobs for n in kept)]),
            reference,
        )
        tokens, reuses = np.unique(merged), [objective.reused] * (loss.iterations - 1)
        return Batch(objective, tokens, packed, BY_TOKEN, temperature=settings.temperature, reuses=reuses)

    def _is_masked(self, episode: Episode) -> bool:
        return self.loss.mask_truncated and episode.truncated

    @cached_property
    def _reference(self) -> tuple[models.PyTree, models.PyTree]:
        """The weights that this run started from, which include the adapter of one that it continues."""
        return models.load_policy(self.runner.model, self.continues, self.runner.precision)

    def _summary(self, episodes: list[Episode], feedback: Feedback) -> str:
        if all(map(self._is_masked, episodes)):
            return "every answer is truncated"
        if feedback.mean is None:
            return "every reward is None"
        is_flat = feedback.metrics.get("frac_reward_zero_std") == 1
        return f"{self.runner.critic.metric} {feedback.mean:.3g}{' (flat in every group)' * is_flat}"

    def _warn_if_no_signal(self, step: int, episodes: list[Episode], feedback: Feedback) -> None:
        if all(map(self._is_masked, episodes)):
            cause = "every answer was truncated, and so masked. Raise max_tokens, or set `stop`."
        elif feedback.metrics.get("frac_reward_zero_std") == 1 and step <= _EARLY_STEPS:
            cause = (
                "the rewards are flat: all the answers to each prompt got the same. Check the reward against "
                f"the answers above, give partial credit, or raise group_size or max_tokens. {AS_MESSAGES}"
            )
        else:
            return
        print(f"Warning: step {step} has nothing to learn from, because {cause}")
