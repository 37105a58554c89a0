"""Turns episodes into advantages: by their rewards in GRPO, and by a teacher in distillation."""

from dataclasses import dataclass
from itertools import batched, islice
from typing import NamedTuple, Protocol

import numpy as np

from executor import UsageError
from posttrain.objectives.policy_gradient import group_advantages, is_flat
from posttrain.planning.execution_plan import ExecutionPlan
from posttrain.rollouts.alignment import span_differences
from posttrain.rollouts.calls import Caller, on_first_host
from posttrain.rollouts.episodes import Episode
from posttrain.rollouts.rewards import Scored, TrainerState, compute_rewards, environment_score
from posttrain.rollouts.teachers import Teacher
from posttrain.settings import Rewards


class Feedback(NamedTuple):
    advantages: list[np.ndarray]  # for each episode, one for each of the model's own tokens
    scores: np.ndarray  # [prompts, answers], or NaN where there is none
    weights: np.ndarray  # the same; the main metric is the scores' mean under these
    metrics: dict[str, float]
    paid_tokens: int = 0

    @property
    def mean(self) -> float | None:
        total = self.weights.sum()
        return float(np.nansum(self.scores * self.weights) / total) if total else None

    @property
    def stderr(self) -> float | None:
        """The mean's standard error. Answers to one prompt are correlated, so each prompt counts once."""
        weights = self.weights.sum(axis=1)
        if self.mean is None or (count := np.count_nonzero(weights)) < 2:
            return None
        residuals = np.nansum(self.scores * self.weights, axis=1) - self.mean * weights
        return float(np.sqrt((residuals**2).sum() * count / (count - 1)) / weights.sum())


class Critic(Protocol):
    @property
    def metric(self) -> str:
        """The name of its scores."""

    @property
    def parameters(self) -> int:
        """How many weights it keeps on the devices."""

    def feedback(
        self, episodes: list[Episode], size: int, state: TrainerState, plan: ExecutionPlan
    ) -> Feedback:
        """Judge episodes, which come in groups of `size`."""


@dataclass(frozen=True)
class RewardCritic:
    """A token's advantage is its answer's reward, against the other answers to that prompt.

    A function gets whole groups, up to `batch` answers: a held-out set may be far larger than a step.
    """

    settings: Rewards
    caller: Caller
    batch: int
    metric, parameters = "reward", 0

    def feedback(
        self, episodes: list[Episode], size: int, state: TrainerState, plan: ExecutionPlan
    ) -> Feedback:
        (by_function, metrics), weights = on_first_host(lambda: self._score(episodes, size, state))
        values = np.array(list(by_function.values()))
        is_scored = ~np.isnan(values).all(axis=0)
        rewards = np.where(is_scored, np.array(weights) @ np.nan_to_num(values), np.nan).reshape(-1, size)
        for name, each in by_function.items():
            metrics |= _mean_and_deviation(each, f"rewards/{name}/mean", f"rewards/{name}/std")
        metrics |= _mean_and_deviation(rewards, "reward", "reward_std")
        metrics["frac_unscored"] = float(1 - is_scored.mean())
        if size > 1:
            metrics["frac_reward_zero_std"] = float(np.mean(list(map(is_flat, rewards))))
        advantages = group_advantages(rewards, self.settings.scale).ravel()
        by_token = [np.full(episode.length, a) for episode, a in zip(episodes, advantages, strict=True)]
        return Feedback(by_token, rewards, is_scored.reshape(-1, size), metrics)

    def _score(self, episodes: list[Episode], size: int, state: TrainerState) -> tuple[Scored, list[float]]:
        terms = list(self.settings.terms)
        if callable(getattr(episodes[0].environment, "score", None)):
            terms.append((environment_score, 1.0))
        if not terms:
            raise UsageError("There is no reward. Set `rewards`, or give the environment a method `score`.")
        functions, weights = zip(*terms, strict=True)
        batches = list(map(list, batched(episodes, size * max(1, self.batch // size))))
        return compute_rewards(functions, batches, state, self.caller), list(weights)


@dataclass(frozen=True)
class TeacherCritic:
    """A token's advantage is the teacher's log-prob less the student's: the gradient of reverse KL."""

    teacher: Teacher
    metric = "teacher_kl"

    @property
    def parameters(self) -> int:
        return self.teacher.parameters

    def feedback(
        self, episodes: list[Episode], size: int, state: TrainerState, plan: ExecutionPlan
    ) -> Feedback:
        turns, used = [turn for episode in episodes for turn in episode.turns], self.teacher.tokens_used
        differences = (
            span_differences(opinion.student_starts, turn.answer.logprobs, opinion.starts, opinion.logprobs)
            for turn, opinion in zip(turns, self.teacher.score(turns, plan), strict=True)
        )
        advantages, divergences = [], []
        for episode in episodes:
            by_token, totals = zip(*islice(differences, len(episode.turns)), strict=True)
            advantages.append(np.concatenate(by_token))
            divergences.append(-sum(totals) / episode.length)
        lengths = np.reshape([episode.length for episode in episodes], (-1, size))
        paid = self.teacher.tokens_used - used
        return Feedback(advantages, np.reshape(divergences, (-1, size)), lengths, {}, paid)


def _mean_and_deviation(values: np.ndarray, mean: str, deviation: str) -> dict[str, float]:
    values = values[~np.isnan(values)]
    found = {mean: float(values.mean())} if len(values) else {}
    return found | ({deviation: float(values.std(ddof=1))} if len(values) > 1 else {})
