"""Evaluates a policy by its own answers to held-out prompts.

Every evaluation uses the same random numbers, so where answers differ, the weights are the cause.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from executor import UsageError
from posttrain.data.formats import digest
from posttrain.data.prompt_cache import PromptSet, Question
from posttrain.data.prompts import as_text
from posttrain.data.token_cache import TokenDataset
from posttrain.nn.logprobs import score_set
from posttrain.objectives import scores
from posttrain.objectives.scores import Task
from posttrain.rollouts.feedback import Feedback
from posttrain.rollouts.rewards import TrainerState
from posttrain.train.batches import Policy
from posttrain.train.on_policy import RolloutRunner

_FILE, _SAMPLES_FILE = "evaluation.json", "samples.json"
_SEED = 0, 0  # Training's steps count from 1.
_SAMPLES, _CHARACTERS_SHOWN = 50, 256


@dataclass(frozen=True)
class Measurement:
    step: int
    metrics: dict[str, float]
    samples: list[list[str]]  # a prompt, its first answer, and that answer's score
    per_example: list[dict]  # the rows of per_example.jsonl


@dataclass
class RolloutEvaluation:
    runner: RolloutRunner
    prompts: dict[str, PromptSet]
    suites: dict[str, Task]
    state_after: Callable[[int], TrainerState]
    _first_and_last: list[Measurement] = field(default_factory=list)

    @property
    def sets(self) -> dict[str, TokenDataset]:
        return scores.sets_of(self.suites)

    def evaluate(self, step: int, policy: Policy) -> dict[str, float]:
        runner, metrics, samples, rows = self.runner, dict[str, float](), [], []
        runner.heartbeat.phase = "evaluating"
        for name, prompts in self.prompts.items():
            questions, size = prompts.read(np.arange(len(prompts))), runner.settings.samples_for(len(prompts))
            episodes, feedback, _ = runner.run(policy, questions, size, _SEED, self.state_after(step))
            if feedback.mean is None:
                raise UsageError(f"Every reward is None for every answer in the set {name!r}.")
            found = runner.metrics(episodes, feedback)
            if feedback.stderr is not None:
                found[f"{runner.critic.metric}_stderr"] = feedback.stderr
            metrics |= {f"eval/{name}/{metric}": value for metric, value in found.items()}
            rows += _per_prompt(f"eval/{name}/{runner.critic.metric}", questions, feedback)
            samples += [
                [as_text(episode.question.chat), episode.transcript(), runner.describe(episode, score)]
                for episode, score in islice(
                    zip(episodes[::size], feedback.scores[:, 0], strict=True), _SAMPLES
                )
            ]
        logprobs = {name: score_set(*policy[:2], each, policy.plan) for name, each in self.sets.items()}
        metrics |= scores.metrics(self.suites, logprobs)
        self._first_and_last[1:] = [Measurement(step, metrics, samples, rows)]
        return metrics

    @property
    def latest(self) -> Measurement:
        return self._first_and_last[-1]

    def save(self, step: int, folder: Path) -> None:
        first, last = self._first_and_last[0], self.latest
        saved = {
            "before": asdict(first),
            "after": asdict(last) if last.step == step else None,
            "states": [self.state_after(0), self.state_after(step)],
            "batch_size": self.runner.sizes.prompts,
            "num_tokens": self.runner.trained_tokens,
        }
        (folder / _FILE).write_text(json.dumps(saved, sort_keys=True))
        if last.step == step:
            samples = [
                {"prompt": prompt, "base": base, "tuned": tuned, "base_score": old, "tuned_score": new}
                for (prompt, base, old), (_, tuned, new) in zip(first.samples, last.samples, strict=True)
            ]
            (folder / _SAMPLES_FILE).write_text(json.dumps(samples, indent=2, ensure_ascii=False), "utf-8")

    def load(self, step: int, folder: Path) -> None:
        saved = json.loads((folder / _FILE).read_bytes())
        self._first_and_last = [Measurement(**saved[when]) for when in ("before", "after") if saved[when]]
        self.runner.trained_tokens = saved["num_tokens"]


def _per_prompt(metric: str, questions: list[Question], feedback: Feedback) -> list[dict]:
    totals, weights = np.nansum(feedback.scores * feedback.weights, axis=1), feedback.weights.sum(axis=1)
    return [
        {
            "id": f"{digest([question.tokens, sorted(question.columns.items())]) % 2**48:012x}",
            "text": f"prompt: {as_text(question.chat)[-_CHARACTERS_SHOWN:]}",
            metric: float(total / weight),
            "weight": float(weight),
        }
        for question, total, weight in zip(questions, totals, weights, strict=True)
        if weight
    ]
