"""Calls reward functions as TRL does, and checks what they return.

A function that takes `completion`, in place of `completions`, scores one answer, and its calls run together.
"""

import copy
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from posttrain.rollouts.calls import Caller, keywords_for, name_of
from posttrain.rollouts.episodes import Episode

_PLURAL = {"prompt": "prompts", "completion": "completions", "completion_text": "completion_texts"}
AS_MESSAGES = 'A completion is a list of messages, whose last text is completion[-1]["content"].'


class RewardError(RuntimeError):
    """A reward function raised an error, or returned something that is not a reward."""


class TrainerState(NamedTuple):
    """The part of transformers' `TrainerState` that a reward can use."""

    global_step: int
    max_steps: int
    epoch: float


class Scored(NamedTuple):
    by_function: dict[str, np.ndarray]  # NaN where a function gave None
    logged: dict[str, float]


def environment_score(completion: Any, environment: Any) -> Any:
    return environment.score()


def unique_names(functions: Sequence[Callable]) -> list[str]:
    seen, names = Counter[str](), []
    for name in (name_of(function).strip("<>") for function in functions):
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names


def compute_rewards(
    functions: Sequence[Callable], batches: list[list[Episode]], state: TrainerState, caller: Caller
) -> Scored:
    """Call each function on each batch of episodes.

    A plain function of a whole batch stays in this thread, since many limit their time by signals. The
    others run meanwhile.
    """
    logged = defaultdict(list)
    shared = {
        "trainer_state": state,
        "log_metric": lambda name, value: logged[name].append(float(value)),
        "log_extra": lambda column, values: None,
    }
    rewards = [
        _Reward(*each, shared, caller) for each in zip(unique_names(functions), functions, strict=True)
    ]
    started, found = list[tuple[str, Future]](), defaultdict[str, list[float]](list)
    for reward in rewards:
        if reward.scores_one:
            started += [(reward.name, caller.submit(reward, [e], e.thread)) for e in chain(*batches)]
        elif reward.is_async:
            started += [(reward.name, caller.submit(reward, batch)) for batch in batches]
    for reward, batch in product(rewards, batches):
        if not (reward.scores_one or reward.is_async):
            found[reward.name] += reward(batch)
            caller.heartbeat()
    for (name, _), values in zip(started, caller.results([call for _, call in started]), strict=True):
        found[name] += values
    means = {name: fmean(values) for name, values in sorted(logged.items())}
    return Scored({reward.name: np.array(found[reward.name]) for reward in rewards}, means)


@dataclass(frozen=True)
class _Reward:
    name: str
    function: Callable
    shared: dict[str, Any]
    caller: Caller

    @property
    def scores_one(self) -> bool:
        parameters = inspect.signature(self.function).parameters
        return "completion" in parameters and "completions" not in parameters

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def __call__(self, episodes: list[Episode]) -> list[float]:
        keywords = self._keywords(episodes)
        try:
            values = self.caller.call(self.function, **keywords)
        except Exception as error:
            raise RewardError(
                f"The reward {self.name} raised {error!r} on {self._culprit(episodes, error)}."
                + (f" {AS_MESSAGES}" if "'list'" in str(error) else "")
            ) from error
        values = [values] if self.scores_one else values
        is_list = hasattr(values, "__iter__") and not isinstance(values, str | Mapping)
        is_list = is_list and getattr(values, "ndim", 1) > 0
        if not is_list or len(values := list(values)) != len(episodes):
            raise RewardError(
                f"The reward {self.name} must return a list with a value for each of the {len(episodes)} "
                f"completions, but it returned {f'{len(values)} values' if is_list else repr(values)[:200]}. "
                f"The first is {episodes[0].describe()}."
            )
        return list(map(self._number, values, episodes))

    def _keywords(self, episodes: list[Episode]) -> dict[str, Any]:
        rows = list(map(_values, episodes))
        offered = {_PLURAL.get(name, name): [row[name] for row in rows] for name in rows[0]}
        if episodes[0].environment is not None:
            rows[0]["environment"], offered["environments"] = (
                episodes[0].environment,
                [episode.environment for episode in episodes],
            )
        offered = rows[0] if self.scores_one else offered
        return keywords_for(self.function, offered | self.shared, f"The reward {self.name}")

    def _number(self, value: Any, episode: Episode) -> float:
        if value is None:
            return math.nan
        if hasattr(value, "__float__") and np.ndim(value) == 0 and math.isfinite(number := float(value)):
            return number
        raise RewardError(
            f"The reward {self.name} returned {repr(value)[:200]} for {episode.describe()}. Return a finite "
            "number, or None if the reward does not apply."
        )

    def _culprit(self, episodes: list[Episode], error: Exception) -> str:
        """Find an answer on which the function fails alone, in the same way."""
        for episode in episodes if len(episodes) > 1 else ():
            try:
                self.caller.call(self.function, **self._keywords([episode]))
            except Exception as again:
                if repr(again) == repr(error):
                    return episode.describe()
        return f"{'a batch that starts with ' * (len(episodes) > 1)}{episodes[0].describe()}"


def _values(episode: Episode) -> dict[str, Any]:
    """Return what a reward is told of one episode. It is a copy, which the reward may change."""
    own = {
        "prompt": episode.question.chat.prompt,
        "completion": episode.completion,
        "completion_ids": episode.tokens[episode.turns[0].start :],
        "completion_text": episode.transcript(),
    }
    taken = {*own, *_PLURAL.values()}
    return copy.deepcopy(own | {k: v for k, v in episode.question.columns.items() if k not in taken})
